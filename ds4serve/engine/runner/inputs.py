"""A step's pieces as the arrays that the device reads."""

import numpy as np
from numpy.typing import NDArray

from ds4serve.engine.packed import PackedInputs
from ds4serve.engine.program import Program, StepSize, blank_inputs
from ds4serve.engine.sequence import Piece


def size_of(pieces: list[Piece]) -> StepSize:
    rows, saves, picks = 0, 0, len(pieces)
    for piece in pieces:
        rows, saves, picks = rows + piece.stop - piece.start, saves + len(piece.saves), picks + len(piece.scored)
    if any(piece.draft.tokens for piece in pieces):
        return StepSize(rows, saves, rows, False, has_drafts=True)
    return StepSize(rows, saves, picks, rows == len(pieces) and not saves)


class Inputs(PackedInputs):
    """The host's copy of `Program.inputs` for one step size. A smaller step fits too, with padding."""

    def __init__(self, program: Program, size: StepSize) -> None:
        super().__init__(program.inputs, blank_inputs(size))
        self.size, self._first_token, self._proposed_sources = size, program.first_token, program.proposed_sources

    def holds(self, size: StepSize) -> bool:
        own = self.size
        return (
            size.rows <= own.rows
            and size.saves <= own.saves
            and size.picks <= own.picks
            and size.one_each >= own.one_each
            and size.has_drafts == own.has_drafts
        )

    def fill(self, pieces: list[Piece], slot_params: NDArray[np.void]) -> None:
        """It runs before every step of a stream, so it builds plain lists and touches each array once."""
        self.clear()
        columns: list[list[int]] = [[] for _ in range(8)]
        tokens, sources, positions, slots, firsts, saves, picks, picked_slots = columns
        forced, proposals = [], 0  # the first holds (pick, token, top_logprobs)
        for sequence, lease, start, stop, samples, scored, piece_saves, _, generated, draft in pieces:
            row_of_zero, known = len(positions) - start, self._first_token + len(tokens)
            if draft.tokens and draft.is_proposed:
                sources += lease.slot, *self._proposed_sources(proposals, len(draft.tokens))
                proposals += 1
            else:
                tokens += draft.tokens or sequence.tokens[start + generated : stop]
                sources += [lease.slot] * generated + list(range(known, self._first_token + len(tokens)))
            positions += range(start, stop)
            slots += [lease.slot] * (stop - start)
            firsts += [start] * (stop - start)
            for save in piece_saves:
                saves += row_of_zero + save.length - 1, save.slot
            for position in scored:
                forced.append((len(picks), sequence.tokens[position + 1], sequence.request.top_logprobs or 0))
                picks.append(row_of_zero + position)
            if not samples:  # force a dummy token, so that the sampler still checks that the logits are finite
                forced.append((len(picks), 0, -1))
            picks += range(row_of_zero + stop - 1 - len(draft.tokens), row_of_zero + stop)
            picked_slots += [lease.slot] * (len(picks) - len(picked_slots))
        for array, values in zip(self.arrays.values(), columns[:-1], strict=False):
            if values:
                array.reshape(-1)[: len(values)] = values
        params = slot_params.take(picked_slots, out=self.arrays["params"][: len(picks)], mode="clip")
        params["position"] = [positions[row] + 1 for row in picks]
        if self.size.has_drafts:
            params["drafted"] = [position - first for position, first in zip(positions, firsts, strict=True)]
        for pick, token, top_logprobs in forced:
            params["forced"][pick], params["top_logprobs"][pick] = token, top_logprobs
