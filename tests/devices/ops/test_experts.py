"""What the experts op computes. `test_cache_table.py` has how it finds the experts."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

from ds4serve.devices.expert_cache import ExpertTensors
from ds4serve.devices.ops.moe import BiasedSwiglu, Experts, Mlp, Routing
from ds4serve.weights.tensor import MATRIX_TYPES, QuantType
from tests.devices import equations
from tests.devices.rig import PLAIN, assert_close, assert_rows_are_independent, assert_same

Q8_0 = QuantType.Q8_0
WIDE = replace(PLAIN, experts=6, expert_width=256, shared_width=256)  # K-quants need rows of 256


def random_inputs(rig, model, count):
    experts = np.array([rig.random.permutation(model.experts)[: model.experts_used] for _ in range(count)], np.int32)
    return experts, np.abs(rig.normal(*experts.shape)), rig.normal(count, model.width)


def run(rig, cache, experts, weights, x, limit=np.inf, before=None, layer=0, **options):
    out = rig.nans(*x.shape) if before is None else rig.put(before)
    routing = Routing(rig.put(experts, np.int32), rig.put(weights))
    rig.run(Experts(cache, layer, routing, rig.operand(x), out, limit, add=before is not None, **options))
    return rig.read(out)


def shared_expert(rig, model, limit, kind=Q8_0, gain=1.0):
    """The expert, and its dequantized matrices."""
    gate, up = (rig.tensor(kind, model.shared_width, model.width, gain=gain) for _ in range(2))
    down = rig.tensor(kind, model.width, model.shared_width)
    return Mlp(rig.device.matrix(gate, up), rig.device.matrix(down), limit), [t.floats() for t in (gate, up, down)]


@pytest.mark.parametrize("model", [WIDE], ids=["256"])
@pytest.mark.parametrize(
    "types",
    [(kind, kind) for kind in MATRIX_TYPES] + [(QuantType.IQ2_XXS, QuantType.Q2_K)],
    ids=lambda types: "-".join(kind.name for kind in types),
)
def test_experts_of_every_type(rig, model, types):
    layer, inputs = rig.experts(model, *types), random_inputs(rig, model, 33)
    cache = rig.device.expert_cache([layer], [3])
    y = run(rig, cache, *inputs)
    assert_close(y, equations.routed(layer, *inputs), rig.rounded)
    assert_same(run(rig, cache, *(each[-1:] for each in inputs)), y[-1:])


@pytest.mark.parametrize("model", [replace(WIDE, expert_width=640)], ids=["640"])
@pytest.mark.parametrize(
    "types",
    [(QuantType.IQ1_M, QuantType.Q2_0), (QuantType.IQ3_S, QuantType.IQ4_NL), (QuantType.Q4_K, QuantType.Q5_1)],
    ids=lambda types: "-".join(kind.name for kind in types),
)
def test_experts_of_flash_nexts_width_and_types(rig, model, types):
    test_experts_of_every_type(rig, model, types)


def test_a_lone_row_may_list_an_expert_twice(rig, model):
    """As a hash-routed layer's table may."""
    layer, (experts, weights, x) = rig.experts(model, Q8_0, Q8_0), random_inputs(rig, model, 1)
    experts[0, -1] = experts[0, 0]
    y = run(rig, rig.device.expert_cache([layer], [3]), experts, weights, x)
    assert_close(y, equations.routed(layer, experts, weights, x), rig.rounded)


def test_gate_and_up_may_lie_in_one_tensor(rig, model):
    layer, inputs = rig.experts(model, Q8_0), random_inputs(rig, model, 9)
    y = run(rig, rig.device.expert_cache([rig.joined(layer)], [3]), *inputs)
    assert_close(y, equations.routed(layer, *inputs), rig.rounded)


def test_gate_and_up_may_differ_in_type(rig, model):
    layer = replace(rig.experts(model, Q8_0), up=rig.experts(model, QuantType.MXFP4).up)
    inputs = random_inputs(rig, model, 9)
    y = run(rig, rig.device.expert_cache([layer], [3]), *inputs)
    assert_close(y, equations.routed(layer, *inputs), rig.rounded)


@pytest.mark.parametrize("model", [replace(PLAIN, width=96, expert_width=32, shared_width=32), PLAIN], ids=["32", "64"])
@pytest.mark.parametrize("count", [1, 70])
def test_clamps_the_shared_expert_and_the_scaled_sum(rig, model, count):
    layer, (shared, matrices) = rig.experts(model, Q8_0, gain=2), shared_expert(rig, model, 2.0, gain=2)
    inputs, before = random_inputs(rig, model, count), rig.normal(count, model.width)
    cache = rig.device.expert_cache([layer], [model.experts])
    expected = 0.4 * (equations.routed(layer, *inputs, 3.0) + equations.mlp(*matrices, inputs[2], 2.0))
    assert_close(run(rig, cache, *inputs, 3.0, shared=shared, scale=0.4), expected, rig.rounded)
    assert_close(run(rig, cache, *inputs, 3.0, before, shared=shared, scale=0.4), before + expected, rig.rounded)


@pytest.mark.parametrize("model", [replace(PLAIN, width=320, expert_width=192)], ids=["320"])
def test_biased_experts_add_their_own_biases_in_any_batch_and_skip_padding(rig, model):
    layer, (experts, weights, x) = rig.experts(model, QuantType.MXFP4, gain=2), random_inputs(rig, model, 70)
    biases, expected = [rig.normal(model.experts, part.shape[1]) for part in layer.parts], np.zeros(x.shape)
    for expert in range(model.experts):
        gate, up, down = (part.part(expert).floats().T for part in layer.parts)
        g = np.minimum(np.float64(x) @ gate + biases[0][expert], 3)
        hidden = g * equations.sigmoid(1.7 * g) * (np.clip(x @ up + biases[1][expert], -3, 3) + 1)
        expected += (weights * (experts == expert)).sum(1, keepdims=True) * (hidden @ down + biases[2][expert])
    cache, biased = rig.device.expert_cache([layer], [5]), BiasedSwiglu(*map(rig.put, biases), 1.7)
    y = run(rig, cache, experts, weights, x, 3.0, biased=biased)
    assert_close(y, expected, rig.rounded)
    experts[-1], weights[-1], x[-1] = -1, np.nan, np.nan
    assert_same(run(rig, cache, experts[-3:], weights[-3:], x[-3:], 3.0, biased=biased)[:2], y[-3:-1])


def test_the_gate_is_capped_from_above_only(rig, model):
    """With a limit this small, clamping negative gates too would change most numbers."""
    layer, inputs = rig.experts(model, QuantType.F16), random_inputs(rig, model, 9)
    y = run(rig, rig.device.expert_cache([layer], [0]), *inputs, limit=0.5)
    assert_close(y, equations.routed(layer, *inputs, 0.5), rig.rounded)


@pytest.mark.parametrize("count", [3, 33])
def test_swiglu_rows_may_lie_outside_float16(rig, model, count):
    layer, (shared, matrices) = rig.experts(model, Q8_0), shared_expert(rig, model, np.inf)
    experts, weights, x = random_inputs(rig, model, count)
    x *= np.resize(np.float32([2000, 1, 1e-3]), (count, 1))  # the products reach 1e7, or stay near 1e-7
    y = run(rig, rig.device.expert_cache([layer], [model.experts]), experts, weights, x, shared=shared)
    expected = equations.routed(layer, experts, weights, x) + equations.mlp(*matrices, x)
    assert_close(y, expected, rig.rounded)


def test_the_same_bits_in_any_batch(rig, model):
    cache, (shared, _) = rig.device.expert_cache([rig.experts(model, Q8_0)], [7]), shared_expert(rig, model, 10.0)
    experts, weights, x = random_inputs(rig, model, 150)
    experts[::3], experts[1::3] = [5, 0, 15, 9], [9, 5, 2, 0]  # some experts get many rows, and some few
    assert_rows_are_independent(lambda *inputs: run(rig, cache, *inputs, 10.0, shared=shared), experts, weights, x)


@pytest.mark.parametrize("count", [1, 9, 70])
def test_the_same_bits_with_any_number_of_slots(rig, model, count):
    layers, inputs = [rig.experts(model, Q8_0) for _ in range(2)], random_inputs(rig, model, count)
    resident = rig.device.expert_cache(layers, [2 * model.experts])
    for layer in range(2):
        rig.device.preload(resident, layer, range(model.experts))
    expected = [run(rig, resident, *inputs, layer=layer) for layer in range(2)]
    for slots in (0, 1, model.experts_used + 1):
        cache = rig.device.expert_cache(layers, [slots])
        for layer in (0, 1, 0):
            assert_same(run(rig, cache, *inputs, layer=layer), expected[layer])


def test_an_evicted_expert_leaves_no_trace(rig, model):
    """The slots are first filled with experts that are NaN, and then a batch needs more experts than fit."""
    good, slots = rig.experts(model, Q8_0), model.experts_used + 1
    nans = np.full(good.gate.nbytes, 0xFF, np.uint8)
    assert np.isnan(gguf.dequantize(nans, Q8_0)).all()
    bad = ExpertTensors(*(rig.stored(Q8_0, part.shape, nans) for part in good.parts))
    cache, inputs = rig.device.expert_cache([bad, good], [slots]), random_inputs(rig, model, 9)
    rig.device.preload(cache, 0, range(slots))
    rig.device.write(cache.table.victims.columns(0, slots), np.arange(slots, dtype=np.int32)[None])
    expected = run(rig, rig.device.expert_cache([good], [model.experts]), *inputs)
    for _ in range(2):
        assert_same(run(rig, cache, *inputs, layer=1), expected)
    assert rig.read(cache.table.counts)[2] == slots


def test_a_replay_follows_the_routing_and_skips_padding(rig, model):
    layer, (shared, _) = rig.experts(model, Q8_0), shared_expert(rig, model, 10.0)
    cache, eager = (rig.device.expert_cache([layer], [6]) for _ in range(2))
    experts, weights, x = random_inputs(rig, model, 8)
    routing, operand, out = Routing(rig.put(experts, np.int32), rig.put(weights)), rig.operand(x), rig.nans(*x.shape)
    replay = rig.device.record([Experts(cache, 0, routing, operand, out, 10.0, shared)])
    for live in (5, 8, 0, 1):
        inputs = experts, weights, x = random_inputs(rig, model, 8)
        experts[live:], weights[live:], x[live:] = -1, np.nan, np.nan
        for buffer, values in zip((routing.experts, routing.weights, operand), inputs, strict=True):
            rig.device.write(buffer, values)
        replay()
        if live:
            expected = run(rig, eager, *(each[:live] for each in inputs), 10.0, shared=shared)
            assert_same(rig.read(out)[:live], expected)
        assert_same(rig.read(cache.table.report), rig.read(eager.table.report))
