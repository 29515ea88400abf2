"""A trained drafter's stages as lists of ops, and their inputs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.expert_cache import ExpertCache
from ds4serve.devices.ops.base import Op, Rows
from ds4serve.devices.ops.dense import Gather
from ds4serve.devices.ops.sampling import SAMPLE_PARAMS, Sample
from ds4serve.engine.packed import PackedInputs, packed_buffers
from ds4serve.engine.program import MOST_DRAFT_ROWS, MOST_PROPOSING, Program, padded_sizes
from ds4serve.engine.sequence import Piece
from ds4serve.models.drafters.proposer import Proposer, Stage


def proposal_sizes(proposer: Proposer | None, sequences: int, rows: int) -> tuple[int, ...]:
    """The padded numbers of sequences that a drafter can guess for, in buffers of so many rows."""
    most = min(sequences, MOST_PROPOSING, min(rows, MOST_DRAFT_ROWS) // max(proposer.block_rows, 1)) if proposer else 0
    return tuple(padded_sizes(most)) if most else ()


class Proposal(PackedInputs):
    """For up to so many sequences. It samples with their own settings and noise, so it tends to pick what they will."""

    def __init__(self, program: Program, sequences: int, context: int) -> None:
        assert program.model.proposer
        self._program, self._proposer, self._context = program, program.model.proposer, context
        self.sequences, self.stages = sequences, self._proposer.most_drafts
        super().__init__(program.proposal_inputs, blanks := self._blanks())
        self._buffers = packed_buffers(self.target, {name: blank.ravel() for name, blank in blanks.items()})

    def fill(self, pieces: list[Piece], slot_params: NDArray[np.void]) -> int:
        """Returns how many stages must run."""
        self.clear()
        arrays, block_rows = self.arrays, self._proposer.block_rows
        for index, piece in enumerate(pieces):
            slot, start, count = piece.lease.slot, piece.start, len(piece.draft.tokens)
            arrays["sources"][:count, index] = [slot, *self._program.proposed_sources(index, count - 1)]
            arrays["positions"][:count, index], arrays["slots"][index] = range(start, start + count), slot
            arrays["params"][:count, index] = slot_params[slot]
            if block_rows:
                arrays["block sources"][index, 0] = arrays["block slots"][index] = slot
                arrays["block positions"][index] = range(start, start + block_rows)
                arrays["block firsts"][index] = start
        arrays["params"]["position"], arrays["params"]["top_logprobs"] = arrays["positions"] + 1, -1
        return max((len(piece.draft.tokens) for piece in pieces), default=0)

    def stage(self, index: int, experts: ExpertCache) -> Stage:
        buffers, table, own = self._buffers, self._program.page_table, self._of_stage(index)
        no_saves, positions = Buffer.contiguous(self.target.address, (0, 2), np.int32), buffers["positions"][own]
        rows = Rows(buffers["tokens"], positions, buffers["slots"], positions, table, no_saves, True, self._context)
        tokens, positions, slots, firsts = (buffers[f"block {n}"] for n in ("tokens", "positions", "slots", "firsts"))
        longest = self._context + self._proposer.block_rows  # a block needs no pages, so it may pass the context's end
        block = Rows(tokens, positions, slots, firsts, table, no_saves, False, longest)
        return Stage(index, rows, block, buffers["picks"], experts)

    def ops(self, index: int, experts: ExpertCache) -> Iterator[Op]:
        program, buffers, stage, own = self._program, self._buffers, self.stage(index, experts), self._of_stage(index)
        yield Gather(program.sources, buffers["sources"][own], stage.rows.tokens)
        if index == 0 and stage.block.count:
            yield Gather(program.sources, buffers["block sources"], stage.block.tokens)
        yield from self._proposer.propose(stage)
        proposed = program.proposed[index * MOST_PROPOSING :][: self.sequences]
        yield Sample(self._proposer.logits(stage), buffers["params"][own], program.sampler, proposed)

    def _of_stage(self, index: int) -> slice:
        return slice(index * self.sequences, (index + 1) * self.sequences)

    def _blanks(self) -> dict[str, NDArray[Any]]:
        """All padding, as `blank_inputs` is. The tokens are only room, which the ops fill."""
        staged = np.zeros((self.stages, self.sequences), np.int32)
        block = np.zeros((self.sequences, self._proposer.block_rows), np.int32)
        params = np.zeros(staged.shape, SAMPLE_PARAMS)
        params["slot"] = params["forced"] = -1
        return {
            "filler": np.array([self._proposer.filler], np.int32),
            "tokens": staged[0],
            "sources": staged,
            "positions": staged - 1,
            "slots": staged[0],
            "params": params,
            **{f"block {name}": block for name in ("tokens", "slots", "firsts")},
            "block sources": block + self._program.source_of(self._program.proposal_inputs),  # which is the filler
            "block positions": block - 1,
            "picks": np.arange(block.size, dtype=np.int32).reshape(block.shape).T[: self.stages],
        }
