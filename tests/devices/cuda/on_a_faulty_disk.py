"""Tests that need faulty_disk.cpp in their process. test_disk.py runs them so."""

import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ds4serve.devices.cuda.launches import experts
from ds4serve.devices.cuda.weights import fed
from ds4serve.devices.ops.dense import Embed
from tests.devices.cpu.on_a_faulty_disk import DRIBBLE, FAIL, HANG, PROCESS, hanging, mend, spoil, spoil_tensor
from tests.devices.cpu.streamed import ONE_ROW_EACH, random_choices
from tests.devices.cuda.tiered import DRIVERS, Tiered, pinned_outputs, write_layers, write_table


@pytest.fixture(params=DRIVERS)
def driver(request):
    yield request.param
    mend()


@pytest.fixture
def layers(tmp_path):
    return write_layers(tmp_path)


@pytest.mark.parametrize("ram_slots", [0, 48])
@pytest.mark.parametrize(("fault", "cause"), [(FAIL, "Input/output error"), (HANG, "the disk gave no answer in 1 s")])
def test_a_bad_spot_costs_only_the_row_that_needs_it(driver, layers, ram_slots, fault, cause):
    (expected,) = pinned_outputs(driver, layers, ONE_ROW_EACH)
    with Tiered(driver, layers, 48, ram_slots, direct=True, timeout_seconds=1.0) as tiered:
        spoil_tensor(fault, layers[2].up.part(5))
        outputs, reads = tiered.step(ONE_ROW_EACH)
        assert reads.lost_rows == (1,) and f".bin: {cause}" in reads.failure
        assert np.array_equal(outputs[:, [0, 2, 3]], expected[:, [0, 2, 3]])
        assert fault != HANG or reads.stalled_seconds > 0

        mend()  # the read that hung returns now, long after it was given up
        assert np.array_equal(tiered.step(ONE_ROW_EACH)[0], expected) and (tiered.residents() >= 0).all()


def test_a_dead_disk_spares_what_either_tier_holds_and_does_not_hold_up_closing(driver, layers):
    (expected,) = pinned_outputs(driver, layers[:1], ONE_ROW_EACH)
    with Tiered(driver, layers[:1], 4, 4, buffers=3, timeout_seconds=0.5) as tiered:
        tiered.cache.ram.preload(tiered.cache.ram_cache, 0, range(4, 8))
        tiered.device.preload(tiered.cache, 0, range(4))
        spoil(HANG, layers[0].gate.path)
        for _ in range(2):  # until no buffer is left
            outputs, reads = tiered.step(ONE_ROW_EACH)
            assert reads.lost_rows == (2, 3) and np.array_equal(outputs[:, :2], expected[:, :2])
    assert PROCESS.hanging_reads()


@pytest.mark.parametrize("recovers", [True, False])
def test_under_a_watchdog_a_wait_is_spread_over_short_kernels(driver, layers, monkeypatch, recovers):
    (expected,) = pinned_outputs(driver, layers, ONE_ROW_EACH[:2])
    monkeypatch.setattr(fed, "WATCHDOG_WAIT_SECONDS", 0.1)
    with Tiered(driver, layers, 4, 4, buffers=2, timeout_seconds=2.0, watchdog=True) as tiered:
        tiered.step(ONE_ROW_EACH[2:])  # this compiles the kernels
        launch, seconds = tiered.driver.launch, []

        def timed_launch(*arguments):
            start = time.monotonic()
            launch(*arguments)
            tiered.driver.synchronize()
            seconds.append(time.monotonic() - start)
            if recovers and PROCESS.hanging_reads() and sum(seconds) > 1:
                mend()

        tiered.driver.launch = timed_launch
        monkeypatch.setattr(tiered.driver, "branch", lambda work, link: (work(), lambda: None)[1])  # to time it
        spoil_tensor(HANG, layers[2].up.part(5))
        outputs, reads = tiered.step(ONE_ROW_EACH[:2])
        assert max(seconds) < sum(seconds) / 2 and reads.lost_rows == (() if recovers else (1,))
        kept = [0, 1] if recovers else [0]
        assert np.array_equal(outputs[:, kept], expected[:, kept])
        mend()


def test_a_layers_misses_are_all_under_way_at_once(driver, layers):
    with Tiered(driver, layers, 0, 0) as tiered, ThreadPoolExecutor() as pool:
        spoil(HANG, layers[0].down.path)
        watcher = pool.submit(lambda: (hanging(4), mend()))
        assert not tiered.step(ONE_ROW_EACH[:1])[1].lost_rows
        watcher.result()


def test_a_tables_rows_are_all_under_way_at_once_and_those_that_hang_cost_only_their_own(driver, layers, tmp_path):
    tensor, chosen = write_table(tmp_path), np.array([[1, 2], [900, 901], [3, 950]])
    with Tiered(driver, layers, 0, 0, on_disk=[tensor.name], timeout_seconds=0.5) as tiered:
        out = tiered.rig.nans(3, 2 * 160)
        op = Embed(tiered.device.embedding(tensor), tiered.rig.put(chosen.ravel(), np.int32), out, per_row=2)
        spoil(HANG, tensor.path, tensor.part(800).offset)
        tiered.device.run([op])
        reads = tiered.cache.end_step()
        assert reads.lost_rows == (1, 2) and "gave no answer" in reads.failure and PROCESS.hanging_reads() == 3
        mend()
        tiered.device.run([op])
        assert not tiered.cache.end_step().lost_rows
        assert np.array_equal(tiered.rig.read(out), tensor.floats()[chosen].reshape(3, -1))


def test_a_wrong_guess_at_the_next_layer_cannot_fail_a_step(driver, layers, monkeypatch):
    (expected,) = pinned_outputs(driver, layers, ONE_ROW_EACH[1:])
    monkeypatch.setattr(experts, "FEWEST_ROWS_AHEAD", 3)
    with Tiered(driver, layers, 0, 0) as tiered:
        spoil_tensor(HANG, layers[1].gate.part(0))  # which no row chooses
        outputs, reads = tiered.step(ONE_ROW_EACH[1:])
        assert np.array_equal(outputs, expected) and not reads.lost_rows and PROCESS.hanging_reads() == 1
        mend()


def test_late_and_broken_off_reads_into_tiny_tiers_change_nothing(driver, layers):
    steps = [random_choices(rows, seed=rows) for rows in (1, 5, 2)]
    with Tiered(driver, layers[:1] * 3, 5, 3, buffers=2, direct=True, chunk_bytes=8192) as tiered:
        for choices, expected in zip(steps, pinned_outputs(driver, layers[:1] * 3, *steps), strict=True):
            spoil(DRIBBLE, layers[0].up.path)
            assert np.array_equal(tiered.step(choices, np.arange(48))[0], expected)
