"""From a model file to a runner that is warm, and whose expert cache is filled."""

from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from ds4serve.devices.backends import Kind, footprint, open_device
from ds4serve.devices.device import Device
from ds4serve.devices.expert_cache import model_layers
from ds4serve.devices.io.streaming import PinRefused
from ds4serve.engine.plan.machine import Share, this_machine
from ds4serve.engine.plan.planner import Machine, Plan, plan_memory, shrink
from ds4serve.engine.runner.runner import Runner
from ds4serve.engine.runner.warmup import warm_up
from ds4serve.errors import DeviceError, UserError
from ds4serve.experts.hot_list import HotList, Saver, Unusable
from ds4serve.models.architectures import Architecture
from ds4serve.settings.engine import NO_HOT_LIST, EngineSettings
from ds4serve.weights.digest import hot_list_digest
from ds4serve.weights.file import ModelFile
from ds4serve.weights.sources import cache_folder


def load(
    kind: Kind, file: ModelFile, architecture: Architecture, settings: EngineSettings, share: Share, opened: ExitStack
) -> tuple[Runner, list[str]]:
    """Returns the runner, which `opened` will close, and the notes and warnings to print after the plan."""
    architecture.check_indices()
    machine, notes = this_machine(kind, architecture.stored, settings, share), [*architecture.notes]

    def attempt(plan: Plan) -> Runner:
        runner, said = _load(file, architecture, settings, plan, opened)
        notes.extend(said)
        return runner

    def load_or_shrink(machine: Machine) -> Runner:
        """Memory may be taken between planning and allocating. Then there is one more try, with a smaller cache."""
        plan = plan_memory(architecture, settings, footprint(kind), machine)
        try:
            return attempt(plan)
        except PinRefused:
            raise
        except (UserError, MemoryError) as error:
            cause = str(error) or "memory ran out"
        if not plan.expert_bytes:
            raise UserError(cause)
        try:
            runner = attempt(shrink(plan, architecture, settings, footprint(kind)))
        except MemoryError:
            raise UserError("there isn't enough RAM, even with a smaller expert cache; raise --cache-reserve") from None
        before, after = sum(plan.expert_slots), sum(runner.plan.expert_slots)
        notes.append(f"Warning: the expert cache was shrunk from {before:,} slots to {after:,}, because {cause}")
        return runner

    while True:  # each way of pinning the whole file is refused at most once, and a tier in RAM needs none
        try:
            return load_or_shrink(machine), notes
        except PinRefused as refusal:
            notes.append(f"Warning: {refusal}, so the plan does without that")
            machine = replace(machine, ram=replace(machine.ram, refused=machine.ram.refused | {refusal.pinning}))


def _load(
    file: ModelFile, architecture: Architecture, settings: EngineSettings, plan: Plan, opened: ExitStack
) -> tuple[Runner, list[str]]:
    notes: list[str] = []
    with ExitStack() as on_failure:
        device = open_device(plan.machine.kind, plan.workload, plan.machine.threads)
        on_failure.callback(_close_quietly, device)
        runner = Runner(device, architecture, plan, settings.kv_rounding == "model")
        hot_list = _recall(runner, file, settings, notes)
        runner.hints.preload()
        warm_up(runner)
        if settings.graph:
            runner.record()
        opened.push(on_failure.pop_all())
    if plan.pinned and runner.hints.below:
        planned, got = sum(plan.pinned.tier.slots), sum(runner.hints.below.cache.slots)
        if got < planned:
            refused = "the NVIDIA driver refuses to pin more"
            notes.append(f"Warning: the host cache has {got:,} slots of the {planned:,} planned, as {refused}")
    if hot_list:
        opened.callback(Saver(hot_list, runner.hints.policy.scores).close)
    return runner, notes


def _close_quietly(device: Device) -> None:
    """A device that has failed may fail again, and the first error is the one to report."""
    with suppress(DeviceError):
        device.close()


def _recall(runner: Runner, file: ModelFile, settings: EngineSettings, notes: list[str]) -> HotList | None:
    """Gives the policy the scores of the last run. Returns where this run's are to be saved."""
    named = settings.hot_list
    if named == NO_HOT_LIST or not (named or settings.keeps_hot_list):
        return None
    if not runner.hints.contested:
        if named:
            notes.append("Hot list: not used, as the cache holds all experts or none")
        return None
    model = hot_list_digest(file)
    path = Path(named) if named else cache_folder() / "hot-lists" / f"{model}.json"
    hot_list = HotList(path, model, model_layers(runner.hints.cache.layers))
    try:
        runner.hints.recall(hot_list.load(runner.hints.policy.scores.shape))
    except Unusable as reason:
        spared = named and not reason.replaceable
        warning = f"Warning: the hot list {hot_list.path} {reason}, so the cache starts cold"
        notes.append(warning + "; the file is left as it is" if spared else warning)
        return None if spared else hot_list
    notes.append(f"Hot list: {hot_list.path}")
    return hot_list
