"""Ill-formed calls are refused before they reach a back end."""

import dataclasses
from dataclasses import replace

import numpy as np
import pytest

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.expert_cache import ExpertCache
from ds4serve.devices.generate import all_ops, headers
from ds4serve.devices.ops.attention import Attention, KvCache, RopeStore, WindowAttention
from ds4serve.devices.ops.delta import Convolution, DeltaLayer, DeltaRule, recent_floats
from ds4serve.devices.ops.dense import Embed, Embedding, Gather, Matmul, Matrix, Norm, Silu
from ds4serve.devices.ops.drafting import Delay, SumParts, WindowStore
from ds4serve.devices.ops.hyper import HyperConnect, Mixer
from ds4serve.devices.ops.latent import Compress, Index, LatentAttention, LatentLayer, Rounding
from ds4serve.devices.ops.moe import BiasedSwiglu, Experts, Mlp, Route, Router, Routing, Scoring
from ds4serve.devices.ops.sampling import SAMPLE_PARAMS, SAMPLED, Commit, Sample, SamplerState
from ds4serve.devices.ops.streams import AddNgrams, HashNgrams, StreamMix, StreamNorm
from ds4serve.weights.tensor import QuantType
from tests.devices.compression import Compression
from tests.devices.rig import LATENT, Run

Q8_0, N = QuantType.Q8_0, 2


@pytest.fixture
def model():
    return LATENT


@pytest.fixture
def ops(rig, model):
    """A well-formed one of each kind."""
    device, width = rig.device, model.width
    floats, operand = (lambda *shape: device.buffer(shape)), (lambda columns: device.operand(N, columns))

    def ints(*shape):
        return device.buffer(shape, np.int32)

    def matrix(*shape):
        return device.matrix(rig.tensor(Q8_0, *shape))

    norm, compressor, keys = (
        rig.norm(width)[0],
        Compression(rig, 4, 512).compressor,
        Compression(rig, 4, 128).compressor,
    )
    rows, routing = rig.rows([Run(0, 0, N)], saves=[(0, 1)]), Routing(ints(N, 4), floats(N, 4), floats(N, 1))
    kv_cache = KvCache(*(device.buffer((2, 2, 64, 64), device.cache_dtype) for _ in range(2)))
    window = device.buffer((2, 128, 512), device.cache_dtype)
    layer = LatentLayer(compressor.norm, floats(32), floats(4), Rounding.FP8, window, compressor)
    mixer = Mixer(floats(24, 4 * width), floats(24), floats(3), 20, 1e-6)
    router = Router(floats(16, width), Scoring.SQRT_SOFTPLUS, 1.0, floats(16), ints(50, 4), floats(width), floats(16))
    cache, shared = (
        device.expert_cache([rig.experts(model, Q8_0)], [1]),
        Mlp(matrix(128, width), matrix(width, 64), 1.0),
    )
    state = SamplerState(ints(3), ints(3, 323), floats(3, 323), ints(3, 11))
    x, exact = operand(width), floats(N, width)
    params, sampled = device.buffer((N,), SAMPLE_PARAMS), device.buffer((N,), SAMPLED)
    state_of_heads = floats(2, 2, 128 * 128), floats(2, 2, recent_floats(False))
    delta = DeltaLayer(floats(512, 4), floats(2), floats(2), keys.norm, False, *state_of_heads)
    streams, factors, wide_norm = floats(N, 4 * width), floats(N, 4), rig.norm(4 * width)[0]
    hashing = (rig.put([3, 5, 7], np.int64), rig.put([[0, 9]] * 4, np.int64), 0, ints(2, 3, 4))
    dilated = Convolution(floats(4 * width, 4), floats(2, 10, 4 * width))
    return [
        DeltaRule(delta, floats(N, 512), floats(N, 256), floats(N, 2), floats(N, 2), operand(256), rows),
        StreamNorm(streams, exact, floats(N, 4), wide_norm, factors, operand(4 * width)),
        Silu(exact, 1.0, x, floats(N, width)),
        StreamMix(streams, wide_norm, factors, floats(N, 4 * width), x, exact),
        HashNgrams(*hashing, ints(4 * N), rows),
        AddNgrams(streams, factors, floats(N, 4 * width), exact, wide_norm, wide_norm, wide_norm, dilated, rows),
        Embed(device.embedding(rig.tensor(Q8_0, 50, width)), ints(N), exact),
        Gather(floats(N, width), ints(N), exact),
        Norm(floats(N, width), norm, x, exact),
        Matmul(matrix(43, width), x, floats(N, 43), 1.0, True, floats(43)),
        RopeStore(floats(N, 8 * 64), floats(32), kv_cache, rows),
        Attention(exact, kv_cache, 1.0, x, rows, floats(N, width), ints(N, 2), floats(4)),
        WindowAttention(floats(N, 768), floats(32), window, 1.0, x, rows, floats(4)),
        HyperConnect(floats(N, 4 * width), floats(N, width), floats(N, 20), mixer, norm, x, exact),
        Compress(replace(compressor, member_bias=floats(512)), floats(N, 2048), rows),
        Index(keys, floats(N, 8 * 128), floats(N, 8), ints(N, 16), rows, keys.norm),
        LatentAttention(layer, floats(N, 2048), floats(N, 512), ints(N, 16), operand(2048), rows),
        SumParts(streams, exact),
        Delay(exact, floats(2, 1, width), floats(N, width), rows),
        WindowStore(replace(layer, compressor=None), floats(N, 512), rows),
        Route(router, exact, routing, rows),
        Experts(
            cache,
            0,
            routing,
            x,
            exact,
            1.0,
            shared,
            biased=BiasedSwiglu(floats(16, 64), floats(16, 64), floats(16, width), 1.7),
        ),
        Sample(floats(N, 323), params, state, sampled),
        Commit(params, sampled, state),
    ]


def spoiled(argument):
    """The argument with one of its buffers of the wrong type, kind or number of dimensions."""
    if isinstance(argument, Buffer):
        yield replace(argument, dtype=np.dtype(np.int16))
        yield replace(argument, operand=not argument.operand)
        yield replace(argument, shape=(*argument.shape, 2))
    elif dataclasses.is_dataclass(argument) and not isinstance(argument, ExpertCache | Matrix | Embedding):
        for field in dataclasses.fields(argument):
            yield from (replace(argument, **{field.name: bad}) for bad in spoiled(getattr(argument, field.name)))


def assert_refused(device, op, **change):
    with pytest.raises(ValueError, match="must"):
        device.run([replace(op, **change)])


def test_every_buffer_of_every_op_is_checked_for_type_kind_and_dimensions(device, ops):
    assert {type(op) for op in ops} == set(all_ops())
    for op in ops:
        for name, argument in vars(op).items():
            for bad in spoiled(argument):
                if not (isinstance(op, Embed | SumParts) and name == "out" and bad.operand):  # it may be either
                    assert_refused(device, op, **{name: bad})


def test_buffers_must_agree_in_rows_and_columns(device, ops):
    for op in ops:
        for name, buffer in vars(op).items():
            if (
                isinstance(buffer, Buffer)
                and (op.name, name) != ("gather", "x")
                and name not in ("frequencies", "ring", "window")
            ):
                assert_refused(device, op, **{name: buffer[:1]})
            if isinstance(buffer, Buffer) and len(buffer.shape) == 2 and name != "chosen":
                assert_refused(device, op, **{name: replace(buffer, shape=(N, buffer.shape[1] - 1))})


@pytest.mark.parametrize("backend", ["reference"])
def test_those_ops_are_taken_as_they_are(device, ops):
    device.run(ops)
    assert device.ops_run == len(ops)


def test_the_generated_structs_are_current():
    assert [path.name for path, text in headers().items() if path.read_text() != text] == [], "run `make structs`"


def test_views_and_groups_must_suit_the_kernels_tiles(rig):
    device, (norm, _), wide = rig.device, rig.norm(64), rig.device.buffer((N, 68))
    for x in (wide.columns(1, 65), device.buffer((N, 65)).columns(0, 64)):
        with pytest.raises(ValueError, match="aligned"):
            device.run([Norm(x, norm, device.operand(N, 64))])
    for rows, columns in [(16, 128), (32, 64)]:
        matrix = device.matrix(rig.tensor(Q8_0, rows, columns))
        with pytest.raises(ValueError, match="grouped"):
            device.run([Matmul(matrix, device.operand(N, 2 * columns), wide.columns(0, rows))])


def test_transfers_must_match_their_buffers(device):
    buffer = device.buffer((2, 32))
    for call in [
        lambda: device.write(buffer, np.zeros((2, 32), np.float64)),
        lambda: device.write(buffer, np.zeros((1, 32), np.float32)),
        lambda: device.copy(buffer, device.buffer((2, 32), np.int32)),
        lambda: device.copy(buffer[:1], buffer),
        lambda: device.copy(buffer, device.operand(2, 32)),
        lambda: device.copy(device.operand(2, 32), buffer),
    ]:
        with pytest.raises(ValueError):
            call()


def test_weights_must_fit_together(rig, model):
    device, layer = rig.device, rig.experts(model, Q8_0)
    cache = device.expert_cache([layer], [1])
    for call in [
        lambda: device.matrix(),
        lambda: device.matrix(rig.tensor(QuantType.F32, 16, 48)),
        lambda: device.matrix(layer.gate),
        lambda: device.matrix(layer.gate.part(0), layer.down.part(0)),
        lambda: device.embedding(replace(layer.gate.part(0), type=QuantType.I32)),
        lambda: device.expert_cache([layer], [1, 1]),
        lambda: device.expert_cache([layer], [-1]),
        lambda: device.expert_cache([replace(layer, down=layer.up)], [1]),
        lambda: device.preload(cache, 1, [0]),
        lambda: device.preload(cache, 0, [model.experts]),
    ]:
        with pytest.raises(ValueError):
            call()
