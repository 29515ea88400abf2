"""compress and latent_attention, over pages and slots that hold NaN wherever nothing was written."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest

from ds4serve.devices.cuda.launches import attention as cuda_launches
from ds4serve.devices.cuda.launches import matmul as cuda_matmul
from ds4serve.devices.ops.dense import Matmul
from ds4serve.devices.ops.latent import Compress, LatentAttention, LatentLayer, Rounding
from ds4serve.weights.tensor import QuantType
from tests.devices import equations
from tests.devices.compression import PAIRS, Compression
from tests.devices.rig import CONTEXT, LATENT, SEQUENCES, SLOTS, Run, assert_close, assert_same, inputs_of

WINDOW, WIDTH = LATENT.window, LATENT.head_dim
every_compressor = pytest.mark.parametrize(("ratio", "width"), [(4, 512), (128, 512), (4, 128)])
every_layer = pytest.mark.parametrize("ratio", [0, 4, 128])
CHUNKS = (1, 2, 1, 1, 9, 113, 1, 1, 2, 140, 1)  # they end before, on and after the ends of blocks


@pytest.fixture
def model():
    return LATENT


class Layer:
    """Attention with random inputs for every position. Its compressed rows and its choices are random too."""

    def __init__(self, rig, model, ratio):
        self.rig, self.heads, self.ratio, self.top_k = rig, model.heads, ratio, model.index_top_k
        self.compression = Compression(rig, ratio, WIDTH) if ratio else None
        self.table = self.compression.table if ratio else rig.page_table(128)
        (window,) = rig.arena(SLOTS, ((WINDOW, WIDTH), rig.device.cache_dtype))
        (norm, self.norm_weight), self.sinks = rig.norm(WIDTH), 2 + rig.normal(self.heads)
        self.layer = LatentLayer(
            norm,
            rig.put(equations.frequencies(PAIRS)),
            rig.put(self.sinks),
            Rounding.NONE,
            window,
            self.compression.compressor if ratio else None,
        )
        # Queries repeat after a prime number of positions, which saves making them all.
        self.queries = defaultdict(lambda: _Cycle(rig.normal(37, self.heads * WIDTH, std=3)))
        self.kv = defaultdict(lambda: rig.normal(CONTEXT, WIDTH, std=2))
        self.compressed = {}

    def begin(self, slot, start, stop, like=None):
        """Readies a sequence for its positions from `start` to `stop`, without the ops."""
        if like is not None:
            self.queries[slot], self.kv[slot] = self.queries[like], self.kv[like]
        if self.ratio:
            rows = self.rig.normal(stop // self.ratio, WIDTH) if like is None else self.compressed[like]
            self.compressed[slot] = self.compression.fill(slot, rows)
        ring, positions = np.full((1, WINDOW, WIDTH), np.nan), np.arange(max(start - WINDOW, 0), start)
        if start:
            ring[0, positions % WINDOW] = self.window_rows(slot, positions)
        self.rig.device.write(self.layer.window[slot : slot + 1], ring.astype(self.layer.window.dtype))

    def window_rows(self, slot, positions):
        return equations.rope(self.norm_weight * equations.rms(self.kv[slot][positions]), positions, PAIRS)

    def choice(self, position):
        picks = np.sort(np.random.default_rng(position).permutation((position + 1) // 4)[: self.top_k])
        return np.pad(picks, (0, self.top_k - len(picks)), constant_values=-1)

    def inputs(self, runs, padding):
        chosen = [self.choice(run.start + i) for run in runs for i in range(run.length)] + [self.choice(0)] * padding
        return inputs_of(runs, self.queries, padding), inputs_of(runs, self.kv, padding), np.int32(chosen)

    def step(self, *runs, padding=0, then=None, **options):
        """The result, or its product with the matrix `then`."""
        rig, (queries, kv, chosen) = self.rig, self.inputs(runs, padding)
        out, rows = rig.device.operand(*queries.shape), rig.rows(runs, self.table, padding, **options)
        chosen = rig.put(chosen, np.int32) if self.ratio == 4 else None
        ops = [LatentAttention(self.layer, rig.strided(queries), rig.strided(kv), chosen, out, rows)]
        if then:
            ops.append(Matmul(then, out, out := rig.nans(len(kv), then.shape[0])))
        rig.run(*ops)
        return rig.read(out)[: len(kv) - padding]

    def dense(self, *runs):
        return np.array([self._attend(run.slot, run.start + i) for run in runs for i in range(run.length)])

    def _attend(self, slot, position):
        seen = self.window_rows(slot, np.arange(max(position + 1 - WINDOW, 0), position + 1))
        if self.ratio:
            picks = self.choice(position) if self.ratio == 4 else np.arange((position + 1) // self.ratio)
            seen = np.vstack([seen, self.compressed[slot][picks[picks >= 0]]])
        heads = equations.rms(self.queries[slot][position : position + 1].reshape(1, self.heads, WIDTH))
        scores = equations.rope(heads, [position], PAIRS)[0] @ seen.T / np.sqrt(WIDTH)
        weights = equations.softmax(np.column_stack([scores, self.sinks]))[:, :-1]
        return equations.rope((weights @ seen)[None], [-position], PAIRS).ravel()


class _Cycle:
    def __init__(self, rows):
        self.rows = rows

    def __getitem__(self, span):
        return self.rows[np.arange(span.start, span.stop) % len(self.rows)]


def in_chunks(step, slot, start=0):
    """Takes a sequence through `CHUNKS`, beside another in slot 4 and some padding."""
    pieces, done = [], 0
    for i, length in enumerate(CHUNKS):
        pieces.append(step(Run(4, i), Run(slot, start + done, length), padding=i % 3, decode=length == 1))
        done += length
    return pieces


@every_compressor
def test_each_finished_block_is_pooled_into_one_row(rig, ratio, width):
    compression = Compression(rig, ratio, width)
    compression.step(Run(1, 0, 131), Run(3, 0, 3), Run(0, 0, 14), padding=2)
    compression.step(Run(1, 131, 128), Run(0, 14, 9))
    compression.step(Run(3, 3), Run(1, 259), Run(0, 23), padding=5, decode=True)
    for slot, length in [(1, 260), (3, 4), (0, 24)]:
        assert_close(compression.cached(slot, length), compression.expected(slot, length), rig.rounded)
    assert compression.rows_written() == 260 // ratio + 4 // ratio + 24 // ratio


@every_compressor
def test_compressed_rows_have_the_same_bits_in_any_chunks(rig, ratio, width):
    compression, length = Compression(rig, ratio, width), sum(CHUNKS)
    compression.x[1], compression.x[4] = compression.x[0], np.full_like(compression.x[0], np.nan)
    compression.step(Run(0, 0, 150))
    compression.step(Run(0, 150, length - 150))
    in_chunks(compression.step, slot=1)
    assert_same(compression.cached(1, length), compression.cached(0, length))


@every_compressor
def test_a_compressor_resumes_from_snapshots_taken_inside_a_chunk(rig, ratio, width):
    compression, lengths = Compression(rig, ratio, width), (127, 128, 250)
    compression.step(Run(0, 0, 125))
    saves = [(5 + length - 126, SEQUENCES + i) for i, length in enumerate(lengths)]
    compression.step(Run(4, 0, 5), Run(0, 125, 135), saves=[(-1, -1), *saves])
    carried = compression.compressor.carried
    for slot, length, (_, saved) in zip((1, 2, 3), lengths, saves, strict=True):
        compression.x[slot] = compression.x[0]
        rig.device.copy(carried[saved : saved + 1], carried[slot : slot + 1])
        compression.step(Run(slot, length, 260 - length))
        assert_same(compression.cached(slot, 260)[length // ratio :], compression.cached(0, 260)[length // ratio :])


@every_compressor
def test_one_recorded_compressor_serves_sequences_at_any_phase(rig, ratio, width):
    compression, starts = Compression(rig, ratio, width), {0: 125, 2: 2, 3: 127}
    for slot, start in starts.items():
        compression.step(Run(slot, 0, start))
    rows, x = rig.rows([], compression.table, padding=4, decode=True), rig.nans(4, compression.x[0].shape[1])
    replay = rig.device.record([Compress(compression.compressor, x, rows)])
    for i in range(5):
        runs = [Run(slot, start + i) for slot, start in starts.items()][:: (-1) ** i]
        rig.rewrite(rows, runs)
        rig.device.write(x, inputs_of(runs, compression.x, padding=1))
        replay()
    for slot, start in starts.items():
        assert_close(compression.cached(slot, start + 5), compression.expected(slot, start + 5), rig.rounded)


@every_layer
def test_window_compressed_rows_and_sink_share_one_softmax(rig, model, ratio):
    layer, runs = Layer(rig, model, ratio), [Run(1, 0, 133), Run(3, CONTEXT - 134, 9), Run(0, 124, 3)]
    for run in runs:
        layer.begin(run.slot, run.start, run.span.stop + 1)
    assert_close(layer.step(*runs, padding=2), layer.dense(*runs), rig.rounded)
    runs = [Run(run.slot, run.span.stop) for run in runs]
    assert_close(layer.step(*runs, padding=5, decode=True), layer.dense(*runs), rig.rounded)
    assert np.isnan(rig.read(layer.layer.window)[[2, *range(4, SLOTS)]]).all()


@pytest.mark.parametrize("model", [replace(LATENT, heads=64, index_top_k=512)], ids=["flash"])
def test_many_heads_and_many_chosen_rows(rig, model):
    layer, runs = Layer(rig, model, ratio=4), [Run(0, 2100, 2), Run(1, 700)]
    for run in runs:
        layer.begin(run.slot, run.start, run.span.stop + 1)
    assert_close(layer.step(*runs), layer.dense(*runs), rig.rounded)
    assert_close(layer.step(Run(0, 2102), decode=True), layer.dense(Run(0, 2102)), rig.rounded)


@pytest.mark.parametrize(("ratio", "rounding"), [(0, Rounding.NONE), (4, Rounding.FP8), (128, Rounding.NONE)])
def test_attention_has_the_same_bits_in_any_chunks(rig, model, ratio, rounding):
    layer, length = Layer(rig, model, ratio), sum(CHUNKS)
    layer.layer = replace(layer.layer, rounding=rounding)
    layer.begin(0, 0, length)
    layer.begin(1, 0, length, like=0)
    layer.kv[4] = np.full_like(layer.kv[0], np.nan)
    whole = np.concatenate([layer.step(Run(0, 0, 150)), layer.step(Run(0, 150, length - 150))])
    assert_same(np.concatenate([piece[1:] for piece in in_chunks(layer.step, slot=1)]), whole)


@pytest.mark.parametrize("model", [replace(LATENT, heads=40)], ids=["many heads"])
@pytest.mark.parametrize("ratio", [4, 128])
def test_the_kernel_for_many_rows_and_heads_gives_the_same_bits(rig, model, ratio, monkeypatch):
    layer = Layer(rig, model, ratio)
    layer.begin(0, 300, 303)
    layer.begin(1, 300, 303, like=0)
    singly = np.concatenate([layer.step(Run(1, position), decode=True) for position in range(300, 303)])
    monkeypatch.setattr(cuda_launches, "FEWEST_PREFILL_ROWS", 1)
    monkeypatch.setattr(cuda_launches, "FEWEST_WGMMA_SPANS", 1)
    assert_same(layer.step(Run(0, 300, 3)), singly)


@pytest.mark.parametrize("model", [replace(LATENT, heads=40, index_top_k=576)], ids=["eleven spans"])
def test_a_matmul_directly_after_that_kernel_gives_the_same_bits(rig, model, monkeypatch):
    layer, matrix = Layer(rig, model, 4), rig.device.matrix(rig.tensor(QuantType.Q8_0, 16 * model.heads, WIDTH))
    layer.begin(0, 2200, 2217)
    layer.begin(1, 2200, 2217, like=0)
    expected = layer.step(Run(1, 2200, 17), then=matrix)
    monkeypatch.setattr(cuda_launches, "FEWEST_PREFILL_ROWS", 1)
    monkeypatch.setattr(cuda_matmul, "MOST_GEMV_ROWS", 8)
    assert_same(layer.step(Run(0, 2200, 17), then=matrix), expected)


def test_a_window_resumes_from_snapshots_taken_inside_a_chunk(rig, model):
    layer, lengths = Layer(rig, model, ratio=0), (101, 128, 240)
    layer.begin(0, 100, 0)
    saves = [(5 + length - 101, SEQUENCES + i) for i, length in enumerate(lengths)]
    whole = layer.step(Run(4, 0, 5), Run(0, 100, 145), saves=saves)[5:]
    window = layer.layer.window
    for slot, length, (_, saved) in zip((1, 2, 3), lengths, saves, strict=True):
        layer.begin(slot, 0, 0, like=0)
        rig.device.copy(window[saved : saved + 1], window[slot : slot + 1])
        assert_same(layer.step(Run(slot, length, 3)), whole[length - 100 : length - 97])


@every_layer
def test_recorded_attention_follows_the_positions_and_the_slots(rig, model, ratio):
    layer, starts = Layer(rig, model, ratio), {0: 126, 2: 0, 3: CONTEXT - 3}
    for slot, start in starts.items():
        layer.begin(slot, start, start + 3)
    rows, out = rig.rows([], layer.table, padding=4, decode=True), rig.device.operand(4, model.heads * WIDTH)
    buffers = [rig.put(values, values.dtype) for values in layer.inputs([Run(0, 0)], padding=3)]
    queries, kv, chosen = buffers
    chosen = chosen if ratio == 4 else None
    replay = rig.device.record([LatentAttention(layer.layer, queries, kv, chosen, out, rows)])
    for i in range(3):
        runs = [Run(slot, start + i) for slot, start in starts.items()][:: (-1) ** i]
        rig.rewrite(rows, runs)
        for buffer, values in zip(buffers, layer.inputs(runs, padding=1), strict=True):
            rig.device.write(buffer, values)
        replay()
        assert_close(rig.read(out)[:3], layer.dense(*runs), rig.rounded)
