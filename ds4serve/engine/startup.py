"""From a model file to a plan: every check that needs no weights."""

from ds4serve.devices.backends import Kind, choose, footprint
from ds4serve.devices.cuda.card import CONTEXT_BYTES, find_card, free_bytes
from ds4serve.engine.host import Host
from ds4serve.engine.plan import Machine, Plan, plan_memory
from ds4serve.models.architectures import architecture_of
from ds4serve.settings import EngineSettings
from ds4serve.weights.file import ModelFile


def preview(
    file: ModelFile, settings: EngineSettings, vram_bytes: int | None = None, ram_bytes: int | None = None
) -> Plan:
    """The plan for this machine with its card empty, or for a machine of the given sizes. It takes no GPU memory."""
    architecture = architecture_of(file)
    named_card = vram_bytes is not None and settings.device in ("auto", "cuda")
    kind: Kind = "cuda" if named_card else choose(settings.device)[0]
    if kind != "cuda":
        machine = _without_card(kind, settings, ram_bytes)
    else:
        total_bytes = find_card().total_bytes if vram_bytes is None else vram_bytes
        pinnable = _pinnable_bytes(file) if ram_bytes is None and not named_card else ram_bytes
        machine = Machine(kind, max(total_bytes - CONTEXT_BYTES, 0), 1, _file_bytes(file), pinnable)
    return plan_memory(architecture, settings, footprint(kind), machine)


def this_machine(kind: Kind, file: ModelFile, settings: EngineSettings) -> Machine:
    """What is free at this moment. On CUDA, asking gives the process its context."""
    if kind != "cuda":
        return _without_card(kind, settings, None)
    return Machine(kind, free_bytes(), 1, _file_bytes(file), _pinnable_bytes(file))


def _without_card(kind: Kind, settings: EngineSettings, ram_bytes: int | None) -> Machine:
    host = Host()
    return Machine(kind, host.available_bytes() if ram_bytes is None else ram_bytes, settings.threads or host.cores())


def _file_bytes(file: ModelFile) -> int:
    return sum(path.stat().st_size for path in file.paths)


def _pinnable_bytes(file: ModelFile) -> int:
    """Pinning a file that lies in tmpfs takes no more RAM than it already has."""
    host = Host()
    return host.available_bytes() + sum(path.stat().st_size for path in file.paths if host.lies_in_ram(path))
