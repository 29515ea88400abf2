"""The launches of the ops that read and write KV."""

import numpy as np

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cuda.launches.base import Launches
from ds4serve.devices.cuda.launches.fusion import MOST_SPLIT_ROWS, FusedAttention
from ds4serve.devices.cuda.launches.launcher import Argument, divide_up, instance
from ds4serve.devices.ops.attention import Attention, RopeStore, WindowAttention
from ds4serve.devices.ops.base import FEW_ROWS, Rows
from ds4serve.devices.ops.dense import RmsNorm
from ds4serve.devices.ops.drafting import WindowStore
from ds4serve.devices.ops.latent import Compress, Index, LatentAttention, LatentLayer

SPAN = 64  # cached rows; see span.cuh
FEWEST_PREFILL_ROWS = 512  # fewer have too few blocks for `prefill_attention`, which doesn't split a row's spans
PREFILL_SHAPES = {32: (4, 2), 64: (4, 2), 128: (8, 1), 256: (8, 1)}  # warps and their tiles, by the heads' width
WGMMA_DIMS = (64, 128, 256)  # the heads that `attention_wgmma` takes
MOST_LONE_ROWS = 32  # so few, as in a step with drafts, each get their own blocks
DECODE_THREADS = 256  # of `decode_attention`, for each SM
FEWEST_WGMMA_SPANS = 6  # of latent attention: `latent_wgmma` is slower to begin and end a row
MOST_OCTET_ROWS = 2  # so few have SMs to spare, and a block of latent attention takes 8 heads in place of 16
MOST_SCORES = 64 << 20  # the indexer takes as many rows at a time as have room for their scores


def _head_norm(norm: RmsNorm | None) -> Argument:
    return (norm.weight, float(norm.epsilon)) if norm else (None, 0.0)


def _block_heads(group: int) -> int:
    """How many of the query heads that share a KV head a block takes."""
    return max(size for size in range(1, 17) if group % size == 0)


def _is_long_chunk(rows: Rows) -> bool:
    return rows.count >= FEWEST_PREFILL_ROWS and not rows.one_each


class AttentionLaunches(Launches):
    def rope_store(self, op: RopeStore) -> None:
        cache, width = op.cache, op.qkv.shape[1]
        heads = width // cache.head_dim - 2 * cache.heads
        kernel = instance(
            "rope_store", heads, cache.heads, cache.head_dim, len(op.frequencies), cache.page_tokens, op.split
        )
        norms = _head_norm(op.query_norm), _head_norm(op.key_norm)
        grid = (op.rows.count, divide_up(width, 1024))
        self._launch("attention", kernel, grid, 256, op.qkv, op.frequencies, *norms, cache.keys, cache.values, op.rows)

    def attention(self, op: Attention) -> None:
        cache, rows, count, dim = op.cache, op.rows, op.rows.count, op.cache.head_dim
        heads = op.queries.shape[1] // dim
        group = heads // cache.heads
        if cache.keys == cache.values:
            partials = self._take_partials(count, op.seen(rows.longest), heads, dim)
            shape = instance("Mla", dim, heads, cache.page_tokens, 0 if op.chosen is None else op.chosen.shape[1])
            p = (op.queries, cache.keys, op.chosen, partials, op.out, rows, float(op.scale))
            self._attend_to_latents(shape, p, count, partials)
            return
        inputs, finish = (op.queries, cache.keys, cache.values, None), (op.sinks, op.gates)
        if _is_long_chunk(rows) and op.chosen is None:
            if self._launch.driver.hopper and dim in WGMMA_DIMS:
                self._attention_wgmma(op)
            else:
                self._prefill_attention(op, (*inputs, finish), cache.heads, dim, cache.page_tokens)
            return
        is_few = count <= (MOST_SPLIT_ROWS if rows.one_each else FEW_ROWS)
        if is_few and op.chosen is None:
            self._decode_attention(op)
            return
        block_heads = _block_heads(group)
        seen, top_k = op.seen(rows.longest), 0 if op.chosen is None else op.chosen.shape[1]
        block_rows = 1 if rows.one_each or top_k or count <= MOST_LONE_ROWS else 16 // block_heads
        warps = 8 if block_rows * block_heads * dim <= 1024 else 4  # their results must fit in shared memory
        blocks, rounds = heads // block_heads, divide_up(seen, warps * SPAN)
        spread = is_few and rounds > 1
        of_spans = self._take_partials(count, seen, heads, dim) if rows.one_each or spread else None
        depth = min(rounds, max(self._launch.driver.sms // (blocks * count), 2)) if spread else 1
        kernel = instance("attention", group, block_heads, block_rows, dim, cache.page_tokens, top_k, 0, warps, spread)
        arguments = (*inputs, finish, op.chosen, float(op.scale), op.out, of_spans, rows, count)
        grid, results_bytes = (divide_up(count, block_rows), blocks, depth), 4 * warps * block_rows * block_heads * dim
        self._launch("attention", kernel, grid, 32 * warps, *arguments, shared_bytes=results_bytes)
        if spread:
            kernel = instance("merge_rounds", dim, top_k, warps)
            self._launch("attention", kernel, (heads, count), dim, of_spans, finish, op.out, rows)

    def fused_attention(self, fused: FusedAttention) -> None:
        self._decode_attention(fused.attention, fused.store)

    def _decode_attention(self, op: Attention, store: RopeStore | None = None) -> None:
        cache, rows, dim = op.cache, op.rows, op.cache.head_dim
        heads = op.queries.shape[1] // dim
        group, of_spans = heads // cache.heads, self._take_partials(rows.count, rows.longest, heads, dim)
        blocks = heads // _block_heads(group)
        depth = min(of_spans.shape[1], divide_up(DECODE_THREADS * self._launch.driver.sms, dim * blocks * rows.count))
        rope = (len(store.frequencies), store.split, store.query_norm is not None) if store else ()
        kernel = instance("decode_attention", group, _block_heads(group), dim, cache.page_tokens, not store, *rope)
        norms = map(_head_norm, (store.query_norm, store.key_norm) if store else (None, None))
        inputs = (op.queries, store.frequencies if store else None, *norms, cache.keys, cache.values, of_spans, rows)
        self._launch("decode_attention", kernel, (rows.count, blocks, depth), dim, *inputs, float(op.scale))
        kernel, finish = instance("merge_rounds", dim, 0, 0), (op.sinks, op.gates)
        self._launch("attention", kernel, (heads, rows.count), dim, of_spans, finish, op.out, rows)

    def window_attention(self, op: WindowAttention) -> None:
        rows, count, dim, (_, window, kv_width) = op.rows, op.rows.count, op.head_dim, op.window.shape
        heads, kv_heads = op.out.shape[1] // dim, kv_width // dim // 2
        fresh = self._scratch.take(count, kv_width, dtype=np.float16)
        kernel, grid = instance("rope_window", heads, kv_heads, dim, window), (count, divide_up(op.qkv.shape[1], 1024))
        ring = op.window if rows.one_each else None
        self._launch("attention", kernel, grid, 256, op.qkv, op.frequencies, fresh, ring, rows)

        keys, values = fresh.split(kv_width // 2, kv_width // 2)
        inputs = (op.qkv, keys, values, op.window, (op.sinks, None))
        if _is_long_chunk(rows):
            self._prefill_attention(op, inputs, kv_heads, dim, SPAN, window)
        else:
            block_heads, warps = _block_heads(heads // kv_heads), 3  # a window of 128 lies in three spans
            kernel = instance("attention", heads // kv_heads, block_heads, 1, dim, 1, 0, window, warps, False)
            arguments, grid = (*inputs, None, float(op.scale), op.out, None, rows, count), (count, heads // block_heads)
            self._launch("attention", kernel, grid, 32 * warps, *arguments, shared_bytes=4 * warps * block_heads * dim)
        if not rows.one_each:
            self._remember(fresh, op.window, rows)

    def compress(self, op: Compress) -> None:
        c, rows, (_, per_page, width) = op.compressor, op.rows, op.compressor.cache.shape
        pooling = (c.ratio, c.overlap, c.position_bias is not None, c.member_bias is not None)
        constants = (width, len(c.frequencies), c.rounding.name, *pooling, c.split, per_page, rows.one_each)
        arguments = (
            c.position_bias,
            c.norm.weight,
            c.member_bias,
            float(c.norm.epsilon),
            c.frequencies,
            c.carried,
            c.cache,
            rows,
        )
        self._launch("compress", instance("compress", *constants), (rows.count,), width // 4, op.x, *arguments)
        if not rows.one_each:
            self._remember(op.x, c.carried, rows)

    def index(self, op: Index) -> None:
        keys, rows, heads, top_k = op.keys, op.rows, op.heads, op.chosen.shape[1]
        most_keys = divide_up(max(rows.longest // keys.ratio, 1), 4) * 4
        rotated = self._scratch.take(rows.count, heads, keys.width, dtype=np.float16)
        floats = self._scratch.take(max(min(rows.count * most_keys, MOST_SCORES), most_keys))
        scores = Buffer.contiguous(floats.address, (len(floats) // most_keys, most_keys), np.float32)
        kernel = instance(
            "index_queries", heads, len(keys.frequencies), keys.rounding.name, keys.split, keys.ratio, top_k
        )
        grid, norm = (divide_up(heads, 8), rows.count), _head_norm(op.query_norm)
        self._launch("index", kernel, grid, 256, op.queries, keys.frequencies, norm, rotated, rows.positions)
        for start in range(0, rows.count, len(scores)):
            count = min(len(scores), rows.count - start)
            part = slice(start, start + count)
            of_part = (None, rows.positions[part], rows.slots[part], None, rows.page_table)
            grid = (min(divide_up(most_keys, 128), divide_up(2 * self._launch.driver.sms, count)), count)
            kernel = instance("index_scores", heads, keys.ratio, keys.cache.shape[1], top_k)
            weights = None if op.weights is None else op.weights[part]
            self._launch("index", kernel, grid, 128, rotated[part], weights, keys.cache, scores, of_part)
            kernel = instance("index_choose", keys.ratio, top_k)
            self._launch("index", kernel, (count,), 1024, scores, op.chosen[part], rows.positions[part])

    def latent_attention(self, op: LatentAttention, may_interleave: bool = False) -> bool:
        """Returns whether it has left the result interleaved."""
        layer, rows, count, epsilon = op.layer, op.rows, op.rows.count, float(op.layer.norm.epsilon)
        (_, window, width), heads, pairs = layer.window.shape, len(layer.sinks), len(layer.frequencies)
        fresh, ring = self._window_rows(layer, op.kv, rows), layer.window

        ratio, cache = (layer.compressor.ratio, layer.compressor.cache) if layer.compressor else (0, None)
        top_k = 0 if op.chosen is None else op.chosen.shape[1]
        beyond = top_k or (rows.longest // ratio if ratio else op.block)
        partials = self._take_partials(count, window + beyond, heads, width)
        per_page = 1 if cache is None else cache.shape[1]
        shape = instance("Latent", width, heads, pairs, window, ratio, per_page, top_k, op.block)
        p = (op.queries, layer.frequencies, layer.sinks, fresh, ring, cache, op.chosen, partials, op.out, rows, epsilon)
        interleaved = self._attend_to_latents(shape, p, count, partials, may_interleave)
        if not (rows.one_each or op.block):
            self._remember(fresh, ring, rows)
        return interleaved

    def _attend_to_latents(
        self, shape: str, p: Argument, count: int, partials: Buffer, interleave: bool = False
    ) -> bool:
        """`p` is the struct `shape` of latent.cuh."""
        heads, width = partials.shape[2], partials.shape[3] - 4
        is_large = count >= FEWEST_PREFILL_ROWS and partials.shape[1] >= FEWEST_WGMMA_SPANS and heads > 32
        if is_large and self._launch.driver.hopper:
            kernel, grid = instance("latent_wgmma", shape, interleave), (divide_up(heads, 64), count)
            self._launch("hopper_latent", kernel, grid, 256, p, shared_bytes=3 * 2 * SPAN * width + 1024)
            return interleave
        if count > MOST_SPLIT_ROWS:
            tiles = 2 if heads > 16 and count > 64 else 1  # two halve the reads of the cache, and the blocks
            grid = (divide_up(heads, 16 * tiles), count)
            self._launch("latent", instance("latent_attention", shape, 2 * tiles, False), grid, width // 2, p)
        else:
            octets = 1 if count <= MOST_OCTET_ROWS else 2
            blocks = divide_up(heads, 8 * octets)
            spread = min(partials.shape[1], max(self._launch.driver.sms // (blocks * count), 2))
            self._launch(
                "latent", instance("latent_attention", shape, octets, True), (blocks, count, spread), width // 2, p
            )
            self._launch("latent", instance("merge_spans", shape), (heads, count), width // 8, p)
        return False

    def window_store(self, op: WindowStore) -> None:
        fresh = self._window_rows(op.layer, op.kv, op.rows)
        if not op.rows.one_each:
            self._remember(fresh, op.layer.window, op.rows)

    def _window_rows(self, layer: LatentLayer, kv: Buffer, rows: Rows) -> Buffer:
        """With one row for each sequence, they go straight into the windows too."""
        (_, window, width), fresh = layer.window.shape, self._scratch.take(*kv.shape, dtype=np.float16)
        kernel = instance("window_row", width, len(layer.frequencies), layer.rounding.name, window)
        norm, ring = (layer.norm.weight, float(layer.norm.epsilon)), layer.window if rows.one_each else None
        self._launch("compress", kernel, (rows.count,), width // 4, kv, *norm, layer.frequencies, fresh, ring, rows)
        return fresh

    def _prefill_attention(
        self,
        op: Attention | WindowAttention,
        inputs: tuple[Argument, ...],
        kv_heads: int,
        dim: int,
        page: int,
        window: int = 0,
    ) -> None:
        (warps, tiles), group = PREFILL_SHAPES[dim], op.out.shape[1] // dim // kv_heads
        tiles = 1 if window else tiles  # its addresses need the registers
        kernel = instance("prefill_attention", group, dim, page, window, op.sinks is not None, warps, tiles)
        queries = 16 * warps * tiles
        shared_bytes = 16 * SPAN * ((dim // 8 | 4) + dim // 8 + 1)
        arguments = (*inputs, float(op.scale), op.out, op.rows, op.rows.count)
        grid = (kv_heads, divide_up(op.rows.count * group, queries))
        self._launch("prefill_attention", kernel, grid, 32 * warps, *arguments, shared_bytes=shared_bytes)

    def _attention_wgmma(self, op: Attention) -> None:
        cache, count, dim = op.cache, op.rows.count, op.cache.head_dim
        group = op.out.shape[1] // dim // cache.heads
        kernel = instance("attention_wgmma", group, dim, cache.page_tokens, op.sinks is not None)
        arguments = (
            op.queries,
            cache.keys,
            cache.values,
            (op.sinks, op.gates),
            float(op.scale),
            op.out,
            op.rows,
            count,
        )
        grid, ring_bytes = (cache.heads, divide_up(count * group, 128)), 2 * 4 * SPAN * dim + 1024
        self._launch("hopper_attention", kernel, grid, 256, *arguments, shared_bytes=ring_bytes)

    def _take_partials(self, rows: int, seen: int, heads: int, width: int) -> Buffer:
        """Each span's result. A step of many rows takes them unused, so that measuring it covers the smaller ones."""
        return self._scratch.take(min(rows, MOST_SPLIT_ROWS), divide_up(seen, SPAN), heads, width + 4)
