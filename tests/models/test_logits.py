"""Whole tiny models on every back end."""

import gguf
import numpy as np
import pytest

from ds4serve.weights.tensor import QuantType
from tests import tiny_models
from tests.devices.backends import BACKENDS
from tests.devices.rig import assert_same
from tests.models.cases import CASES, COLUMNS, EXPECTED, checksum
from tests.models.runner import Runner

every_backend = pytest.mark.parametrize("backend", BACKENDS)
ODD_CHUNKS = [37, 1, 3, 86, 1, 1, 7, 2]
SHORT = list(range(20, 60))


def logits_of(backend, path, tokens, **options):
    with Runner(backend, path, len(tokens), **options) as runner:
        return runner.logits(tokens)


@every_backend
@pytest.mark.parametrize("name", CASES)
def test_logits_match_transformers_and_have_the_same_bits_in_any_chunks(backend, name, tmp_path):
    path, expected = CASES[name][0](tmp_path / "model.gguf"), np.load(EXPECTED / f"{name}.npz")
    assert checksum(path) == expected["checksum"], "the tiny model has changed: run tests/models/make_expected.py"
    with Runner(backend, path, len(expected["tokens"])) as runner:
        logits = runner.logits(expected["tokens"], ODD_CHUNKS)
        assert_same(runner.logits(expected["tokens"]), logits)
    errors = np.abs(logits[:, COLUMNS] - expected["logits"])  # the logits' deviation is 2
    largest, mean = (1e-3, 1e-4) if backend == "reference" else (0.05, 5e-3)
    assert errors.max() < largest and errors.mean() < mean
    assert_same(logits.argmax(1), expected["best"])


@every_backend
def test_cache_rounding_moves_the_logits_a_little_and_keeps_the_same_bits(backend, tiny_deepseek4):
    tokens = np.arange(100)
    with Runner(backend, tiny_deepseek4, len(tokens), kv_rounding=True) as runner:
        rounded = runner.logits(tokens, ODD_CHUNKS)
        assert_same(runner.logits(tokens), rounded)
    assert 0.01 < np.abs(rounded - logits_of(backend, tiny_deepseek4, tokens)).mean() < 0.5


@every_backend
def test_both_dialects_give_the_same_logits(backend, tiny_deepseek4, tmp_path):
    """This one lacks vocab_size and the count of hash layers, and lists a ratio too many, as 64-bit integers."""
    ratios = gguf.GGUFValue([0, 4, 128, 4, 0], gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.INT64)
    metadata = {
        "deepseek4.attention.compress_ratios": ratios,
        "deepseek4.hash_layer_count": None,
        "deepseek4.block_count": gguf.GGUFValue(4, gguf.GGUFValueType.INT8),
        "deepseek4.rope.freq_base": gguf.GGUFValue(10000.0, gguf.GGUFValueType.FLOAT64),
    }
    other = tiny_models.write_deepseek4(tmp_path / "other.gguf", dialect="llama.cpp", metadata=metadata)
    ours, theirs = (logits_of(backend, path, SHORT) for path in (tiny_deepseek4, other))
    assert_same(ours, theirs)


@every_backend
@pytest.mark.parametrize("write", [tiny_models.write_qwen35, tiny_models.write_flash_next], ids=lambda f: f.__name__)
def test_joined_tensors_and_an_unused_mtp_block_change_no_logit(backend, write, tmp_path):
    plain = write(tmp_path / "plain.gguf", floats=QuantType.F32, experts=4)
    other = write(tmp_path / "other.gguf", floats=QuantType.F32, experts=4, joined=True, mtp=True)
    assert_same(logits_of(backend, other, SHORT), logits_of(backend, plain, SHORT))


@every_backend
def test_flash_next_prunes_even_if_its_converter_wrote_ratios_of_zero(backend, tiny_flash_next, tmp_path):
    ratios = {"qwen4exp.attention.compress_ratios": [0] * 3}
    path = tiny_models.write_flash_next(tmp_path / "0.gguf", joined=True, metadata=ratios)
    assert_same(logits_of(backend, path, SHORT), logits_of(backend, tiny_flash_next, SHORT))


@every_backend
def test_glm_gives_the_same_logits_in_ds4s_dialect(backend, tiny_glm, tmp_path):
    """That stores logarithms of the delta rule's rates, so their last bits may differ."""
    other = tiny_models.write_glm(tmp_path / "ds4.gguf", dialect="ds4")
    assert np.abs(logits_of(backend, other, SHORT[:12]) - logits_of(backend, tiny_glm, SHORT[:12])).max() < 0.02


@pytest.mark.parametrize("backend", [each for each in BACKENDS if each.values != ("reference",)])
def test_glm_may_mix_types_in_one_matmul_as_its_published_files_do(backend, tmp_path):
    mixed = tiny_models.write_glm(tmp_path / "mixed.gguf", small_type=QuantType.BF16, experts=4)
    expected = logits_of("reference", mixed, SHORT[:12])
    assert np.abs(logits_of(backend, mixed, SHORT[:12]) - expected).max() < 0.05
