"""Causal self-attention with RoPE, in which groups of query heads share a KV head: "GQA" (Ainslie et al., 2023)."""

from collections.abc import Iterator
from copy import copy

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.ops.attention import HEAD_DIMS, Attention, KvCache, RopeStore, WindowAttention, splits
from ds4serve.devices.ops.base import Op, Rows
from ds4serve.devices.ops.dense import Matmul
from ds4serve.models.blocks import rope
from ds4serve.models.blocks.indexer import BlockIndexer, TrialKeys
from ds4serve.models.builder import Builder, Flow


class GroupedQueryAttention:
    needs_exact = False

    def __init__(
        self,
        b: Builder,
        scale: float | None = None,
        head_norms: bool = False,
        split: bool = False,
        gated: bool = False,
        sparse: bool = False,
        biased: bool = False,
        sinks: bool = False,
        window: int | None = None,
        round_yarn: bool = True,
    ) -> None:
        """`scale` replaces head_dim ** -0.5, and `split` is `RopeStore`'s.

        If `gated`, `attn_q` has a head's gates after its query. If `sparse`, an indexer chooses the tokens.
        A family that has windows passes each layer's, or 0. A window needs split RoPE, and no norms, gates or indexer.
        """
        keys, heads = b.keys, b.keys.integer("attention.head_count")
        kv_heads = keys.integer("attention.head_count_kv", heads)
        dim = keys.one_of("attention.key_length", HEAD_DIMS, b.width // heads)
        keys.fixed("attention.value_length", dim)
        keys.require(heads % kv_heads == 0, "the KV heads must divide the heads")
        rotated = keys.integer("rope.dimension_count", dim, least=8, most=dim, unit=2)
        if split:
            keys.require(splits(rotated // 2, dim), "RoPE must rotate 8, 16, 32, 64 or 128 numbers of a head")
        else:
            keys.require(rotated == dim, "RoPE must rotate whole heads")
        context = keys.integer("context_length", most=2**31)
        if window is None:
            announced = keys.integer("attention.sliding_window", 0, 0, 2**31)
            keys.require(not 0 < announced < context, "a sliding window isn't supported")
        keys.require(not window or rotated == dim, "with a window, RoPE must rotate whole heads")

        frequencies, sharpening = rope.from_header(keys, rotated, context, round_yarn)
        keys.require(sharpening == 1 or rotated == dim, "with YaRN, RoPE must rotate whole heads")
        self._frequencies, self._scale, self._split = b.array(frequencies), (scale or dim**-0.5) * sharpening, split
        self._indexer = BlockIndexer(b, self._frequencies) if sparse else None
        parts = {"attn_q": (1 + gated) * heads * dim, "attn_k": kv_heads * dim, "attn_v": kv_heads * dim}
        tensors = b.tensors(b.width, parts, "attn_qkv")
        if gated:  # the gates go after the values
            q, *rest = tensors
            rest = rest or [q.rows(parts["attn_q"], 2 * kv_heads * dim)]
            queries, gates = ([q.rows((2 * head + i) * dim, dim) for head in range(heads)] for i in (0, 1))
            tensors = [*queries, *rest, *gates]
        self._input = b.device.matrix(*tensors, *(self._indexer.tensors if self._indexer else ()))
        self._widths = ((heads + 2 * kv_heads) * dim, gated * heads * dim, self._input.shape[0] - sum(parts.values()))
        self._norms = [b.norm(f"attn_{part}_norm", dim) for part in "qk"] if head_norms else []
        self._cache: KvCache | Buffer = (
            b.per_sequence(window, 2 * kv_heads * dim, dtype=b.device.cache_dtype)
            if window
            else KvCache(*(b.per_page(kv_heads, b.page_tokens, dim) for _ in ("keys", "values")))
        )
        self._sinks = b.constant("attn_sinks", heads) if sinks else None
        self._input_bias = b.bias(parts, "attn_qkv") if biased else None
        self._output_bias = b.bias({"attn_output": b.width}) if biased else None
        self._output = b.matrix(heads * dim, {"attn_output": b.width})
        self._projected = b.activation("projected", self._input.shape[0])
        self._attended = b.operand("attended", heads * dim)

    def ops(self, flow: Flow) -> Iterator[Op]:
        rows, projected, attended = flow.rows, self._projected(flow.rows.count), self._attended(flow.rows.count)
        qkv, gates, for_indexer = projected.split(*self._widths)
        queries, chosen = qkv.columns(0, attended.shape[1]), self._indexer.chosen(rows.count) if self._indexer else None
        cache, scale, sinks = self._cache, self._scale, self._sinks
        yield Matmul(self._input, flow.x, projected, bias=self._input_bias)
        yield from self._indexer.ops(rows, for_indexer) if self._indexer else ()
        if isinstance(cache, KvCache):
            yield RopeStore(qkv, self._frequencies, cache, rows, self._split, *self._norms)
            yield Attention(queries, cache, scale, attended, rows, gates if gates.shape[1] else None, chosen, sinks)
        else:
            yield WindowAttention(qkv, self._frequencies, cache, scale, attended, rows, sinks)
        yield Matmul(self._output, attended, flow.out, flow.scale, flow.add, self._output_bias)

    def store(self, rows: Rows, x: Buffer) -> Iterator[Op]:
        """Caches what `ops` would, and attends to nothing."""
        assert isinstance(self._cache, KvCache)
        projected = self._projected(rows.count)
        qkv, _, for_indexer = projected.split(*self._widths)
        yield Matmul(self._input, x, projected, bias=self._input_bias)
        yield from [self._indexer.store(rows, for_indexer)] if self._indexer else ()
        yield RopeStore(qkv, self._frequencies, self._cache, rows, self._split, *self._norms)

    def on_trial(self, b: Builder) -> tuple["GroupedQueryAttention", TrialKeys | None]:
        other = copy(self)
        other._indexer, trial = self._indexer.on_trial(b) if self._indexer else (None, None)
        return other, trial
