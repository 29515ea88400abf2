import hashlib
from collections import OrderedDict

import numpy as np
import pytest

from ds4serve.bench.synthetic import draws, synthesize, synthetic_headers, synthetic_model
from ds4serve.bench.synthetic.draws import Draws
from ds4serve.errors import UserError
from ds4serve.models.architectures import Architecture
from ds4serve.weights.file import ModelFile
from ds4serve.weights.tensor import MATRIX_TYPES, QuantType
from ds4serve.weights.vocabulary import Vocabulary
from tests.tiny_models import MIXED_EXPERTS, values_of, write_deepseek4


def sizes_of(shape, experts=None):
    return {tensor.name: tensor.nbytes for tensor in synthetic_model(shape, experts=experts).tensors()}


@pytest.mark.parametrize(("experts", "published_gib"), [(None, 81), ("mixed", 91), ("q4", 153)])
def test_flash_is_as_large_as_the_published_files(experts, published_gib):
    sizes = sizes_of("deepseek-v4-flash", experts)
    assert (len(sizes), round(sum(sizes.values()) / 2**30)) == (1328, published_gib)


def test_granite_is_as_large_as_llama_cpps_conversion():
    sizes = sizes_of("granite")
    assert (len(sizes), sum(sizes.values())) == (242, 1_420_500_160)


def test_qwen_is_as_large_as_the_published_q4_k_m_file():
    sizes = sizes_of("qwen3-30b-a3b")
    assert (len(sizes), round(sum(sizes.values()) / 1e9, 1)) == (579, 18.6)


def test_flash_next_is_as_large_as_the_published_ud_iq4_xs_file():
    sizes = sizes_of("qwen3.8-flash-next")
    assert (len(sizes), round(sum(sizes.values()) / 1e9, 1)) == (1224, 93.7)
    assert sizes["per_layer_token_embd.weight"] == 320_001_536 * 90


@pytest.mark.parametrize(
    ("shape", "tensors", "published_gb"), [("gpt-oss-20b", 459, 12.1), ("gpt-oss-120b", 687, 63.4)]
)
def test_gpt_oss_is_as_large_as_the_published_files(shape, tensors, published_gb):
    sizes = sizes_of(shape)
    assert (len(sizes), round(sum(sizes.values()) / 1e9, 1)) == (tensors, published_gb)


def test_glm_is_as_large_as_the_published_q2_k_s_file():
    sizes = sizes_of("glm-5.3-flash")
    padded_bytes = sum(-(-size // 32) * 32 for size in sizes.values())
    assert (len(sizes), padded_bytes) == (1383, 110_017_836_032)  # the second shard, without its header


def test_with_fewer_layers_flash_nexts_table_shrinks_and_its_attention_stays_sparse():
    file = synthetic_headers("qwen3.8-flash-next", layers=4)
    assert file.tensors["per_layer_token_embd.weight"].nbytes == pytest.approx(28.8e9 / 12, rel=0.01)
    assert list(file.metadata["qwen4exp.attention.compress_ratios"]) == [0, 0, 0, 4]


@pytest.mark.parametrize(("experts", "down"), [("q1", "Q2_0"), ("q2", "Q2_0"), ("q4", "Q5_1"), ("q8", "Q8_0")])
def test_rows_too_narrow_for_the_chosen_type_get_a_like_one(experts, down):
    assert synthetic_model("qwen3.8-flash-next", experts=experts).expert_types[0][1].name == down


def test_a_written_granite_loads_and_has_a_vocabulary(tmp_path):
    synthesize("granite", tmp_path / "granite.gguf", layers=1, experts="q2")
    file = ModelFile.open(tmp_path / "granite.gguf")
    Architecture(file)
    assert file.tensors["blk.0.ffn_down_exps.weight"].type == QuantType.Q2_K
    vocabulary = Vocabulary.of(file)
    tokens = set(vocabulary.tokens)
    assert len(tokens) == 49155
    assert all({*merge.split(" "), merge.replace(" ", "")} <= tokens for merge in vocabulary.merges)


@pytest.mark.parametrize("kind", MATRIX_TYPES, ids=lambda kind: kind.name)
def test_random_values_are_centred_and_as_large_as_asked(kind):
    values = values_of(Draws(0).table("t", kind, (512, 512), 0.002))
    assert values.std() == pytest.approx(0.002, rel=0.05)
    assert abs(values.mean()) < 0.02 * 0.002


def test_no_row_of_a_large_tensor_repeats(monkeypatch):
    monkeypatch.setattr(draws, "_STOCK_BLOCKS", 1009)
    values = values_of(Draws(0).table("t", QuantType.Q8_0, (1000, 256), 1.0))
    assert len(np.unique(values, axis=0)) == 1000


def test_flash_routing_is_as_skewed_as_the_real_models():
    """ds4 reports 96% hits for an LRU cache of 53.5% of the experts. Hash and learned layers are skewed alike."""
    tensors = {tensor.name: tensor for tensor in synthetic_model("deepseek-v4-flash", layers=1).tensors()}
    choices = next(iter(tensors["blk.0.ffn_gate_tid2eid.weight"].pieces()))
    assert all(len(set(row)) == 6 for row in choices.tolist())
    assert lru_hit_rate(choices, 0.535 * 256) == pytest.approx(0.96, abs=0.01)


@pytest.mark.parametrize(
    "shape", ["qwen3-30b-a3b", "qwen3.6-35b-a3b", "qwen3.8-flash-next", "gpt-oss-20b", "gpt-oss-120b"]
)
def test_other_routers_are_skewed_by_the_same_rule(shape):
    model = synthetic_model(shape, layers=1)
    router = next(tensor for tensor in model.tensors() if tensor.name == "blk.0.ffn_gate_inp.weight")
    logits = np.random.default_rng(0).normal(size=(2000, model.width)) @ values_of(router).T
    choices = np.argsort(-logits)[:, : model.experts_used]
    assert lru_hit_rate(choices, 0.535 * model.experts) == pytest.approx(0.96, abs=0.01)


def test_glms_router_is_skewed_by_the_same_rule():
    tensors = {tensor.name: tensor for tensor in synthetic_model("glm-5.3-flash", layers=1).tensors()}
    scores = 1 / (1 + np.exp(np.random.default_rng(0).normal(size=(2000, 288))))
    choices = np.argsort(-scores - values_of(tensors["blk.0.exp_probs_b.bias"]))[:, :8]
    assert lru_hit_rate(choices, 0.535 * 288) == pytest.approx(0.96, abs=0.01)


def lru_hit_rate(choices, slots):
    cache, hits = OrderedDict(), []
    for expert in choices.reshape(-1).tolist():
        hits.append(cache.pop(expert, False))
        cache[expert] = True
        if len(cache) > slots:
            cache.popitem(last=False)
    return np.mean(hits[3000:])


def test_dialects_and_float_weights_hold_the_same_values(tmp_path):
    options = {"expert_types": MIXED_EXPERTS, "experts": 8}
    ds4 = ModelFile.open(write_deepseek4(tmp_path / "a.gguf", **options))
    other = ModelFile.open(write_deepseek4(tmp_path / "b.gguf", dialect="llama.cpp", floats=QuantType.F32, **options))
    assert "deepseek4.vocab_size" in ds4.metadata.keys() - other.metadata.keys()
    for name, tensor in ds4.tensors.items():
        if tensor.type != QuantType.I32:
            assert other.tensors[name].type.block_size == 1
            assert np.array_equal(other.tensors[name].floats(), tensor.floats())


def test_tiny_models_have_not_changed(tiny_granite, tiny_deepseek4):
    """Reference outputs kept for them must be made again if they have."""
    digests = [hashlib.sha256(path.read_bytes()).hexdigest()[:16] for path in (tiny_granite, tiny_deepseek4)]
    assert digests == ["b2351131c22327c1", "b0664e30d8d81aa0"]


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"shape": "llama"}, "choose from granite, qwen3-30b-a3b"),
        ({"shape": "granite", "layers": 0}, "--layers must be from 1 to 24"),
        ({"shape": "deepseek-v4-flash", "layers": 10**9}, "--layers must be from 1 to 43"),
        ({"shape": "granite", "experts": "q3"}, "--experts must be one of"),
    ],
)
def test_bad_arguments_are_refused(arguments, reason, tmp_path):
    with pytest.raises(UserError, match=reason):
        synthesize(output=tmp_path / "out.gguf", **arguments)
