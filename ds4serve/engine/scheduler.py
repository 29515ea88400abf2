"""Deciding what the next step holds. Plain logic: no device, no threads."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from ds4serve.engine.drafts.speculator import Speculator
from ds4serve.engine.request import Update
from ds4serve.engine.sequence import Draft, Outcome, Piece, Sequence, Step
from ds4serve.engine.turns import Turns, surplus, youngest_of_largest_key
from ds4serve.kv.space import KvSpace, Lease, Save

MOST_PREFILLS_IN_A_ROW = 8  # beside running streams, however few rows they have
LEAST_TURN_STEPS = 32  # before a key's only sequence gives way to another key's short prompt
MOST_OVERTAKINGS = 64  # of a prompt that waits for pages, by other keys' short ones
NON_FINITE = "the model produced non-finite logits"


@dataclass
class Totals:
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generation_tokens: int = 0
    prefill_steps: int = 0
    decode_steps: int = 0
    preemptions: int = 0
    non_finite: int = 0
    draft_tokens: int = 0
    draft_accepted_tokens: int = 0


class Scheduler:
    """A sequence's steps are completed in the order in which they were scheduled. Only a decode step may follow one in
    flight, and none may follow a step with drafts, since that decides where its sequences go on.

    The space must hold the longest sequence alone. Then one always advances, as the last is never preempted for pages.
    """

    def __init__(self, space: KvSpace, chunk: int, shared_chunk: int, rows_per_decode: int) -> None:
        """A prefill step has up to `chunk` rows, or `shared_chunk` while other sequences are decoding.

        Those get a step for every `rows_per_decode` rows that were put before them.
        """
        self.space = space
        self._turns = Turns()
        self.waiting: deque[Sequence] = self._turns.waiting
        self.running: dict[Sequence, Lease] = {}  # oldest first
        self.totals = Totals()
        self.speculator: Speculator | None = None
        self._chunk, self._shared_chunk, self._rows_per_decode = chunk, shared_chunk, rows_per_decode
        self._in_flight = self._steps = 0
        self._is_verifying = False  # a step with drafts is in flight
        self._owed_rows = 0  # rows prefilled while streams waited; each decode step pays some back
        self._may_admit = False  # something has changed since the queue was last looked at

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)
        self._may_admit = True

    def cancel(self, sequence: Sequence) -> None:
        if sequence.ended:
            return
        sequence.ended = self._may_admit = True
        if sequence not in self.running:
            self.waiting.remove(sequence)
        elif sequence.launched == sequence.confirmed:
            self._release(sequence)

    def give_mask(self, sequence: Sequence, mask: bytes) -> None:
        """Without its next mask, a sequence with a grammar doesn't start, and sits out decode steps."""
        sequence.mask = mask
        self._may_admit |= sequence not in self.running

    def resume(self, lease: Lease, length: int) -> None:
        """Lets a sequence whose lease was loading go on, after that many tokens."""
        sequence = next(sequence for sequence, held in self.running.items() if held is lease)
        self.space.resume(lease, length)
        sequence.launched = sequence.confirmed = length
        self._count_start(sequence, lease)
        self._may_admit = True

    def has_streams(self, chunk: Step) -> bool:
        """Whether sequences outside that chunk are decoding."""
        inside = {piece.sequence for piece in chunk.pieces}
        return any(each.decoding and not each.ended and each not in inside for each in self.running)

    def schedule(self, paused: Step | None = None) -> Step | None:
        """The next step. None if no sequence can advance, or if the steps in flight must be completed first.

        While a chunk is `paused` between two layers, that is a decode step of other sequences.
        """
        if self.waiting and self._in_flight and not paused and any(each.ended for each in self.running):
            return None  # the newcomer may be the next turn of that reply, which is cached once its last step is read
        if self._is_verifying or (self._may_admit and not self._admit()):
            return None
        decoding, prefilling, busy = [], [], [piece.sequence for piece in paused.pieces] if paused else ()
        for sequence, lease in self.running.items():
            if sequence.ended or lease.loading or sequence in busy:
                continue
            if sequence.decoding:
                if sequence.launched + 1 < sequence.most_tokens:
                    decoding.append(sequence)
            elif sequence.launched < len(sequence.tokens):
                prefilling.append(sequence)

        if not decoding:
            self._owed_rows = 0
        ready = [sequence for sequence in decoding if not sequence.lacks_mask]
        if prefilling and not paused and (self._owed_rows < self._rows_per_decode or not ready):
            # Launching a prefill takes long, and would hold back the tokens of a step in flight.
            return None if self._in_flight else self._prefill(prefilling, bool(decoding))
        return self._decode(ready) if ready else None

    def complete(self, step: Step, outcomes: list[Outcome]) -> list[tuple[Sequence, Update]]:
        """Takes in a step's results, and returns the updates for each sequence that has any."""
        self._in_flight -= 1
        self._is_verifying &= not step.drafts
        updates = []
        for piece, outcome in zip(step.pieces, outcomes, strict=True):
            sequence, known = piece.sequence, len(piece.sequence.tokens)
            sequence.confirmed = piece.stop
            sequence.poisoned |= not outcome.finite
            if not piece.generated:
                self._may_admit = True
                if sequence.poisoned:
                    self.space.abandon(piece.saves)
                else:
                    self.space.publish(piece.lease, piece.start, piece.stop, piece.saves)
            if not sequence.ended and (update := self._advance(piece, outcome)):
                sequence.ended = update.finish is not None
                updates.append((sequence, update))
            if piece.draft.tokens:
                self._roll_back(piece, max(len(sequence.tokens) - known, 1))
            if sequence.ended and sequence.launched == sequence.confirmed:
                self._release(sequence)
        return updates

    def _admit(self) -> bool:
        """Starts every waiting sequence that can start.

        Returns False if a preemption must wait for the steps in flight.
        """
        self._may_admit = False
        while turn := self._next_turn():
            sequence, victims = turn
            if victims and self._in_flight:
                self._may_admit = True
                return False
            for victim in victims:
                self._preempt(victim)
            lease = self.running[sequence] = self.space.lease(sequence.chain, sequence.reusable)
            self._turns.seat(sequence)
            sequence.launched = sequence.confirmed = lease.cached
            sequence.seated_at_step = self._steps
            self._count_start(sequence, lease)
        return True

    def _next_turn(self) -> tuple[Sequence, list[Sequence]] | None:
        """The sequence to start next, and those to preempt for it. A key without a seat gets freed pages first."""
        seated_keys, stuck = {sequence.request.key for sequence in self.running}, list[Sequence]()
        for sequence in self._turns.next_of_each_key(self.running, self._may_start):
            if stuck and not (self._is_short(sequence) and stuck[0].overtaken < MOST_OVERTAKINGS):
                continue
            if (victims := self._room_for(sequence)) is not None:
                for each in stuck:
                    each.overtaken += 1
                return sequence, victims
            if self.space.free_slots and sequence.request.key not in seated_keys:
                stuck.append(sequence)
        return None

    def _may_start(self, sequence: Sequence) -> bool:
        return not (sequence.lacks_mask or self._prefix_is_coming(sequence))

    def _is_short(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) <= self._chunk

    def _room_for(self, sequence: Sequence) -> list[Sequence] | None:
        """The sequences to preempt, so that this one has a slot and pages for all its tokens. None if it must wait."""

        def fits(victims: list[Sequence]) -> bool:
            # A spare page for each running sequence keeps the newcomer from being preempted at once.
            leaving, spare_pages = [self.running[each] for each in victims], len(self.running) - len(victims)
            return self.space.has_room(sequence.chain, sequence.reusable, spare_pages, leaving)

        victims, candidates = list[Sequence](), surplus(self.running, sequence)
        while not fits(victims):
            if victim := next(candidates, None):
                victims.append(victim)
            else:
                return list(self.running) if self._must_give_way(sequence) else None
        return victims

    def _must_give_way(self, sequence: Sequence) -> bool:
        """Whether another key that has the whole batch, or all the pages, must give up even its last seat."""
        keys = {each.request.key for each in self.running}
        is_new = sequence.cached_tokens is None  # or two long replies would keep evicting each other
        if not (is_new and self._is_short(sequence) and len(keys) == 1 and sequence.request.key not in keys):
            return False
        has_had_its_turn = self._steps - next(iter(self.running)).seated_at_step >= LEAST_TURN_STEPS
        self._may_admit |= not has_had_its_turn
        return has_had_its_turn

    def _count_start(self, sequence: Sequence, lease: Lease) -> None:
        if sequence.cached_tokens is None and not lease.loading:
            sequence.cached_tokens = min(lease.cached, len(sequence.request.prompt))
            self.totals.prompt_tokens += len(sequence.request.prompt)
            self.totals.cached_tokens += sequence.cached_tokens

    def _prefix_is_coming(self, sequence: Sequence) -> bool:
        """Whether a running sequence is about to compute a page that this one could reuse."""
        if not self.space.shape.prefix_cache:
            return False
        size = self.space.shape.page_tokens
        for other in self.running:
            pages = other.confirmed // size + 1
            within_both = pages * size <= min(sequence.reusable, len(other.request.prompt))
            if within_both and other.chain.key(pages) == sequence.chain.key(pages):
                return True
        return False

    def _prefill(self, sequences: list[Sequence], beside_streams: bool) -> Step:
        most = self._shared_chunk if beside_streams else self._chunk
        left = {sequence: len(sequence.tokens) - sequence.launched for sequence in sequences}
        # Half of the step is divided among each key's oldest prompt. A prompt that fits whole in the rest is taken too.
        rows, room = dict.fromkeys(sequences, 0), most
        oldest = {sequence.request.key: sequence for sequence in reversed(sequences)}.values()
        for sequence in oldest:
            rows[sequence] = min(left[sequence], -(-most // (2 * len(oldest))), room)
            room -= rows[sequence]
        for sequence in sequences[1:]:
            if (rest := left[sequence] - rows[sequence]) <= room:
                rows[sequence] += rest
                room -= rest
        for sequence in sequences:
            more = min(left[sequence] - rows[sequence], room)
            rows[sequence] += more
            room -= more

        if beside_streams:
            least = self._rows_per_decode // MOST_PREFILLS_IN_A_ROW if room else self._rows_per_decode
            self._owed_rows += max(most - room, least)
        self.totals.prefill_steps += 1
        return self._step([self._prefill_piece(sequence, count) for sequence, count in rows.items() if count])

    def _prefill_piece(self, sequence: Sequence, rows: int) -> Piece:
        start, stop = sequence.launched, sequence.launched + rows
        sequence.launched = stop
        sequence.decoding = stop == len(sequence.tokens) and sequence.finish() is None
        saves = self.space.plan_saves([length for length in sequence.snapshot_lengths if start < length <= stop])
        scored = sequence.to_score(start, stop)
        mask = sequence.take_mask() if sequence.decoding else None
        return Piece(sequence, self.running[sequence], start, stop, sequence.decoding, scored, saves, mask)

    def _decode(self, sequences: list[Sequence]) -> Step | None:
        size = self.space.shape.page_tokens
        for sequence in sequences:
            lease = self.running[sequence]
            if sequence.launched == len(lease.pages) * size and not self.space.grow(lease):
                if self._in_flight:
                    return None
                self._preempt(youngest_of_largest_key(self.running))
                return self.schedule()
        drafts, spare_slots = self.speculator.choose(sequences) if self.speculator else {}, iter(self.space.shape.spare)
        pieces = []
        for sequence in sequences:
            start = sequence.launched
            piece = Piece(sequence, self.running[sequence], start, start + 1, mask=sequence.take_mask(), generated=True)
            pieces.append(self._with_draft(piece, drafts[sequence], spare_slots) if sequence in drafts else piece)
            sequence.launched = pieces[-1].stop
        self._owed_rows = max(self._owed_rows - self._rows_per_decode, 0)
        self.totals.decode_steps += 1
        return self._step(pieces)

    def _with_draft(self, piece: Piece, draft: Draft, spare_slots: Iterator[int]) -> Piece:
        """Drafts take pages while there are any to spare, and never cause a preemption."""
        lease, size, space = piece.lease, self.space.shape.page_tokens, self.space
        while len(lease.pages) * size < piece.stop + len(draft.tokens) and space.pool.available > len(self.running):
            space.grow(lease)
        count = min(len(draft.tokens), len(lease.pages) * size - piece.stop)
        saves = tuple(map(Save, range(piece.stop, piece.stop + count), spare_slots))
        self._is_verifying |= count > 0
        draft = Draft(draft.tokens[:count], draft.masks[:count])
        return piece._replace(stop=piece.stop + count, saves=saves, draft=draft)

    def _roll_back(self, piece: Piece, kept_rows: int) -> None:
        """Pages need nothing, as the next steps overwrite the rejected rows before anything reads them."""
        piece.sequence.launched = piece.sequence.confirmed = piece.start + kept_rows
        if kept_rows <= len(piece.saves):
            self.space.restore(piece.lease, piece.saves[kept_rows - 1])
        self.totals.draft_tokens += len(piece.draft.tokens)
        self.totals.draft_accepted_tokens += kept_rows - 1

    def _step(self, pieces: list[Piece]) -> Step:
        self._in_flight += 1
        self._steps += 1
        return Step(pieces, self.space.take_changes())

    def _preempt(self, sequence: Sequence) -> None:
        self.space.release(self.running.pop(sequence), sequence.confirmed, is_preempted=True)
        sequence.decoding = False
        self.waiting.appendleft(sequence)
        self.totals.preemptions += 1

    def _advance(self, piece: Piece, outcome: Outcome) -> Update | None:
        sequence, cached = piece.sequence, piece.sequence.cached_tokens or 0
        if sequence.poisoned:
            self.totals.non_finite += outcome.error is None
            return Update(cached_tokens=cached, finish="error", error=outcome.error or NON_FINITE)
        if sequence.scores is not None:
            sequence.scores += outcome.scores
        if piece.stop < len(sequence.tokens):
            return None
        scores, sequence.scores = tuple(sequence.scores or ()), None
        known = len(sequence.tokens)
        for token in outcome.tokens:
            if sequence.finish() is None:
                sequence.tokens.append(token)
        tokens = tuple(sequence.tokens[known:])
        self.totals.generation_tokens += len(tokens)
        return Update(tokens, outcome.logprobs[: len(tokens)], scores, cached, sequence.finish())

    def _release(self, sequence: Sequence) -> None:
        lease = self.running.pop(sequence)
        if sequence.poisoned:
            self.space.discard(lease)
        else:
            self.space.release(lease, sequence.confirmed)
        self._may_admit = True
