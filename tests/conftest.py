"""The tiny models that most tests run, and the rule for tests that need a GPU."""

import os
from functools import cache

import pytest

from tests import tiny_models


@pytest.fixture(scope="session")
def tiny_granite(tmp_path_factory):
    return tiny_models.write_granite(tmp_path_factory.mktemp("models") / "tiny-granite.gguf")


@pytest.fixture(scope="session")
def tiny_deepseek4(tmp_path_factory):
    return tiny_models.write_deepseek4(tmp_path_factory.mktemp("models") / "tiny-deepseek4.gguf")


@pytest.fixture(scope="session")
def tiny_qwen3(tmp_path_factory):
    return tiny_models.write_qwen3(tmp_path_factory.mktemp("models") / "tiny-qwen3.gguf")


@pytest.fixture(scope="session")
def tiny_mixtral(tmp_path_factory):
    return tiny_models.write_mixtral(tmp_path_factory.mktemp("models") / "tiny-mixtral.gguf")


@pytest.fixture(scope="session")
def tiny_qwen35(tmp_path_factory):
    return tiny_models.write_qwen35(tmp_path_factory.mktemp("models") / "tiny-qwen35.gguf")


@pytest.fixture(scope="session")
def tiny_flash_next(tmp_path_factory):
    """Its matrices are joined, as newer converters write them."""
    return tiny_models.write_flash_next(tmp_path_factory.mktemp("models") / "tiny-flash-next.gguf", joined=True)


@pytest.fixture(scope="session")
def tiny_gpt_oss(tmp_path_factory):
    return tiny_models.write_gpt_oss(tmp_path_factory.mktemp("models") / "tiny-gpt-oss.gguf")


@pytest.fixture(scope="session")
def tiny_glm(tmp_path_factory):
    return tiny_models.write_glm(tmp_path_factory.mktemp("models") / "tiny-glm.gguf")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    from tests.weights.mock_hub import serving  # huggingface_hub is slow to import

    yield from serving(tmp_path, monkeypatch)


@pytest.fixture
def unnoticed_writes(monkeypatch):
    """Lets a test cut a file short to make its reads fail, as a bad disk would, without failing the whole device."""
    monkeypatch.setattr("ds4serve.devices.io.files.OpenFile.check_unchanged", lambda self: None)
    for module in "device", "pools":
        monkeypatch.setattr(f"ds4serve.devices.reference.{module}.stamp_of", lambda path: None)


@cache
def _why_no_gpu():
    try:
        import cupy

        return None if cupy.cuda.runtime.getDeviceCount() else "there is no CUDA device"
    except (ImportError, RuntimeError) as error:
        return f"CUDA isn't available ({str(error).strip().splitlines()[0]})"


@pytest.hookimpl(tryfirst=True)  # before the fixtures, which may open the device
def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := _why_no_gpu()):
        if os.environ.get("DS4SERVE_REQUIRE_GPU") == "1":
            pytest.fail(reason, pytrace=False)
        pytest.skip(reason)
