"""Prefetching in decode changes no bit, whatever has arrived, and stops where its guesses are wrong."""

from dataclasses import replace

import numpy as np
import pytest

from ds4serve.devices.cuda.weights.fetch import ExpertSource
from ds4serve.devices.ops.moe import Route
from ds4serve.engine.core import Core
from ds4serve.engine.engine import Engine
from ds4serve.engine.request import Request, Sampling
from ds4serve.engine.runner import runner as runner_module
from ds4serve.engine.sequence import Sequence
from ds4serve.kv.space import KvSpace, Save
from ds4serve.settings import EngineSettings
from tests.devices.cuda.dry_run import dry_runner
from tests.devices.cuda.test_fusion import on_kernels
from tests.devices.cuda.test_kernels import EMULATED, TOKENS, logits_of
from tests.models.runner import Runner


def without_slots(runner):
    runner.experts = runner.device.expert_cache(runner.experts.layers, [0] * len(runner.experts.slots))
    return runner.experts.prefetcher


@on_kernels
@pytest.mark.parametrize("model", ["tiny_granite", "tiny_deepseek4", "tiny_qwen35", "tiny_gpt_oss"])
def test_prefetching_changes_no_bit_and_a_prefetched_expert_is_still_a_miss(request, backend, model):
    path, tokens, chunks = request.getfixturevalue(model), TOKENS[:12], [1, 1, 3, 1, 5, 1]
    with Runner(backend, path, len(tokens), kv_rounding=True) as runner:
        without_slots(runner)
        logits, table = runner.logits(tokens, chunks, whole=True), runner.experts.table
        (begun, used), (hits, *_) = runner.device.read(table.prefetches), runner.device.read(table.counts)
    assert np.array_equal(logits, logits_of(backend, path, tokens, chunks))
    assert hits == 0
    assert 0 < used <= begun


@pytest.mark.slow
def test_a_fetch_takes_only_what_has_arrived(tiny_granite, monkeypatch):
    random, copy_guess, tokens = np.random.default_rng(0), ExpertSource.copy_guess, TOKENS[:24]
    with Runner(EMULATED, tiny_granite, len(tokens), kv_rounding=True) as runner:
        device, prefetcher = runner.device, without_slots(runner)

        def cut_short(source, prefetch):
            copy_guess(source, prefetch)
            arrived = 512 * int(random.integers(1, len(prefetcher.spare) // 512))
            device.write(prefetch[0][:1].columns(1, 2), np.array([[arrived]], np.int32))
            device.write(prefetcher.spare[arrived:], np.full(len(prefetcher.spare) - arrived, 0xFF, np.uint8))

        monkeypatch.setattr(ExpertSource, "copy_guess", cut_short)
        logits = runner.logits(tokens, [1], whole=True)
        assert device.read(runner.experts.table.prefetches)[1] > 8
    assert np.array_equal(logits, logits_of(EMULATED, tiny_granite, tokens, [1]))


@on_kernels
def test_copying_stops_while_the_guesses_are_wrong_and_resumes_by_itself(backend, tiny_granite):
    with Runner(backend, tiny_granite, 4) as runner:
        device, _ = runner.device, without_slots(runner)
        ops = list(runner.model.forward(runner.rows([5]), runner.experts))
        first = next(op for op in ops if isinstance(op, Route))

        def prefetches(signs):
            """Each layer routes by a row of its sign. A guess has the sign of the layer before."""
            inputs = iter([device.constant(sign * np.ones(first.x.shape, np.float32)) for sign in signs])
            step = [replace(op, x=next(inputs)) if isinstance(op, Route) else op for op in ops]
            device.write(runner.experts.table.prefetches, np.zeros(2, np.int32))
            for _ in range(10):
                device.rehearse(step)
            return device.read(runner.experts.table.prefetches).tolist()

        layers = len(runner.experts.layers)
        wrong = [(-1) ** layer for layer in range(layers)]
        assert prefetches(wrong)[1] == 0
        assert prefetches(wrong) == [0, 0]
        begun, used = prefetches([1] * layers)
        assert begun == used > 0


@pytest.mark.gpu
@pytest.mark.parametrize(("fewest_bytes", "guesses"), [(1, True), (1 << 30, False)])
def test_one_stream_guesses_only_while_it_misses_enough(tiny_granite, monkeypatch, fewest_bytes, guesses):
    monkeypatch.setattr(runner_module, "FEWEST_BYTES_TO_GUESS", fewest_bytes)
    with Engine(tiny_granite, EngineSettings(device="cuda", ctx=64, expert_cache="25%", draft="none")) as engine:
        engine.generate([Request("r", (1, 2, 3), 40, Sampling(seed=0))])
        assert any(each.prefetches for each in engine.stats().experts if each.phase == "decode") == guesses


def test_an_eager_step_of_one_row_is_not_taken_for_the_graph_without_guesses(tmp_path):
    """A lone row that saves a snapshot has other inputs than a decode step."""
    with dry_runner(tmp_path, "qwen3.6-35b-a3b", 4, prefill_chunk=1) as (runner, _):
        runner.record()
        core, space = Core(runner, KvSpace(runner.plan.kv)), runner.plan.kv
        request = Request("r", (1, 2), 1, Sampling())
        core.scheduler.add(Sequence(request, lambda _: None, runner.plan.context, space.page_tokens))
        saving = replace(step := core.scheduler.schedule(None), pieces=[step.pieces[0]._replace(saves=[Save(1, 0)])])
        ops_run = runner.device.ops_run
        runner.launch(saving)
        assert runner.device.ops_run > ops_run
