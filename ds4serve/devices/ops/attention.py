"""Grouped-query attention (GQA) over paged keys and values.

RoPE rotates pair i by the angle position * frequencies[i]. That is the float32 product, and its sine and cosine are
accurate to float32.
"""

from dataclasses import dataclass

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.ops.base import ANY, INT, Dtype, Op, Rows, aligned_rows, expect, require
from ds4serve.devices.ops.dense import RmsNorm

HEAD_DIMS = (32, 64, 128, 256)
LATENT_DIM = 512  # of a cache with one head, whose keys are its values too
MOST_SPLIT = 128  # numbers that a split RoPE may rotate
SPARSE_BLOCK = 4  # tokens


def splits(pairs: int, width: int) -> bool:
    """Whether kernels can rotate so many split pairs of a row."""
    return pairs.bit_count() == 1 and 8 <= 2 * pairs <= min(width, MOST_SPLIT)


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values, in `Memory.cache_dtype`. For MLA, both are the same buffer of latents."""

    keys: Buffer  # [pages, heads, page_tokens, head_dim]
    values: Buffer  # the same

    @property
    def heads(self) -> int:
        return self.keys.shape[1]

    @property
    def head_dim(self) -> int:
        return self.keys.shape[3]

    @property
    def page_tokens(self) -> int:
        return self.keys.shape[2]

    def check(self, dtype: Dtype) -> None:
        expect("values", self.values, *expect("keys", self.keys, ANY, ANY, ANY, ANY, dtype=dtype), dtype=dtype)
        require(self.keys.stride == self.values.stride, "keys and values must have pages of one stride")
        if self.keys == self.values:
            require((self.heads, self.head_dim) == (1, LATENT_DIM), f"a latent must be one head of {LATENT_DIM}")
        else:
            require(self.head_dim in HEAD_DIMS, f"a head's width must be one of {HEAD_DIMS}")


@dataclass(frozen=True)
class RopeStore(Op):
    """Rotates each query head in place, and caches the rotated keys and the values.

    Queries and keys first go through their norms, head by head, if they have them. Pair i is a head's numbers 2i and
    2i + 1, or with `split` (as in GPT-NeoX) i and i + pairs. A split RoPE may leave the end of a head alone.
    """

    qkv: Buffer  # [rows, (heads + 2 * kv_heads) * head_dim]
    frequencies: Buffer  # [pairs]
    cache: KvCache
    rows: Rows
    split: bool = False
    query_norm: RmsNorm | None = None
    key_norm: RmsNorm | None = None
    writes = ("qkv", "cache.keys", "cache.values")

    def check(self, cache_dtype: Dtype) -> None:
        self.cache.check(cache_dtype)
        require(self.cache.keys != self.cache.values, "latents are stored by `Compress`")
        (n, width), dim = aligned_rows("qkv", self.qkv, self.rows.check(), ANY), self.cache.head_dim
        require(width % dim == 0 and width > 2 * self.cache.heads * dim, "qkv must hold queries, keys and values")
        (pairs,) = expect("frequencies", self.frequencies, ANY if self.split else dim // 2)
        require(not self.split or splits(pairs, dim), "frequencies must be a power of two that fits a split head")
        require(
            (self.query_norm is None) == (self.key_norm is None), "queries and keys must both be normed, or neither"
        )
        for norm in filter(None, (self.query_norm, self.key_norm)):
            norm.check(n, dim)


@dataclass(frozen=True)
class Attention(Op):
    """The operand out = causal softmax attention over the cache, times sigmoid(gates) if there are any.

    Consecutive query heads share a KV head. With `chosen`, a row sees only those blocks of four tokens, and the tokens
    after its last whole block. A head's e^sink joins its softmax's sum, and has no value.
    """

    queries: Buffer
    cache: KvCache
    scale: float
    out: Buffer
    rows: Rows
    gates: Buffer | None = None  # as wide as the queries
    chosen: Buffer | None = None  # as `Index` gives them
    sinks: Buffer | None = None  # [heads]

    def seen(self, tokens: int) -> int:
        """The most tokens that a row sees, in a sequence of that length."""
        return tokens if self.chosen is None else min(tokens, SPARSE_BLOCK * (self.chosen.shape[1] + 1) - 1)

    def check(self, cache_dtype: Dtype) -> None:
        self.cache.check(cache_dtype)
        n, width = aligned_rows("queries", self.queries, self.rows.check(), ANY)
        require(width % (self.cache.heads * self.cache.head_dim) == 0, "each KV head must have as many query heads")
        expect("out", self.out, n, width, operand=True)
        aligned_rows("gates", self.gates, n, width)
        expect("sinks", self.sinks, width // self.cache.head_dim)
        expect("chosen", self.chosen, n, ANY, dtype=INT)
        require(self.chosen is None or self.cache.page_tokens % SPARSE_BLOCK == 0, "a page must hold whole blocks")
        plain = self.gates is None and self.sinks is None
        require(plain or self.cache.keys != self.cache.values, "attention over latents has no gates or sinks")

    def state_bytes(self, tokens: int) -> int:
        return (
            len({self.cache.keys, self.cache.values})
            * self.seen(tokens)
            * self.cache.keys.row_bytes
            // self.cache.page_tokens
        )

    def temporary_bytes(self) -> int:
        return 4 * self.rows.longest * self.queries.shape[1] // self.cache.head_dim  # one row's scores


@dataclass(frozen=True)
class WindowAttention(Op):
    """A split `RopeStore` and `Attention` over a sliding window, which is then carried on in the slot and the saves.

    A row sees as many tokens as the window holds, its own the last. Nothing is kept in pages.
    """

    qkv: Buffer  # [rows, (heads + 2 * kv_heads) * head_dim]; its queries are rotated in place
    frequencies: Buffer  # [head_dim / 2]
    window: Buffer  # [slots, tokens, 2 * kv_heads * head_dim], in `Memory.cache_dtype`: keys, then values, by position
    scale: float
    out: Buffer
    rows: Rows
    sinks: Buffer | None = None
    writes = ("qkv", "out", "window")

    @property
    def head_dim(self) -> int:
        return 2 * len(self.frequencies)

    def check(self, cache_dtype: Dtype) -> None:
        dim, (_, tokens, kv_width) = self.head_dim, expect("the window", self.window, ANY, ANY, ANY, dtype=cache_dtype)
        n, width = expect("out", self.out, self.rows.check(), ANY, operand=True)
        (pairs,) = expect("frequencies", self.frequencies, ANY)
        require(dim in HEAD_DIMS and splits(pairs, dim), "frequencies must rotate a whole head of 32, 64 or 128")
        require(tokens > 0 and kv_width > 0 and kv_width % (2 * dim) == 0, "the window must hold keys and values")
        require(width % (kv_width // 2) == 0, "each KV head must have as many query heads")
        aligned_rows("qkv", self.qkv, n, width + kv_width)
        expect("sinks", self.sinks, width // dim)

    def state_bytes(self, tokens: int) -> int:
        return min(tokens, self.window.shape[1]) * self.window.row_bytes // self.window.shape[1]
