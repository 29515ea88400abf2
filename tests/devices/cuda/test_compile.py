"""Every kernel compiles, without a GPU, for each generation of cards that we support."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from ds4serve.devices.cuda.driver.compiler import HOPPER, KERNELS, compile_kernel
from ds4serve.devices.cuda.driver.interface import Launch
from ds4serve.engine.plan.host_ram import HostRam
from ds4serve.engine.program import StepSize
from ds4serve.errors import DeviceError
from ds4serve.weights.tensor import MATRIX_TYPES
from tests.devices.cuda.dry_run import dry_runner, launches_of

pytest.importorskip("cupy")

CAPABILITIES = [80, 89, 90, 120]
LEAST_SHARED_BYTES = 99 * 1024  # what a block may have on sm_86, 89 and 120
HOPPER_SHARED_BYTES = 227 * 1024


def template_of(instance):
    return instance.partition("<")[0]


@pytest.fixture(scope="module")
def launches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dry")
    pinned = launches_of(folder, "deepseek-v4-flash", layers=4, drafts=True)
    pinned |= launches_of(folder, "qwen3.8-flash-next", layers=4, drafts=True)
    pinned |= launches_of(folder, "gpt-oss-20b", layers=2) | launches_of(folder, "glm-5.3-flash", layers=4)
    pinned |= launches_of(folder, "granite", layers=2, decode_only=True, batched_session=1)
    pinned["transfer", "transfer<256>"] = Launch((1,), 256, 0, [])  # which the real driver launches by itself
    short_of_ram = HostRam(free_bytes=256 << 20)  # so the embedding stays on disk too
    return pinned | launches_of(folder, "granite", layers=2, hopper=False, ram=short_of_ram, host_cache="0")


@pytest.fixture(scope="module")
def samples(launches):
    """The instance of each template that takes the most shared memory."""
    by_need = sorted(launches, key=lambda kernel: (launches[kernel].shared_bytes, kernel))
    return list({template_of(instance): (file, instance) for file, instance in by_need}.values())


def test_these_models_launch_every_kernel(samples):
    source = "".join(path.read_text() for path in KERNELS.glob("*.cu"))
    defined = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)?(\w+)\(", source)
    assert len(defined) == source.count("__global__")
    assert {template_of(instance) for _, instance in samples} == set(defined)


@pytest.mark.parametrize(
    ("shape", "layers"),
    [("deepseek-v4-flash", 4), ("qwen3.8-flash-next", 4), ("gpt-oss-20b", 2), ("glm-5.3-flash", 4), ("granite", 1)],
)
def test_the_measured_scratch_holds_a_step_of_any_size(tmp_path, shape, layers):
    with dry_runner(tmp_path, shape, layers, batched_session=24) as (runner, _):
        plan, program = runner.plan, runner._program
        for rows, longest in product((1, 16, 17, 24, 193, 2047, plan.chunk), (4096, plan.context // 3, plan.context)):
            for size in (StepSize(rows, 1, rows, False), StepSize(min(rows, 24), 0, min(rows, 24), True)):
                runner.device.run(program.ops(size, longest, runner.hints.cache))  # an op raises if it doesn't fit
        assert runner.device.ops_run > 0


def compile_all(kernels, capability):
    with ThreadPoolExecutor() as threads:
        return dict(zip(kernels, threads.map(lambda kernel: compile_kernel(*kernel, capability), kernels), strict=True))


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_kernel_compiles_and_fits_in_shared_memory(launches, samples, capability):
    kernels = [kernel for kernel in samples if capability == HOPPER or not kernel[0].startswith("hopper")]
    for kernel, compiled in compile_all(kernels, capability).items():
        static = re.search(r"(\d+) bytes smem", compiled.log)
        most = HOPPER_SHARED_BYTES if kernel[0].startswith("hopper") else LEAST_SHARED_BYTES
        assert compiled.cubin.startswith(b"\x7fELF")
        assert "warning" not in compiled.log and "Performance Loss" not in compiled.log
        assert launches[kernel].shared_bytes + (int(static[1]) if static else 0) <= most, kernel


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("experts", ["q2", "q4", "mxfp4"])
def test_no_kernel_of_flashs_decode_steps_spills(tmp_path, experts, capability):
    flags = {"hopper": capability == HOPPER, "decode_only": True, "batched_session": 64}
    kernels = list(launches_of(tmp_path, "deepseek-v4-flash", 4, experts, **flags))
    logs = {instance: compiled.log for (_, instance), compiled in compile_all(kernels, capability).items()}
    assert [instance for instance, log in logs.items() if re.search(r"[1-9]\d* bytes spill", log)] == []


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("shape", "layers"), [("gpt-oss-120b", 2), ("glm-5.3-flash", 4)])
def test_every_kernel_of_a_full_size_model_compiles_for_hopper_and_none_of_decode_spills(tmp_path, shape, layers):
    every, of_decode = (launches_of(tmp_path, shape, layers, decode_only=only) for only in (False, True))
    compiled = compile_all(list(every | of_decode), HOPPER)
    assert [kernel for kernel in of_decode if re.search(r"[1-9]\d* bytes spill", compiled[kernel].log)] == []


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_type_compiles(capability):
    """No format depends on the card, so each generation takes a quarter of them."""
    kinds = MATRIX_TYPES[CAPABILITIES.index(capability) :: len(CAPABILITIES)]
    kernels = [("fetch", f"pack_matrix<Tensor<{kind.value},16,256>,1,16640>") for kind in kinds]
    kernels += [("matmul", f"gemv<Gemv<Shape<{kind.value},16,256,1,2,0,SET>,1,1,8>>") for kind in kinds]
    assert all(compiled.cubin.startswith(b"\x7fELF") for compiled in compile_all(kernels, capability).values())


def test_a_cached_kernel_comes_back_whole_and_a_damaged_one_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    first = compile_kernel("rows", "gather<1>", 90)
    (stored,) = (path for path in tmp_path.rglob("*") if path.is_file())
    written = stored.stat().st_ino
    assert compile_kernel("rows", "gather<1>", 90) == first and stored.stat().st_ino == written
    stored.write_bytes(stored.read_bytes()[:-100])
    assert compile_kernel("rows", "gather<1>", 90).cubin == first.cubin


def test_a_compile_error_names_the_kernel():
    with pytest.raises(DeviceError, match="gather<float> doesn't compile for sm_90"):
        compile_kernel("rows", "gather<float>", 90)
