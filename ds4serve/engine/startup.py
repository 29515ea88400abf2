"""From a model file to a plan: every check that needs no weights."""

from dataclasses import dataclass

from ds4serve.devices.backends import Kind, choose, footprint
from ds4serve.devices.cuda.card import CONTEXT_BYTES, find_card, free_bytes
from ds4serve.devices.streaming import allows_direct_reads
from ds4serve.engine.host import Host
from ds4serve.engine.plan import Machine, Plan, plan_memory
from ds4serve.models.architectures import architecture_of
from ds4serve.settings import EngineSettings
from ds4serve.weights.file import ModelFile


@dataclass(frozen=True)
class Share:
    """What one of several replicas may take of their machine."""

    vram: float = 1.0  # of its card
    ram_bytes: int | None = None  # for itself; a file that is pinned where it lies belongs to all


WHOLE = Share()


def preview(
    file: ModelFile,
    settings: EngineSettings,
    vram_bytes: int | None = None,
    ram_bytes: int | None = None,
    share: Share = WHOLE,
) -> Plan:
    """The plan for this machine with its card empty, or for a machine of the given sizes. It takes no GPU memory."""
    architecture = architecture_of(file)
    named_card = vram_bytes is not None and settings.device in ("auto", "cuda")
    kind: Kind = "cuda" if named_card else choose(settings.device)[0]
    if kind != "cuda":
        machine = _without_card(kind, file, settings, ram_bytes, share)
    else:
        total_bytes = find_card().total_bytes if vram_bytes is None else vram_bytes
        pinnable = _pinnable_bytes(file) if ram_bytes is None and not named_card else ram_bytes
        machine = Machine(kind, _usable_vram(total_bytes, share), 1, _file_bytes(file), pinnable)
    return plan_memory(architecture, settings, footprint(kind), machine)


def this_machine(kind: Kind, file: ModelFile, settings: EngineSettings, share: Share = WHOLE) -> Machine:
    """What is free at this moment. On CUDA, asking gives the process its context."""
    if kind != "cuda":
        return _without_card(kind, file, settings, None, share)
    vram_bytes = min(free_bytes(), _usable_vram(find_card().total_bytes, share)) if share.vram < 1 else free_bytes()
    return Machine(kind, vram_bytes, 1, _file_bytes(file), _pinnable_bytes(file))


def _usable_vram(total_bytes: int, share: Share) -> int:
    return max(int(total_bytes * share.vram) - CONTEXT_BYTES, 0)


def _without_card(
    kind: Kind, file: ModelFile, settings: EngineSettings, ram_bytes: int | None, share: Share
) -> Machine:
    host = Host()
    free = host.available_bytes() if ram_bytes is None else ram_bytes
    return Machine(
        kind,
        free if share.ram_bytes is None else min(free, share.ram_bytes),
        settings.threads or host.cores(),
        file_in_ram=all(map(host.lies_in_ram, file.paths)),
        direct_reads=all(map(allows_direct_reads, file.paths)),
    )


def _file_bytes(file: ModelFile) -> int:
    return sum(path.stat().st_size for path in file.paths)


def _pinnable_bytes(file: ModelFile) -> int:
    """Pinning a file that lies in tmpfs takes no more RAM than it already has."""
    host = Host()
    return host.available_bytes() + sum(path.stat().st_size for path in file.paths if host.lies_in_ram(path))
