"""Experts that come to a GPU from the disk, through pinned RAM. The emulator runs the same kernels and host threads."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ds4serve.devices.cuda.launches import experts
from ds4serve.devices.cuda.weights import fed, pinned_ram
from ds4serve.devices.io.streaming import LEAST_RING_BYTES, read_room
from ds4serve.devices.ops.dense import Embed, Matmul
from ds4serve.errors import DeviceError, UserError
from ds4serve.weights.tensor import QuantType
from tests.devices.cpu.streamed import MODEL, ONE_ROW_EACH, forget, random_choices
from tests.devices.cpu.test_streaming import run_on_a_faulty_disk
from tests.devices.cuda.tiered import DRIVERS, SLOW_DRIVERS, Tiered, pinned_outputs, write_layers, write_table
from tests.devices.rig import Rig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux")
EVERYONE = np.random.default_rng(0).permutation(48)
ALSO_SLOWLY = pytest.mark.parametrize("driver", SLOW_DRIVERS)


@pytest.fixture(params=DRIVERS)
def driver(request):
    return request.param


@pytest.fixture
def layers(tmp_path):
    return write_layers(tmp_path)


@pytest.mark.parametrize(
    ("slots", "ram_slots", "buffers", "streaming"),
    [
        (0, 0, 1, {"direct": True, "chunk_bytes": 4096}),
        (5, 7, 2, {"chunk_bytes": 10_000}),
        (12, 48, 16, {"direct": True}),
    ],
)
def test_every_tier_and_way_of_reading_gives_the_same_bits(driver, layers, slots, ram_slots, buffers, streaming):
    steps = [random_choices(rows, seed) for seed, rows in enumerate((1, 3, 1, 2))]
    with Tiered(driver, layers, slots, ram_slots, buffers, **streaming) as tiered:
        for choices, expected in zip(steps, pinned_outputs(driver, layers, *steps), strict=True):
            assert np.array_equal(tiered.step(choices, EVERYONE)[0], expected)


def test_gate_and_up_may_lie_in_one_tensor(driver, layers, tmp_path):
    rig, choices = Rig(None, "cuda", tmp_path), random_choices(3, 0)
    with Tiered(driver, [rig.joined(layer) for layer in layers], 5, 7, 2) as tiered:
        assert np.array_equal(tiered.step(choices, EVERYONE)[0], *pinned_outputs(driver, layers, choices))


def test_one_recording_serves_every_step_whichever_tier_has_the_experts(driver, layers):
    steps = [random_choices(1, seed) for seed in range(200 if driver == "gpu" else 3)]
    with Tiered(driver, layers, 6, 9, buffers=1, direct=True, chunk_bytes=4096) as tiered:
        ops, outputs = tiered.prepare(steps[0])
        replay = tiered.device.record(ops)
        for choices, expected in zip(steps, pinned_outputs(driver, layers, *steps), strict=True):
            tiered.write_hints(EVERYONE)
            tiered.device.write(tiered.routing.experts, choices.astype(np.int32))
            replay()
            assert not tiered.cache.end_step().lost_rows and np.array_equal(outputs(), expected)


def test_only_what_neither_tier_holds_is_read(driver, layers):
    with Tiered(driver, layers, 2, 3) as tiered:
        tiered.cache.ram.preload(tiered.cache.ram_cache, 2, [0, 1, 15, 2])
        tiered.device.preload(tiered.cache, 1, [0, 15])
        reads = tiered.step(ONE_ROW_EACH[:1])[1]
        assert (reads.nbytes, reads.in_ram) == ((12 - 1 - 2) * layers[0].expert_bytes, (2, 9, 0, 0, 0))
        assert tiered.cache.progress() == 1 + 3  # the preload, and each layer


def test_misses_that_ram_holds_need_no_answer_from_the_host(driver, layers, monkeypatch):
    (expected,) = pinned_outputs(driver, layers, ONE_ROW_EACH[:2])
    with Tiered(driver, layers, 0, 24, timeout_seconds=0.02) as tiered:
        for index in range(3):
            tiered.cache.ram.preload(tiered.cache.ram_cache, index, range(8))
        monkeypatch.setattr(tiered.cache.feeder, "open_step", lambda: None)  # so its thread sleeps on
        outputs, reads = tiered.step(ONE_ROW_EACH[:2])
        assert np.array_equal(outputs, expected) and reads.in_ram == (24, 0, 0, 0, 0) and tiered.cache.progress() == 0


@pytest.mark.usefixtures("unnoticed_writes")
def test_steps_that_are_launched_together_each_get_their_own_reads_and_losses(driver, layers):
    steps, down = [ONE_ROW_EACH[[0, 3]], ONE_ROW_EACH[[0, 1]], ONE_ROW_EACH[[3, 1]]], layers[1].down
    expected = pinned_outputs(driver, layers, *steps)
    with Tiered(driver, layers, 48, 48) as tiered:
        os.truncate(down.path, down.offset + down.nbytes - 1)  # which costs expert 15
        prepared, ends = [tiered.prepare(choices) for choices in steps], []
        for ops, _ in prepared:
            tiered.write_hints(())
            tiered.device.run(ops)
            ends.append(tiered.cache.end_step_later())
        reads = [end() for end in ends]
        assert [(each.lost_rows, each.in_ram.misses) for each in reads] == [((1,), 24), ((), 12), ((0,), 1)]
        for (_, outputs), right, kept in zip(prepared, expected, ([0], [0, 1], [1]), strict=True):
            assert np.array_equal(outputs()[:, kept], right[:, kept])


@ALSO_SLOWLY
@pytest.mark.parametrize(("ram_slots", "buffers"), [(0, 16), (20, 3), (48, 1)])
def test_a_long_step_loads_the_next_layer_ahead_and_reads_nothing_twice(
    driver, layers, monkeypatch, ram_slots, buffers
):
    (expected,) = pinned_outputs(driver, layers, ONE_ROW_EACH)
    monkeypatch.setattr(experts, "FEWEST_ROWS_AHEAD", len(ONE_ROW_EACH))
    with Tiered(driver, layers, 0, ram_slots, buffers, direct=True) as tiered:
        for index in (2, 1, 0):
            tiered.cache.ram.preload(tiered.cache.ram_cache, index, range(16))
        outputs, reads = tiered.step(ONE_ROW_EACH, EVERYONE)
        assert np.array_equal(outputs, expected) and reads.nbytes == (48 - ram_slots) * layers[0].expert_bytes
        assert reads.in_ram.evictions == 0
        if driver == "emulated":  # where nothing stops `fetch_ahead` early
            assert tiered.rig.read(tiered.cache.lookahead.marks)[:, :2].all() == (ram_slots > 0)


@pytest.mark.usefixtures("unnoticed_writes")
@pytest.mark.parametrize(("slots", "ram_slots"), [(0, 0), (48, 48)])
def test_a_failed_read_costs_only_the_rows_that_need_it(driver, layers, slots, ram_slots):
    choices, path = ONE_ROW_EACH[[3, 0]], layers[1].down.path
    (expected,), whole = pinned_outputs(driver, layers, choices), path.read_bytes()
    with Tiered(driver, layers, slots, ram_slots, direct=True, chunk_bytes=4096) as tiered:
        os.truncate(path, len(whole) - 1)
        outputs, reads = tiered.step(choices)
        assert (reads.lost_rows, reads.failure) == ((0,), f"{path} has been truncated: it ends inside a tensor")
        assert np.array_equal(outputs[:, 1], expected[:, 1])

        path.write_bytes(whole)
        outputs, reads = tiered.step(choices)
        assert np.array_equal(outputs, expected) and not reads.lost_rows
        for table in (tiered.residents(), tiered.in_ram()):
            assert sorted(table[table >= 0]) == list(range(min(slots, 24)))  # no slot was lost


@pytest.mark.usefixtures("unnoticed_writes")
def test_one_recording_reads_a_tables_rows_from_disk_and_an_unreadable_one_costs_only_its_own_row(
    driver, layers, tmp_path
):
    tensor, random = write_table(tmp_path), np.random.default_rng(0)
    values = tensor.floats()
    with Tiered(driver, layers, 0, 0, on_disk=[tensor.name]) as tiered:
        table = tiered.device.embedding(tensor)
        table = replace(table, source=replace(table.source, counting=table.source.counting[:9]))  # so 2 rows a request
        ids, out = tiered.device.buffer((5 * 4,), np.int32), tiered.rig.nans(5, 4 * 160)
        tiered.device.run(ops := [Embed(table, ids, out, per_row=4)])
        replay = tiered.device.record(ops)
        os.truncate(tensor.path, tensor.offset + tensor.nbytes - 1)
        for lost in ((), (3,), ()):
            chosen = random.integers(999, size=(5, 4), dtype=np.int32)
            chosen[list(lost), 2] = 999
            tiered.device.write(ids, chosen.ravel())
            forget(tensor.path)
            replay()
            reads, kept = tiered.cache.end_step(), np.setdiff1d(range(5), lost)
            assert reads.lost_rows == lost and ("truncated" in (reads.failure or "")) == bool(lost)
            assert np.array_equal(tiered.rig.read(out)[kept], values[chosen[kept]].reshape(len(kept), -1))


def test_a_preload_that_cannot_read_says_why(driver, layers):
    with Tiered(driver, layers, 4, 4) as tiered:
        os.truncate(layers[0].up.path, 5000)
        for owner, cache in ((tiered.cache.ram, tiered.cache.ram_cache), (tiered.device, tiered.cache)):
            with pytest.raises(DeviceError, match="has been truncated"):
                owner.preload(cache, 0, [3])


@pytest.mark.parametrize(
    ("ram_slots", "cut", "cause"), [(None, 1, "truncated"), (None, 0, "overwritten"), (0, 0, "overwritten")]
)
def test_other_bytes_in_the_file_fail_the_device(driver, layers, ram_slots, cut, cause):
    path, other = layers[0].up.path, layers[1].up.path.read_bytes()
    with Tiered(driver, layers, 0, ram_slots) as tiered:
        path.chmod(0o600)
        tiered.cache.check()
        with path.open("r+b") as file:
            file.truncate(len(other) - 1) if cut else file.write(other)
        with pytest.raises(DeviceError, match=cause):
            tiered.cache.check()


@pytest.mark.parametrize("watchdog", [False, True])
def test_a_kernel_gives_up_on_a_host_that_never_answers(driver, layers, monkeypatch, watchdog):
    monkeypatch.setattr(fed, "PATIENCE_SECONDS", 0.0)
    monkeypatch.setattr(fed, "WATCHDOG_WAIT_SECONDS", 0.01)
    with Tiered(driver, layers, 0, 0, timeout_seconds=0.02, watchdog=watchdog) as tiered:
        monkeypatch.setattr(tiered.cache.feeder, "open_step", lambda: None)
        with pytest.raises(DeviceError, match="waited in vain"):
            tiered.step(ONE_ROW_EACH[:1])


def test_a_partly_refused_pin_keeps_what_it_got_and_leaves_room_for_transfers(driver, layers):
    (expected,) = pinned_outputs(driver, layers, ONE_ROW_EACH[:1])
    pinnable = LEAST_RING_BYTES + pinned_ram.SPARE_BYTES + 11 * read_room(layers[0])
    for pinnable_bytes, slots in ((pinnable, 11), (2 * LEAST_RING_BYTES, 0)):
        with Tiered(driver, layers, 0, 48, pinnable_bytes=pinnable_bytes) as tiered:
            assert tiered.cache.ram_cache.slots == (slots,)
            assert np.array_equal(tiered.step(ONE_ROW_EACH[:1])[0], expected)
    with pytest.raises(UserError, match="refuses to pin even a few buffers"):
        Tiered(driver, layers, 0, 48, pinnable_bytes=4096)


@ALSO_SLOWLY
@pytest.mark.parametrize("pinnable_bytes", [1 << 30, 6 << 20], ids=["in RAM", "on disk"])
def test_matrices_and_tables_larger_than_the_ring_load_unchanged(driver, layers, pinnable_bytes):
    results = []
    for ram_slots in (None, 0):
        with Tiered(driver, layers, 0, ram_slots, pinnable_bytes=pinnable_bytes) as tiered:
            rig, device, rows = tiered.rig, tiered.device, 4100
            rig._folder = layers[0].gate.path.parent
            tensor = rig.tensor(QuantType.Q8_0, rows, MODEL.width)
            product, embedded = rig.nans(1, rows), rig.nans(3, MODEL.width)
            rig.run(Matmul(device.matrix(tensor), rig.operand(rig.normal(1, MODEL.width)), product))
            table = device.embedding(rig.tensor(QuantType.Q8_0, 5 * rows, MODEL.width))
            assert isinstance(table, fed.DiskEmbedding) == (ram_slots == 0 and pinnable_bytes < 1 << 30)
            rig.run(Embed(table, rig.put([0, 3900, 5 * rows - 1], np.int32), embedded))
            results.append(np.concatenate([rig.read(product).ravel(), rig.read(embedded).ravel()]))
    assert np.array_equal(*results)


@pytest.mark.usefixtures("unnoticed_writes")
@ALSO_SLOWLY
@settings(max_examples=20, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    sizes=st.tuples(st.integers(0, 47), st.integers(0, 47), st.integers(1, 6)),
    steps=st.lists(st.tuples(st.integers(1, 6), st.integers(0, 24), st.integers(0, 999)), min_size=2, max_size=4),
)
def test_both_tiers_stay_sound_through_any_evictions_and_failures(driver, layers, monkeypatch, sizes, steps):
    down, whole = layers[1].down, layers[1].down.path.read_bytes()
    expected = pinned_outputs(driver, layers, ONE_ROW_EACH, *(random_choices(rows, seed) for rows, _, seed in steps))
    monkeypatch.setattr(experts, "FEWEST_ROWS_AHEAD", 5)
    with Tiered(driver, layers, *sizes, direct=True, chunk_bytes=8192) as tiered:
        for (rows, readable, seed), outputs in zip(steps, expected[1:], strict=True):
            choices, absent = random_choices(rows, seed), (tiered.residents()[1] < 0) & (tiered.in_ram()[1] < 0)
            os.truncate(down.path, min(down.part(readable).offset, len(whole)))
            found, reads = tiered.step(choices, np.random.default_rng(seed).permutation(48))
            with down.path.open("r+b") as file:
                file.write(whole)

            unreadable, kept = choices >= readable, np.setdiff1d(range(rows), reads.lost_rows)
            doomed, at_risk = (unreadable & absent[choices]).any(axis=1), unreadable.any(axis=1)
            assert set(np.flatnonzero(doomed)) <= set(reads.lost_rows) <= set(np.flatnonzero(at_risk))
            assert np.array_equal(found[:, kept], outputs[:, kept])
        assert np.array_equal(tiered.step(ONE_ROW_EACH)[0], expected[0])
        assert sorted(tiered.residents()[tiered.residents() >= 0]) == list(range(sizes[0]))
        taken = tiered.in_ram()[tiered.in_ram() >= 0].tolist()
        assert len(set(taken)) == len(taken) and max(taken, default=-1) < sizes[1]


@ALSO_SLOWLY
def test_a_disk_that_fails_stalls_or_dawdles(driver, tmp_path):
    run_on_a_faulty_disk(Path(__file__).with_name("on_a_faulty_disk.py"), tmp_path, "-k", driver)
