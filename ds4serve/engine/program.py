"""A step as a list of ops, and the buffers that pass between the host and the steps."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.device import Workload
from ds4serve.devices.expert_cache import ExpertCache
from ds4serve.devices.ops.base import Op, Rows
from ds4serve.devices.ops.dense import Gather
from ds4serve.devices.ops.sampling import SAMPLE_PARAMS, SAMPLED, Commit, Drafts, Sample, SamplerState, mask_words
from ds4serve.engine.packed import aligned, packed_buffers, packed_bytes
from ds4serve.models.architectures import Architecture
from ds4serve.models.drafters.proposer import MOST_PROPOSED
from ds4serve.models.memory import ModelMemory

MOST_SNAPSHOTS = 64
MOST_DRAFT_ROWS = 32  # in a step with drafts, each sequence's own row included
MOST_PROPOSING = 8  # sequences that a trained drafter guesses for at once
PROPOSAL_INPUT_BYTES = 8192


def padded_sizes(most: int) -> list[int]:
    return [*(size for size in (1, 2, 4, *range(8, most, 8)) if size < most), most]


class StepSize(NamedTuple):
    rows: int
    saves: int
    picks: int  # the rows whose logits are needed
    one_each: bool  # every sequence has exactly one row, as in decode
    has_drafts: bool = False  # then every row is picked


def blank_inputs(size: StepSize) -> dict[str, NDArray[Any]]:
    """A step's input arrays, filled with padding rows that belong to no sequence and have no effect."""
    params, zeros = np.zeros(size.picks, SAMPLE_PARAMS), np.zeros(size.rows, np.int32)
    params["slot"] = params["forced"] = params["top_logprobs"] = -1
    return {
        "tokens": zeros,  # those that the host knows
        "sources": zeros,  # where each row's token is in `Program.sources`
        "positions": zeros - 1,
        "slots": zeros,
        "firsts": zeros,
        "saves": np.full((size.saves, 2), -1, np.int32),
        "picks": np.zeros(size.picks, np.int32),
        "params": params,
    }


class Program:
    def __init__(self, architecture: Architecture, memory: ModelMemory, workload: Workload) -> None:
        device, sequences, vocabulary = memory.device, workload.decode_rows, architecture.vocabulary
        self.model = architecture.build(memory)
        # Any row may be scored, and each sequence's last one is sampled from too.
        self.largest = StepSize(workload.rows, MOST_SNAPSHOTS, workload.rows + sequences, False)
        self.page_table = device.buffer((sequences, -(-workload.context // architecture.page_tokens)), np.int32)
        self.sampled, self._tokens = (
            device.buffer((self.largest.picks,), SAMPLED),
            device.buffer((workload.rows,), np.int32),
        )
        # One gather takes a row's token from any of these: each slot's last sampled token, what a trained drafter has
        # sampled, that drafter's inputs, and the step's own.
        records = MOST_PROPOSED * MOST_PROPOSING if self.model.proposer else 0
        input_bytes = packed_bytes(blank_inputs(self.largest))
        sizes = (4 * sequences, records * SAMPLED.itemsize, PROPOSAL_INPUT_BYTES if records else 0, input_bytes)
        starts = list(accumulate(map(aligned, sizes), initial=0))
        self.sources = device.buffer((starts[-1] // 4,), np.int32)
        self.proposed = Buffer.contiguous(self.sources.address + starts[1], (records,), SAMPLED)  # by stage first
        self.proposal_inputs, self.inputs = (
            Buffer.contiguous(self.sources.address + starts[i], (sizes[i],), np.uint8) for i in (2, 3)
        )
        self.first_token = self.source_of(self.inputs)
        seen, bias = device.buffer((sequences, vocabulary), np.int32), device.buffer((sequences, vocabulary))
        masks = device.buffer((sequences, mask_words(vocabulary)), np.int32)
        self.sampler = SamplerState(self.sources[:sequences], seen, bias, masks)
        self.draft_masks = device.buffer((min(workload.logit_rows, MOST_DRAFT_ROWS), mask_words(vocabulary)), np.int32)
        # A paused chunk keeps aside those of its rows that the decode steps in the pause overwrite.
        rows = min(workload.rows, max(sequences, MOST_DRAFT_ROWS))
        live = [buffer[:rows] for buffer in (self._tokens, *self.model.activations)]
        self.set_aside = [(buffer, device.buffer(buffer.shape, buffer.dtype)) for buffer in live]

    def source_of(self, part: Buffer) -> int:
        """Where a part of `sources` starts."""
        return (part.address - self.sources.address) // 4

    def proposed_sources(self, index: int, count: int) -> range:
        """Where the drafts of the step's index-th sequence with a proposal are."""
        words = SAMPLED.itemsize // 4
        first, stride = self.source_of(self.proposed) + index * words, MOST_PROPOSING * words
        return range(first, first + count * stride, stride)

    def ops(self, size: StepSize, longest: int, experts: ExpertCache) -> Iterator[Op]:
        inputs = packed_buffers(self.inputs, blank_inputs(size))
        _, sources, positions, slots, firsts, saves, picks, params = inputs.values()
        rows = Rows(self._tokens[: size.rows], positions, slots, firsts, self.page_table, saves, size.one_each, longest)
        drafts = Drafts(rows.tokens, self.draft_masks[: size.rows]) if size.has_drafts else None
        yield Gather(self.sources, sources, rows.tokens)
        yield from self.model.forward(rows, experts)
        for first in range(0, size.picks, len(self.model.logits)):
            some = slice(first, min(first + len(self.model.logits), size.picks))
            yield from self.model.head(rows, picks[some])
            yield Sample(self.model.logits[: some.stop - first], params[some], self.sampler, self.sampled[some], drafts)
        yield Commit(params, self.sampled[: size.picks], self.sampler, drafts)
        yield from self.model.proposer.follow(rows) if self.model.proposer else ()
