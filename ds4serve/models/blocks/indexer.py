"""Chooses the blocks of tokens that sparse attention sees (the Qwen3.8-Flash-Next report).

A block of four tokens has one small key, the mean of theirs. A token attends to the blocks whose keys match it best.
"""

import math
from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import numpy as np

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.ops.attention import SPARSE_BLOCK
from ds4serve.devices.ops.base import Op, Rows
from ds4serve.devices.ops.drafting import SumParts
from ds4serve.devices.ops.latent import Compress, Compressor, Index, Rounding
from ds4serve.models.builder import Builder


class TrialKeys:
    """An indexer's keys for guessed tokens, which would overwrite those of the unfinished block in its own ring."""

    def __init__(self, b: Builder, kept: Compressor) -> None:
        self._kept, self.keys = kept.carried, replace(kept, carried=b.per_sequence(*kept.carried.shape[1:]))

    def begin(self, rows: Rows) -> Op:
        """Copies every running sequence's ring."""
        shape = (len(rows.page_table), math.prod(self._kept.shape[1:]))
        return SumParts(replace(self._kept, shape=shape), replace(self.keys.carried, shape=shape))


class BlockIndexer:
    def __init__(self, b: Builder, frequencies: Buffer) -> None:
        keys = b.keys
        heads, dim = (
            keys.integer("attention.indexer.head_count", most=64),
            keys.fixed("attention.indexer.key_length", 128),
        )
        # One converter wrote all ratios as 0. A layer that has an indexer was trained with it, whatever they say.
        ratios = keys.per_layer("attention.compress_ratios", [0] * keys.layers)
        keys.require(set(ratios) <= {0, SPARSE_BLOCK}, f"sparse attention must have blocks of {SPARSE_BLOCK} tokens")
        blocks = keys.integer("attention.indexer.top_k", unit=SPARSE_BLOCK) // SPARSE_BLOCK

        self.tensors = b.tensors(b.width, {"indexer.k_proj": dim, "indexer.q_proj": heads * dim})
        state = b.per_sequence(SPARSE_BLOCK, dim), b.per_page(b.page_tokens // SPARSE_BLOCK, dim)
        key_norm, self._query_norm = b.norm("indexer.k_norm", dim), b.norm("indexer.q_norm", dim)
        self._keys = Compressor(SPARSE_BLOCK, False, None, key_norm, frequencies, Rounding.NONE, *state, split=True)
        self.chosen = b.activation("chosen", blocks, np.int32)

    def ops(self, rows: Rows, projected: Buffer) -> Iterator[Op]:
        """Fills `chosen`, from x times `tensors`."""
        keys, queries = projected.split(*(tensor.shape[0] for tensor in self.tensors))
        yield Compress(self._keys, keys, rows)
        yield Index(self._keys, queries, None, self.chosen(rows.count), rows, self._query_norm)

    def store(self, rows: Rows, projected: Buffer) -> Op:
        return Compress(self._keys, projected.columns(0, self._keys.width), rows)

    def on_trial(self, b: Builder) -> tuple["BlockIndexer", TrialKeys]:
        other, trial = copy(self), TrialKeys(b, self._keys)
        other._keys = trial.keys
        return other, trial
