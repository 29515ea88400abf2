"""The product kernels that only large steps or matrices reach. Each must give the bits of a row alone."""

from dataclasses import replace

import numpy as np
import pytest

from ds4serve.devices.cuda.launches import matmul
from ds4serve.errors import UserError
from ds4serve.weights.tensor import MATRIX_TYPES, QuantType
from tests.devices import equations
from tests.devices.backends import open_backend
from tests.devices.ops.test_dense import exact_product, multiply
from tests.devices.ops.test_experts import random_inputs, run
from tests.devices.rig import PLAIN, assert_close, assert_same

ROWS = 200
BANDED_ROWS = 8 * matmul.WGMMA_JOB + 140  # a whole band of jobs, and part of another
MODEL = replace(PLAIN, width=768, experts=4, experts_used=2, expert_width=256)
every_type = pytest.mark.parametrize("kind", MATRIX_TYPES, ids=lambda kind: kind.name)


@pytest.fixture(
    params=[
        pytest.param("cuda", marks=pytest.mark.gpu),
        pytest.param("tests.devices.cuda.test_kernels:open_portable", marks=pytest.mark.gpu, id="portable"),
        pytest.param("tests.devices.cuda.emulator:open_emulated", marks=pytest.mark.slow, id="emulated"),
    ]
)
def backend(request):
    return request.param


@pytest.fixture
def device(backend):
    device = open_backend(backend, MODEL.workload(BANDED_ROWS))
    yield device
    device.close()


@every_type
def test_a_dense_matrix_for_many_rows(rig, kind):
    tensor, x = rig.tensor(kind, 139, 1280), rig.normal(ROWS, 1280)
    matrix = rig.device.matrix(tensor)
    y = multiply(rig, matrix, x)
    assert_close(y, exact_product([tensor], x), rig.rounded)
    assert_same(multiply(rig, matrix, x[::29]), y[::29])


@pytest.mark.parametrize("kind", [QuantType.Q8_0, QuantType.Q4_K], ids=lambda kind: kind.name)
@pytest.mark.parametrize("count", [13, 37])
def test_a_tall_matrix_for_some_rows(rig, kind, count):
    tensor, x = rig.tensor(kind, 16 * matmul.FEWEST_PAIRED_TILES + 7, 512), rig.normal(count, 512)
    matrix = rig.device.matrix(tensor)
    y = multiply(rig, matrix, x)
    assert_close(y, exact_product([tensor], x), rig.rounded)
    assert_same(multiply(rig, matrix, x[-1:]), y[-1:])


@pytest.mark.parametrize("types", [(QuantType.IQ2_XXS, QuantType.Q2_K), (QuantType.Q4_K, QuantType.Q8_0)], ids=str)
def test_experts_with_more_rows_than_a_job_and_with_few(rig, types):
    layer, (experts, weights, x) = rig.experts(MODEL, *types), random_inputs(rig, MODEL, ROWS)
    experts[:] = np.array([[0, 1]] * 100 + [[2, 0]] * 97 + [[3, 0]] * 3)
    cache = rig.device.expert_cache([layer], [2])
    y = run(rig, cache, experts, weights, x)
    assert_close(y, equations.routed(layer, experts, weights, x), rig.rounded)
    assert_same(run(rig, cache, experts[1::22], weights[1::22], x[1::22]), y[1::22])


@pytest.mark.parametrize("kind", [QuantType.Q4_0, QuantType.Q8_0], ids=["two tiles", "one tile"])
def test_experts_with_every_number_of_rows_that_has_its_own_loop(rig, monkeypatch, kind):
    """Three steps to an item, so the items that a block takes in a row begin at different stages of its ring."""
    model, counts = (
        replace(MODEL, width=384, experts=8, experts_used=1, expert_width=160),
        [1, 33, 64, 65, 96, 111, 113, 140],
    )
    layer, (_, weights, x) = rig.experts(model, kind), random_inputs(rig, model, sum(counts))
    experts, cache = rig.random.permutation(np.repeat(range(8), counts))[:, None], rig.device.expert_cache([layer], [8])
    rig.device.preload(cache, 0, range(8))
    monkeypatch.setattr(matmul, "FEWEST_WAVES", 1)
    y = run(rig, cache, experts, weights, x)
    assert_close(y, equations.routed(layer, experts, weights, x), rig.rounded)
    assert_same(run(rig, cache, experts[::15], weights[::15], x[::15]), y[::15])


def test_a_grouped_matrix_for_more_rows_than_a_band_of_jobs(rig):
    tensor, x = rig.tensor(QuantType.Q8_0, 2 * 272, 128), rig.normal(BANDED_ROWS, 2 * 128)
    y = multiply(rig, rig.device.matrix(tensor), x)
    halves = [part @ rows.T for part, rows in zip(np.hsplit(x, 2), np.vsplit(tensor.floats(), 2), strict=True)]
    assert_close(y, np.hstack(halves), rig.rounded)


def assert_crowding_changes_nothing(rig, monkeypatch, model, kind):
    layer, inputs = rig.experts(model, kind), random_inputs(rig, model, 11)
    cache = rig.device.expert_cache([layer], [3])
    rig.device.preload(cache, 0, [0, 1, 2])
    monkeypatch.setattr(matmul, "CROWDED_TILES", 0)
    y = run(rig, cache, *inputs)
    assert_close(y, equations.routed(layer, *inputs), rig.rounded)
    monkeypatch.setattr(matmul, "CROWDED_TILES", 1 << 20)
    assert_same(run(rig, cache, *inputs), y)


@every_type
def test_experts_with_more_tiles_than_warps(rig, monkeypatch, kind):
    assert_crowding_changes_nothing(rig, monkeypatch, MODEL, kind)


def test_the_same_with_an_odd_number_of_steps(rig, monkeypatch):
    assert_crowding_changes_nothing(rig, monkeypatch, replace(MODEL, width=352, expert_width=96), QuantType.MXFP4)


def test_two_bit_weights_at_an_odd_place_are_refused(rig):
    with pytest.raises(UserError, match="starts at byte 30"):
        rig.device.matrix(replace(rig.tensor(QuantType.Q2_K, 16, 256), offset=30))


@pytest.mark.parametrize(
    ("kinds", "groups"), [((QuantType.Q8_0,), 1), ((QuantType.Q8_0,), 3), ((QuantType.Q4_K, QuantType.F16), 1)]
)
def test_blocks_that_stay_for_several_rounds_give_the_same_bits(rig, monkeypatch, kinds, groups):
    matrix = rig.device.matrix(*(rig.tensor(kind, 3 * 112, 1024) for kind in kinds))
    x = rig.normal(5, groups * 1024)
    expected = multiply(rig, matrix, x)
    monkeypatch.setattr(matmul.MatmulLauncher, "_rounds", lambda *_: 4)
    assert_same(multiply(rig, matrix, x), expected)
