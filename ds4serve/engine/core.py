"""The engine without its thread: it takes one step when asked. The server, `bench` and `doctor` all run on it."""

import time
from collections.abc import Iterable
from dataclasses import dataclass

from ds4serve.engine.drafts.ngrams import NgramDrafter
from ds4serve.engine.drafts.speculator import Speculator
from ds4serve.engine.drafts.trained import TrainedDrafter
from ds4serve.engine.grammar_masks import GrammarMasks
from ds4serve.engine.kv_offload import KvOffload, OffloadEvent, Resume
from ds4serve.engine.pace import Pace
from ds4serve.engine.request import Update
from ds4serve.engine.runner.runner import Launched, Runner
from ds4serve.engine.scheduler import Scheduler
from ds4serve.engine.sequence import Sequence, Step
from ds4serve.kv.space import KvSpace

STALLED_SECONDS = 0.5  # while every sequence waits, how often to check whether a disk read has timed out
# Beside streams a chunk runs in slices of about the longer of these, with a decode step after each.
LEAST_SLICE_SECONDS, SLICE_DECODE_STEPS = 0.06, 6


@dataclass
class _Pending:
    """A step that has been launched, and whose updates aren't out yet."""

    launched: Launched
    earlier_seconds: float  # of a chunk's slices before the last
    updates: list[tuple[Sequence, Update]] | None = None  # once its tokens have been read


@dataclass
class _Paused:
    """A chunk between two of its slices."""

    launched: Launched
    seconds: float  # of its slices so far
    layers: int  # for the next
    has_given_way: bool = False  # the streams have had their step


class Core:
    def __init__(
        self, runner: Runner, space: KvSpace, masks: GrammarMasks | None = None, offload: KvOffload | None = None
    ) -> None:
        self.runner, self.offload, self._masks, plan = runner, offload, masks, runner.plan
        self.scheduler = Scheduler(space, plan.chunk, plan.shared_chunk, plan.rows_per_decode)
        if plan.draft_sizes:
            most, constrain = plan.kv.spare_slots or plan.draft_sizes[-1], masks.constrain if masks else None
            proposal = runner.proposing.proposals[-1] if plan.proposal_sizes else None
            trained = TrainedDrafter(proposal.stages, proposal.sequences) if proposal else None
            self.scheduler.speculator = Speculator(NgramDrafter(), plan.draft_sizes, most, constrain, trained)
        self.pace, self.steps = Pace(plan.kv.sequences), 0
        self._pending: _Pending | None = None
        self._paused: _Paused | None = None
        self._slice_seconds = LEAST_SLICE_SECONDS
        self._quick_rows = 0  # of the last prefill step, if all of it took less than a slice
        self._stalled = True  # the last call of `step` found nothing to do
        self._busy_since = time.monotonic()  # the end of the last step, or of the last stall

    def step(self) -> Step | None:
        """Launches the next step, if any, before it finishes the last one, so that the device never waits."""
        if self.offload:
            self._carry_out(self.offload.work())
        paused = self._paused
        if paused and paused.has_given_way:
            self._resume(paused, paused.layers if self.scheduler.has_streams(paused.launched.step) else None)
            return paused.launched.step
        if paused:
            paused.has_given_way = True
        step, finishing = self.scheduler.schedule(paused.launched.step if paused else None), self._pending is not None
        if step and step.prompts:
            self._finish_pending()  # launching a prefill is slow, and would delay the last step's tokens
            _announce_starts(step)
        layers = 1 if step and step.prompts and self._needs_slices(step) else None
        launched = self.runner.launch(step, layers) if step else None
        self._finish_pending()
        if launched:
            self._follow(launched, layers, 0.0)
        self._stalled = not (step or finishing or paused)
        if self._stalled and self.scheduler.idle:
            self.scheduler.space.audit()
        return step

    def finish(self) -> None:
        """Waits for all steps that have begun, and emits their updates."""
        if self._paused:
            self._resume(self._paused, None)
        self._finish_pending()

    def seconds_to_wait(self) -> float | None:
        """How long the caller may wait for something new before it calls `step` again. None is for ever."""
        if self._stalled:
            return None if self.scheduler.idle else STALLED_SECONDS
        return self._masks.seconds_to_wait() if self._masks else 0

    def wake(self) -> None:
        """Tells a stalled core that a command has arrived, so `step` may have work again."""
        if self._stalled:
            self._stalled, self._busy_since = False, time.monotonic()

    def give_up(self, sequence: Sequence, reason: str) -> None:
        """Ends a sequence with an error that its request caused, such as a grammar that can't be followed."""
        self.finish()
        self.scheduler.cancel(sequence)
        sequence.emit(
            Update(cached_tokens=sequence.cached_tokens or 0, finish="error", error=reason, request_at_fault=True)
        )

    def cancel_all(self) -> None:
        """Cancels every sequence. Their KV stays in the prefix cache, and is saved to disk if that is on."""
        self.finish()
        for sequence in [*self.scheduler.waiting, *self.scheduler.running]:
            self.scheduler.cancel(sequence)
        if self.offload:
            self._carry_out(self.offload.save())

    def _needs_slices(self, chunk: Step) -> bool:
        return chunk.rows > self._quick_rows and self.scheduler.has_streams(chunk)

    def _follow(self, launched: Launched, layers: int | None, earlier_seconds: float) -> None:
        """Waits for as much of what was launched as the next call of `step` needs."""
        if launched.rest and layers:
            launched.sampled()
            self.runner.learn(launched)
            seconds, self._busy_since = (now := time.monotonic()) - self._busy_since, now
            layers = max(round(layers * self._slice_seconds / seconds), 1)
            self._paused = _Paused(launched, earlier_seconds + seconds, layers)
            return
        self._pending = _Pending(launched, earlier_seconds)
        if not self.runner.plan.runs_ahead:
            self._finish_pending()
        elif launched.step.drafts or any(piece.mask is not None for piece in launched.step.pieces):
            # The next step's positions or masks depend on these tokens, so the device has to wait for them. To keep
            # that wait short, the rest of the bookkeeping is deferred until the next step is launched.
            self._read(self._pending)

    def _resume(self, paused: _Paused, layers: int | None) -> None:
        self._finish_pending()
        self._paused = None
        self._follow(self.runner.resume(paused.launched, layers), layers, paused.seconds)

    def _finish_pending(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            updates = self._read(pending) if pending.updates is None else pending.updates
            self.runner.learn(pending.launched)  # first, as it fails if the step read a file that has changed
            for sequence, update in updates:
                sequence.emit(update)

    def _read(self, pending: _Pending) -> list[tuple[Sequence, Update]]:
        step, outcomes, now = pending.launched.step, pending.launched.outcomes(), time.monotonic()
        pending.updates = self.scheduler.complete(step, outcomes)
        if self._masks and (masked := [piece.sequence for piece in step.pieces if piece.mask is not None]):
            self._masks.advance(
                [each for each in masked if not each.ended], 0 if step.prompts else now - self._busy_since
            )
        if self.scheduler.speculator:
            self.scheduler.speculator.learn(step, now - self._busy_since)
        accepted = sum([len(outcome.tokens[1:]) for outcome in outcomes]) if step.drafts else 0
        self.pace.add(step, self._busy_since - pending.earlier_seconds, now, accepted)
        if step.prompts:
            is_quick = now - self._busy_since + pending.earlier_seconds < self._slice_seconds
            self._quick_rows = step.rows if is_quick else 0
        else:
            self._slice_seconds = max(LEAST_SLICE_SECONDS, SLICE_DECODE_STEPS * (now - self._busy_since))
        self.steps, self._busy_since = self.steps + 1, now
        return pending.updates

    def _carry_out(self, events: Iterable[OffloadEvent]) -> None:
        for event in events:
            if isinstance(event, Resume):
                self.scheduler.resume(*event)
            else:
                self.runner.apply([*self.scheduler.space.take_changes(), event])


def _announce_starts(step: Step) -> None:
    for piece in step.prompts:
        on_start, piece.sequence.on_start = piece.sequence.on_start, None
        if on_start:
            on_start()
