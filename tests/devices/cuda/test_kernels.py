"""What only the CUDA back end has: overlapped launches, fetching ahead, and the suite run under other tools."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ds4serve.devices.cpu.library import instruction_sets
from ds4serve.devices.cuda.device import CudaDevice
from ds4serve.devices.cuda.launches import attention, experts, matmul
from ds4serve.engine.engine import Engine
from ds4serve.engine.program import StepSize
from ds4serve.engine.request import Request, Sampling
from ds4serve.engine.runner import runner as runner_module
from ds4serve.engine.runner.warmup import warm_up
from ds4serve.errors import UserError
from ds4serve.settings import EngineSettings
from tests.devices.cuda.dry_run import dry_runner
from tests.models.cases import CASES, COLUMNS, EXPECTED
from tests.models.runner import Runner

ROOT = Path(__file__).parents[3]
EMULATED = "tests.devices.cuda.emulator:open_emulated"
TOKENS = np.random.default_rng(0).integers(256, size=300).tolist()


def open_portable(workload):
    from ds4serve.devices.cuda.driver.gpu import Gpu

    return CudaDevice(workload, Gpu(portable=True))


@pytest.fixture(params=["granite", "qwen3", "mixtral", "qwen35", "flash_next", "gpt_oss", "deepseek4", "glm"])
def path(request):
    """A tiny model of each family."""
    return request.getfixturevalue(f"tiny_{request.param}")


def logits_of(backend, path, tokens, chunks, slots=None, whole=False):
    with Runner(backend, path, len(tokens), kv_rounding=True) as runner:
        if slots is not None:
            runner.experts = runner.device.expert_cache(runner.experts.layers, [slots] * len(runner.experts.slots))
        return runner.logits(tokens, chunks, whole)


@pytest.mark.gpu
def test_hoppers_kernels_and_pdl_give_the_bits_of_their_portable_twins(path):
    chunks = [70, 1, 1, 1, 9, 200, 1]
    plain = logits_of("tests.devices.cuda.test_kernels:open_portable", path, TOKENS, chunks)
    assert np.array_equal(logits_of("cuda", path, TOKENS, chunks), plain)
    assert np.array_equal(logits_of("cuda", path, TOKENS, chunks, whole=True), plain)


@pytest.mark.parametrize(
    "backend", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param(EMULATED, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("slots", [0, 11])
def test_fetching_ahead_changes_nothing(backend, path, slots, monkeypatch):
    monkeypatch.setattr(experts, "FEWEST_ROWS_AHEAD", 8)
    chunks, tokens = [9, 1, 12], TOKENS[:22]
    assert np.array_equal(logits_of(backend, path, tokens, chunks, slots), logits_of(backend, path, tokens, chunks))


def test_no_recorded_step_fetches_ahead(tmp_path, monkeypatch):
    monkeypatch.setattr(experts, "FEWEST_ROWS_AHEAD", 8)
    with dry_runner(tmp_path, "granite", 2) as (runner, launches):
        runner.device.record(list(runner._program.ops(StepSize(64, 0, 1, False), 64, runner.hints.cache)))
        assert not any("fetch_ahead" in instance for _, instance in launches)
        warm_up(runner)
        assert any("fetch_ahead" in instance for _, instance in launches)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cuda"])
def test_running_out_of_memory_names_the_flag_and_leaves_the_device_usable(device):
    with pytest.raises(UserError, match="--cache-reserve"):
        device.buffer((1 << 20, 1 << 20))
    assert device.read(device.constant(np.arange(4))).tolist() == [0, 1, 2, 3]


def generate(path):
    """With lower thresholds, few tokens reach every kernel."""
    matmul.MOST_GEMV_ROWS = experts.FEWEST_ROWS_AHEAD = attention.FEWEST_PREFILL_ROWS = 32
    runner_module.FEWEST_BYTES_TO_GUESS = 0
    settings = EngineSettings(device="cuda", ctx=140, batched_session=2, expert_cache="50%", prefill_chunk=64)
    requests = [Request(str(n), tuple(TOKENS[:n]), 4, Sampling(top_k=9, top_p=0.9), top_logprobs=2) for n in (5, 126)]
    with Engine(Path(path), settings) as engine:
        assert [update.finish for update in engine.generate(requests)] == ["length", "length"]


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(path, tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer isn't installed")
    program = f"from tests.devices.cuda.test_kernels import generate; generate({str(path)!r})"
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", sys.executable, "-c", program]
    subprocess.run(command, cwd=ROOT, check=True)


@pytest.mark.skipif("avx2" not in instruction_sets(), reason="the emulator needs AVX2")
def test_emulated_kernels_give_the_logits_of_transformers(tmp_path):
    """Each kernel takes a second to compile, so this is one family and a few tokens: a chunk, then a decode step."""
    path, expected = CASES["granite"][0](tmp_path / "model.gguf"), np.load(EXPECTED / "granite.npz")
    with Runner(EMULATED, path, 4) as runner:
        logits = runner.logits(expected["tokens"][:4], [3, 1])
    assert np.abs(logits[:, COLUMNS] - expected["logits"][:4]).max() < 0.05


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_emulated_kernels_pass_the_op_suite():
    suite = [ROOT / "tests/devices/ops", *sorted((ROOT / "tests/devices").glob("test_*.py"))]
    environment = os.environ | {"DS4SERVE_TEST_BACKENDS": EMULATED}
    subprocess.run([sys.executable, "-m", "pytest", "-q", *suite], cwd=ROOT, env=environment, check=True)
