"""Turning a step into calls on a device. A recorded step is two writes, one replay and two reads."""

from bisect import bisect
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds4serve.devices.buffers import Arena, Buffer
from ds4serve.devices.checked import CheckedDevice
from ds4serve.devices.io.streaming import Reads
from ds4serve.devices.ops.moe import Experts
from ds4serve.devices.ops.sampling import SAMPLE_PARAMS
from ds4serve.engine.plan.planner import Plan
from ds4serve.engine.program import Program, StepSize, padded_sizes
from ds4serve.engine.runner.expert_counts import ExpertTally
from ds4serve.engine.runner.inputs import Inputs, size_of
from ds4serve.engine.runner.proposing import ProposalRunner
from ds4serve.engine.runner.sampling import is_adjusted, mask_row, outcomes_of, params_of, state_of
from ds4serve.engine.runner.slices import SlicedChunk
from ds4serve.engine.sequence import Outcome, Piece, Step
from ds4serve.experts.hints import EvictionHints
from ds4serve.kv.space import Change, Copy, TableEntries, Transfer, Upload
from ds4serve.models.architectures import Architecture
from ds4serve.models.memory import ModelMemory

RECORDED_SAVES, RECORDED_PICKS = 4, 8  # a chunk with more runs eagerly
# Prefetching's guesses cost one stream 2 µs a layer. With fewer missed bytes a layer, on average, they don't earn that.
FEWEST_BYTES_TO_GUESS, MISS_MEMORY_STEPS = 400_000, 32


@dataclass(frozen=True)
class Launched:
    """A step on its way. Each callable waits for its result, once."""

    step: Step
    sampled: Callable[[], NDArray[Any]]
    report: Callable[[], NDArray[np.uint8]]
    reads: Callable[[], Reads | None]  # this one may be called again
    rest: SlicedChunk | None = None  # if this is a slice of a chunk, and not its last
    earlier: tuple[Reads | None, ...] = ()  # the reads of the slices before it

    def outcomes(self) -> list[Outcome]:
        """A piece that lost a row to the disk has failed, whether or not that shows in its logits."""
        outcomes = outcomes_of(self.step.pieces, self.sampled())
        for reads in (*self.earlier, self.reads()):
            if reads and reads.lost_rows:
                ends = list(accumulate(piece.stop - piece.start for piece in self.step.pieces))
                for index in {bisect(ends, row) for row in reads.lost_rows if row < ends[-1]}:  # others are padding
                    outcomes[index] = Outcome(finite=False, error=reads.failure)
        return outcomes


class Runner:
    def __init__(self, device: CheckedDevice, architecture: Architecture, plan: Plan, kv_rounding: bool = True) -> None:
        self.device, self.plan, workload = device, plan, plan.workload
        self._arenas = {
            "pages": device.buffer((plan.kv.pages, plan.measures.page), np.uint8),
            "slots": device.buffer((plan.state_slots, plan.measures.slot), np.uint8),
        }
        pages, slots = map(Arena, self._arenas.values())
        memory = ModelMemory(device, pages, slots, workload.rows, workload.logit_rows, kv_rounding)
        self._program = Program(architecture, memory, workload)
        self.hints = EvictionHints(
            device, device.expert_cache(architecture.experts, plan.expert_slots), workload.experts_used
        )
        self.tally = ExpertTally(self.hints, plan.machine.backend)
        self.proposing = ProposalRunner(device, self._program, plan, self.hints.cache)
        self._params = np.zeros(workload.decode_rows, SAMPLE_PARAMS)  # of the sequence in each slot
        self._graphs: list[tuple[Inputs, Callable[[], None]]] = []  # the cheapest first
        self._without_guesses: Callable[[], None] | None = None  # the first, recorded without prefetching
        self._missed_bytes = 0.0  # in a layer of recent steps of one row

    def record(self) -> None:
        """From now on, a step of one row for each sequence is a replay. So are drafts, and a short chunk."""
        plan, saves = self.plan, RECORDED_SAVES if self.plan.kv.snapshots else 0
        sizes = [StepSize(rows, 0, rows, True) for rows in padded_sizes(plan.kv.sequences)]
        sizes += [StepSize(rows, min(rows - 1, plan.kv.spare_slots), rows, False, True) for rows in plan.draft_sizes]
        for size in sizes + [StepSize(rows, saves, min(rows, RECORDED_PICKS), False) for rows in plan.recorded_chunks]:
            inputs, ops = Inputs(self._program, size), list(self._program.ops(size, plan.context, self.hints.cache))
            if plan.machine.backend.discrete:  # a capture can't load kernels, so a step of padding does that first
                self.device.write(inputs.target, inputs.bytes)
                self.device.rehearse(ops)
            self._graphs.append((inputs, self.device.record(ops)))
            if len(self._graphs) == 1 and plan.workload.prefetch and self.hints.miss_bytes:
                plain = [replace(op, reads_ahead=False) if isinstance(op, Experts) else op for op in ops]
                self._without_guesses = self.device.record(plain)
        self.proposing.record()

    def launch(self, step: Step, layers: int | None = None) -> Launched:
        """With `layers`, a chunk that isn't recorded pauses after so many, until `resume`."""
        self.apply(step.changes)
        for piece in step.pieces:
            if piece.mask is not None or not piece.generated:
                self._prepare_sampler(piece)
        if step.drafts and any(piece.draft.masks for piece in step.pieces):
            self._write_draft_masks(step.pieces)
        self.hints.write_hints(may_evict=not step.prompts)  # a prompt would sweep the cache
        if step.proposing:  # after the hints, so that the drafter's experts are counted
            self.proposing.launch(step.proposing, self._params)
        size = size_of(step.pieces)
        inputs, replay = next((graph for graph in self._graphs if graph[0].holds(size)), None) or (
            Inputs(self._program, size),
            None,
        )
        inputs.fill(step.pieces, self._params)
        self.device.write(inputs.target, inputs.bytes)
        if self._without_guesses and inputs is self._graphs[0][0] and self._missed_bytes < FEWEST_BYTES_TO_GUESS:
            replay = self._without_guesses
        if replay:
            replay()
            return self._launched(step, size.picks)
        ops = self._program.ops(size, max(piece.stop for piece in step.pieces), self.hints.cache)
        if layers is None:
            self.device.run(ops)
            return self._launched(step, size.picks)
        chunk = SlicedChunk(self.device, self._program, inputs, ops)
        chunk.run(layers)
        return self._launched(step, size.picks, chunk)

    def resume(self, paused: Launched, layers: int | None = None) -> Launched:
        """Launches a chunk's next slice: so many layers, or all that are left."""
        assert paused.rest
        self.hints.write_hints(may_evict=False)
        paused.rest.run(layers or len(self.hints.cache.layers) + 1)
        launched = self._launched(paused.step, size_of(paused.step.pieces).picks, paused.rest)
        return replace(launched, earlier=(*paused.earlier, paused.reads()))

    def _launched(self, step: Step, picks: int, chunk: SlicedChunk | None = None) -> Launched:
        sampled, rest = (
            self.device.read_later(self._program.sampled[:picks]),
            chunk if chunk and chunk.is_paused else None,
        )
        return Launched(step, sampled, self.hints.ask_report(), self.hints.end_step(), rest)

    def learn(self, launched: Launched) -> None:
        """Tells the policy and the counters which experts a step used. It fails if the model's file has changed."""
        step = launched.step
        starting = [piece for piece in step.prompts if piece.start == piece.lease.cached and not launched.earlier]
        for piece in starting:
            self.hints.policy.expect_prompt(piece.whole, len(piece.sequence.tokens), len(starting))
        prompts = [(piece.stop - piece.start, piece.whole) for piece in step.prompts]
        lookups = self.hints.learn(launched.report(), prompts or None)
        self.tally.add(step.phase, lookups, launched.reads())
        if self._without_guesses and step.rows == 1:
            missed_bytes = lookups.misses * self.hints.miss_bytes / len(self.hints.cache.layers)
            self._missed_bytes += (missed_bytes - self._missed_bytes) / MISS_MEMORY_STEPS

    def apply(self, changes: Iterable[Change | Transfer]) -> None:
        def entry(arena: str, index: int) -> Buffer:
            return self._arenas[arena][index : index + 1]

        for change in changes:
            if isinstance(change, TableEntries):
                row = self._program.page_table[change.slot : change.slot + 1]
                entries = row.columns(change.first, change.first + len(change.pages))
                self.device.write(entries, np.array([change.pages], np.int32))
            elif isinstance(change, Copy):
                self.device.copy(entry(change.arena, change.source), entry(change.arena, change.target))
            elif isinstance(change, Upload):
                self.device.write(entry(change.arena, change.target), change.data[None])
            else:
                change.deliver([self.device.read_later(entry(*source)) for source in change.sources])

    def _write_draft_masks(self, pieces: list[Piece]) -> None:
        target = self._program.draft_masks
        masks = [mask for piece in pieces for mask in (b"", *(piece.draft.masks or [b""] * len(piece.draft.tokens)))]
        self.device.write(target[: len(masks)], np.concatenate([mask_row(mask, target.row_bytes) for mask in masks]))

    def _prepare_sampler(self, piece: Piece) -> None:
        request, state, slot = piece.sequence.request, self._program.sampler, piece.lease.slot
        row = slice(slot, slot + 1)
        if piece.mask is not None:
            self.device.write(state.masks[row], mask_row(piece.mask, state.masks.row_bytes))
        if not piece.generated:
            self._params[row] = params_of(request, slot)
            if piece.samples and is_adjusted(request.sampling):
                for buffer, values in zip(
                    (state.seen, state.bias), state_of(piece.sequence, self.plan.vocabulary), strict=True
                ):
                    self.device.write(buffer[row], values)
