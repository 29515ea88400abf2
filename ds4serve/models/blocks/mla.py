"""Multi-head latent attention, "MLA" (the DeepSeek-V2 report), without RoPE and over chosen tokens.

A token caches one latent, of which each head's key and value are linear maps. We apply the key's map to the query
instead, and the value's to the result, so that all heads attend to the latents themselves. docs/glm.md has more.
"""

from collections.abc import Iterator
from copy import copy
from dataclasses import replace

import numpy as np

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.ops.attention import LATENT_DIM, SPARSE_BLOCK, Attention, KvCache
from ds4serve.devices.ops.base import Op, Rows
from ds4serve.devices.ops.dense import Matmul, Norm, RmsNorm
from ds4serve.devices.ops.latent import Compress, Compressor, Index, Rounding
from ds4serve.models.blocks.indexer import TrialKeys
from ds4serve.models.builder import Builder, Flow

INDEX_DIM = 128


class SparseMla:
    needs_exact = False

    def __init__(self, b: Builder) -> None:
        keys, heads = b.keys, b.keys.integer("attention.head_count", most=1024)
        rank, key_dim = keys.width("attention.q_lora_rank"), keys.integer("attention.key_length_mla", unit=128)
        value_dim, index_heads = (
            keys.width("attention.value_length_mla"),
            keys.integer("attention.indexer.head_count", most=64),
        )
        keys.fixed("attention.kv_lora_rank", LATENT_DIM)
        keys.fixed("rope.dimension_count", 0)
        still = b.array(np.zeros(4))  # RoPE's frequencies: an angle of 0 changes nothing

        # Pooling a single token only norms and caches it.
        state = b.per_sequence(1, LATENT_DIM), b.per_page(b.page_tokens, LATENT_DIM)
        self._latents = Compressor(1, False, None, b.norm("attn_kv_a_norm", LATENT_DIM), still, Rounding.NONE, *state)
        as_heads = replace(state[1], shape=(len(state[1]), 1, b.page_tokens, LATENT_DIM))
        self._cache, self._scale = KvCache(as_heads, as_heads), key_dim**-0.5

        keys.fixed("attention.indexer.key_length", INDEX_DIM)
        keys.fixed("attention.indexer.kpool", SPARSE_BLOCK)
        keys.fixed("attention.indexer.kpool_select_tail", True)
        norm = RmsNorm(b.constant("indexer.k_norm", INDEX_DIM), keys.number("attention.layer_norm_epsilon", 1e-6))
        places, bias = (
            b.constant("indexer_compressor_ape", SPARSE_BLOCK, INDEX_DIM),
            b.constant("indexer.k_norm.bias", INDEX_DIM),
        )
        state = b.per_sequence(SPARSE_BLOCK, 2 * INDEX_DIM), b.per_page(b.page_tokens // SPARSE_BLOCK, INDEX_DIM)
        self._index_keys = Compressor(SPARSE_BLOCK, False, places, norm, still, Rounding.NONE, *state, member_bias=bias)
        blocks = keys.integer("attention.indexer.top_k", unit=SPARSE_BLOCK) // SPARSE_BLOCK

        from_x = {"attn_q_a": rank, "attn_kv_a_mqa": LATENT_DIM, "indexer.attn_k": INDEX_DIM}
        self._down = b.matrix(b.width, from_x | {"indexer_compressor_gate": INDEX_DIM, "indexer.proj": index_heads})
        self._widths, self._query_norm = (rank, LATENT_DIM, 2 * INDEX_DIM, index_heads), b.norm("attn_q_a_norm", rank)
        self._to_index = b.matrix(rank, {"indexer.attn_q_b": index_heads * INDEX_DIM})
        self._to_heads = b.matrix(rank, {"attn_q_b": heads * key_dim})
        self._key_maps = b.by_head("attn_k_b", heads, LATENT_DIM, key_dim)
        self._value_maps = b.by_head("attn_v_b", heads, value_dim, LATENT_DIM)
        self._output = b.matrix(heads * value_dim, {"attn_output": b.width})

        self._projected, self._chosen = (
            b.activation("projected", sum(self._widths)),
            b.activation("chosen", blocks, np.int32),
        )
        # The indexer is done with its queries before the heads' are made, so they share a buffer.
        self._index_queries = b.activation("queries", index_heads * INDEX_DIM)
        self._queries, self._narrow = b.activation("queries", heads * LATENT_DIM), b.operand("latent", rank)
        self._head_queries, self._values = b.operand("heads", heads * key_dim), b.operand("heads", heads * value_dim)
        self._attended = b.operand("attended latents", heads * LATENT_DIM)

    def ops(self, flow: Flow) -> Iterator[Op]:
        rows, n = flow.rows, flow.rows.count
        projected, narrow, chosen = self._projected(n), self._narrow(n), self._chosen(n)
        q_a, latent, for_index_keys, index_weights = projected.split(*self._widths)
        yield Matmul(self._down, flow.x, projected)
        yield Norm(q_a, self._query_norm, narrow)
        yield Compress(self._latents, latent, rows)
        yield Compress(self._index_keys, for_index_keys, rows)
        yield Matmul(self._to_index, narrow, self._index_queries(n))
        # We omit a positive factor of the indexer's weights, since it changes no choice.
        yield Index(self._index_keys, self._index_queries(n), index_weights, chosen, rows)
        yield Matmul(self._to_heads, narrow, self._head_queries(n))
        yield Matmul(self._key_maps, self._head_queries(n), self._queries(n))
        yield Attention(self._queries(n), self._cache, self._scale, self._attended(n), rows, chosen=chosen)
        yield Matmul(self._value_maps, self._attended(n), self._values(n))
        yield Matmul(self._output, self._values(n), flow.out, flow.scale, flow.add)

    def store(self, rows: Rows, x: Buffer) -> Iterator[Op]:
        """Caches what `ops` would, and attends to nothing."""
        projected = self._projected(rows.count)
        _, latent, for_index_keys, _ = projected.split(*self._widths)
        yield Matmul(self._down, x, projected)
        yield Compress(self._latents, latent, rows)
        yield Compress(self._index_keys, for_index_keys, rows)

    def on_trial(self, b: Builder) -> tuple["SparseMla", TrialKeys]:
        """The latents' ring needs no copy, as a token reads only its own row of it."""
        other, trial = copy(self), TrialKeys(b, self._index_keys)
        other._index_keys = trial.keys
        return other, trial
