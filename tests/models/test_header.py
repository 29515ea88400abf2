"""What a model's header must hold, and what the user is told if it doesn't."""

from dataclasses import replace

import numpy as np
import pytest

from ds4serve.errors import UserError
from ds4serve.models.architectures import FAMILIES, Architecture
from ds4serve.models.blocks.compressed_attention import frequencies
from ds4serve.models.header import HeaderReader
from ds4serve.weights.file import ModelFile
from ds4serve.weights.tensor import QuantType
from tests.models.cases import YARN
from tests.tiny_models import write_mixtral, write_qwen3


@pytest.fixture(scope="module")
def files(tiny_granite, tiny_deepseek4, tiny_gpt_oss, tiny_glm, tiny_qwen35, tiny_flash_next, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    qwen3, mixtral = write_qwen3(folder / "q.gguf", layers=3, metadata=YARN), write_mixtral(folder / "m.gguf", layers=3)
    paths = tiny_granite, qwen3, mixtral, tiny_deepseek4, tiny_gpt_oss, tiny_glm, tiny_qwen35, tiny_flash_next
    return {file.architecture: file for file in map(ModelFile.open, paths)}


every_architecture = pytest.mark.parametrize("name", ["granitemoe", "qwen3moe", "llama", "deepseek4"])


def edited(file, keys=None, tensors=None):
    """None removes a key or a tensor."""
    metadata = dict(file.metadata) | {f"{file.architecture}.{key}": value for key, value in (keys or {}).items()}
    both = (metadata, dict(file.tensors) | (tensors or {}))
    return ModelFile(file.paths, *({key: value for key, value in each.items() if value is not None} for each in both))


def refusal(file):
    with pytest.raises(UserError) as error:
        Architecture(file)
    message = str(error.value)
    assert str(file.path) in message and "\n" not in message and len(message) < 1500
    return message


def test_an_unknown_architecture_is_told_the_known_ones(files):
    file = files["granitemoe"]
    message = refusal(replace(file, metadata={**file.metadata, "general.architecture": "mamba"}))
    assert all(name in message for name in ("mamba", "granitemoe", "deepseek4"))


@pytest.mark.parametrize(("name", "advice"), [("clip", "name the language model"), ("glm5next", "ggml-org/GLM")])
def test_a_file_that_is_easily_mistaken_for_a_supported_one_is_told_which_to_take(files, name, advice):
    file = files["glm5-next"]
    assert advice in refusal(replace(file, metadata={**file.metadata, "general.architecture": name}))


def test_one_error_lists_every_missing_key(files):
    keys = ["attention.q_lora_rank", "attention.compress_ratios", "hyper_connection.epsilon", "expert_weights_scale"]
    message = refusal(edited(files["deepseek4"], dict.fromkeys(keys)))
    assert all(f"key deepseek4.{key} is missing" in message for key in keys)


@every_architecture
def test_one_error_lists_every_missing_or_misshapen_tensor(files, name):
    short = replace(files[name].tensors["blk.2.attn_norm.weight"], shape=(255,))
    missing = ["blk.0.ffn_norm.weight", "blk.1.ffn_down_exps.weight"]
    message = refusal(edited(files[name], tensors=dict.fromkeys(missing) | {short.name: short}))
    assert all(f"{tensor} is missing" in message for tensor in missing)
    assert "blk.2.attn_norm.weight has shape (255,), not (256,)" in message


@every_architecture
def test_a_long_list_is_cut_short(files, name):
    assert refusal(replace(files[name], tensors={})).endswith(" more")


@every_architecture
def test_an_unsupported_type_is_named_once_with_the_supported_ones(files, name):
    tensors = {key: replace(t, type=QuantType.TQ1_0) for key, t in files[name].tensors.items() if "up_exps" in key}
    message = refusal(edited(files[name], tensors=tensors))
    assert "blk.0.ffn_up_exps.weight is TQ1_0" in message and message.count("Q4_K") == 1


@pytest.mark.parametrize(
    ("name", "key", "value", "problem"),
    [
        ("granitemoe", "block_count", 2**40, "block_count must be"),
        ("granitemoe", "attention.head_count", 0, "head_count must be"),
        ("granitemoe", "attention.head_count_kv", 3, "KV heads must divide"),
        ("granitemoe", "expert_used_count", 17, "more experts are used"),
        ("granitemoe", "logit_scale", float("nan"), "logit_scale must be"),
        ("qwen3moe", "rope.scaling.type", "longrope", "none, linear or yarn"),
        ("qwen3moe", "rope.dimension_count", 64, "whole heads"),
        ("qwen3moe", "rope.scaling.attn_factor", 0.9, "attn_factor isn't supported"),
        ("deepseek4", "rope.scaling.attn_factor", 2.0, "attn_factor isn't supported"),
        ("deepseek4", "rope.scaling.type", "linear", "type must be yarn"),
        ("granitemoe", "rope.scaling.finetuned", False, "finetuned must be True"),
        ("granitemoe", "final_logit_softcapping", 30.0, "softcapping isn't supported"),
        ("qwen3moe", "expert_weights_norm", False, "expert_weights_norm isn't supported"),
        ("qwen3moe", "attention.value_length", 32, "value_length must be"),
        ("llama", "logit_scale", 6.0, "logit_scale isn't supported"),
        ("llama", "attention.sliding_window", 512, "a sliding window"),
        ("gpt-oss", "attention.sliding_window_pattern", 4, "sliding_window_pattern must be 2"),
        ("gpt-oss", "rope.freq_base_swa", 10000.0, "freq_base_swa must be 150000"),
        ("glm5-next", "attention.indexer.types", [True, False, True], "share an indexer"),
        ("glm5-next", "attention.indexer.kpool", 16, "kpool must be 4"),
        ("glm5-next", "leading_dense_block_count", 3, "from 0 to 2"),
        ("glm5-next", "swiglu_clamp_exp", 0.0, "must be clamped"),
        ("glm5-next", "kda.gate_lower_bound", 5.0, "must be negative"),
        ("llama", "expert_count", None, "a dense model"),
        ("deepseek4", "attention.compress_ratios", [0, 4, 128], "list of 4"),
        ("deepseek4", "attention.compress_ratios", [0, 4, 64, 4], "0, 4 or 128"),
        ("deepseek4", "attention.sliding_window", 256, "sliding_window must be 128"),
        ("deepseek4", "expert_gating_func", 2, "expert_gating_func must be 4"),
        ("deepseek4", "attention.output_group_count", 3, "groups must divide"),
    ],
)
def test_a_bad_value_is_named(files, name, key, value, problem):
    assert problem in refusal(edited(files[name], {key: value}))


def with_tensors(file, *names):
    return edited(file, tensors={name: replace(file.tensors["output_norm.weight"], name=name) for name in names})


@every_architecture
@pytest.mark.parametrize("tensor", ["blk.1.attn_q_b.bias", "blk.9.attn_norm.weight", "rope_freqs.weight"])
def test_a_tensor_that_would_be_ignored_is_refused(files, name, tensor):
    assert f"{tensor} isn't supported" in refusal(with_tensors(files[name], tensor))


def test_a_file_with_a_tensor_for_each_expert_is_told_what_to_do(files):
    assert "a newer conversion" in refusal(with_tensors(files["llama"], "blk.0.ffn_gate.0.weight"))


@every_architecture
@pytest.mark.parametrize("counted", [0, 1])
def test_draft_layers_and_vision_are_skipped_and_named(files, name, counted):
    layers = len(Architecture(files[name]).experts)
    extra = [f"blk.{layers}.nextn.enorm.weight", f"blk.{layers}.attn_norm.weight", "v.blk.0.ln1.weight"]
    architecture = Architecture(with_tensors(edited(files[name], {"block_count": layers + counted}), *extra))
    assert len(architecture.experts) == layers
    assert architecture.notes == ["Skipped tensors: 2 of draft layers", "Skipped tensors: 1 of vision"]


@pytest.mark.parametrize("name", FAMILIES)
def test_no_value_of_any_key_gives_a_traceback(files, name):
    keys = [key.removeprefix(f"{name}.") for key in files[name].metadata if key.startswith(f"{name}.")]
    for key in keys:
        for value in (None, 0, -1, 1, 2**31 - 1, 2**63, 0.5, 1e-300, float("inf"), True, "text", [], [1], ["text"] * 5):
            try:
                Architecture(edited(files[name], {key: value}))
            except UserError as error:
                assert "\n" not in str(error)


@pytest.mark.parametrize("expert", [-1, 16])
def test_a_hash_table_may_name_only_experts_that_exist(files, tmp_path, expert):
    table = files["deepseek4"].tensors["blk.1.ffn_gate_tid2eid.weight"]
    values = table.values()
    values[-1, -1] = expert
    values.tofile(tmp_path / "table")
    tensors = {table.name: replace(table, path=tmp_path / "table", offset=0)}
    with pytest.raises(UserError, match="blk.1.ffn_gate_tid2eid.weight names unknown experts"):
        Architecture(edited(files["deepseek4"], tensors=tensors)).check_indices()


def test_yarn_stretches_only_the_slow_pairs_of_compressing_layers(files):
    keys, pairs = HeaderReader(files["deepseek4"]), np.arange(32)
    np.testing.assert_allclose(frequencies(keys, compressed=False), 10000 ** (-pairs / 32), rtol=1e-6)
    stretch = frequencies(keys, compressed=True) / 160000 ** (-pairs / 32)
    np.testing.assert_allclose(stretch[[0, 15, 20, 25, 31]], [1, 1, 17 / 32, 1 / 16, 1 / 16], rtol=1e-6)


def test_glms_mtp_block_is_skipped_although_its_lists_count_it(files):
    keys = {"block_count": 4, "attention.head_count_kv": [0, 1, 0, 1], "swiglu_clamp_exp": [10.0] * 4}
    file = with_tensors(edited(files["glm5-next"], keys), "blk.3.nextn.enorm.weight", "blk.3.attn_q_a.weight")
    assert Architecture(file).notes == ["Skipped tensors: 2 of draft layers"]
