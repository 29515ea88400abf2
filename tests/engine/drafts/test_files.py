"""What `--draft` accepts, and what it refuses."""

import pytest
from pydantic import ValidationError

from ds4serve.bench.synthetic import synthetic_drafter, synthetic_headers
from ds4serve.engine.drafts.files import architecture_for, with_local_draft
from ds4serve.engine.plan.machine import preview
from ds4serve.errors import UserError
from ds4serve.models.architectures import Architecture
from ds4serve.settings import EngineSettings
from ds4serve.weights.file import ModelFile
from ds4serve.weights.tensor import QuantType
from ds4serve.weights.writer import unwritten
from tests import tiny_models


def drafter_of(model, draft):
    proposer = architecture_for(ModelFile.open(model), EngineSettings(draft=str(draft))).proposer
    return proposer and proposer.name


def test_auto_takes_a_models_own_block_and_a_file_may_bring_one(tmp_path):
    def only_the_block(tensors):
        for name in [name for name in tensors if not name.startswith("blk.3.")]:
            del tensors[name]

    with_block, without = (tiny_models.write_qwen35(tmp_path / f"{mtp}.gguf", mtp=mtp) for mtp in (True, False))
    block = tiny_models.write_qwen35(tmp_path / "mtp.gguf", mtp=True, edit=only_the_block)
    assert [drafter_of(with_block, word) for word in ("auto", "ngram", "None")] == ["MTP", None, None]
    assert [drafter_of(without, draft) for draft in ("auto", block, with_block)] == [None, "MTP", "MTP"]
    assert architecture_for(ModelFile.open(with_block), EngineSettings()).notes == [
        f"Drafts: n-grams, and MTP from {with_block}"
    ]


def test_a_drafter_named_as_the_model_is_pointed_to_the_flag(tmp_path):
    dsparks = [tiny_models.write_dspark(tmp_path / f"{each}.gguf", dialect=each) for each in ("ds4", "llama.cpp")]
    for file in (*map(ModelFile.open, dsparks), unwritten(tmp_path, *synthetic_drafter("glm-5.3-flash", 4))):
        with pytest.raises(UserError, match="is only a drafter; .* with --draft"):
            Architecture(file)


def test_a_model_whose_own_block_is_unusable_loads_without_it(tmp_path):
    path = tiny_models.write_qwen35(tmp_path / "m.gguf", mtp=True, edit=lambda all: all.pop("blk.3.nextn.enorm.weight"))
    architecture = architecture_for(ModelFile.open(path), EngineSettings())
    assert architecture.proposer is None and "blk.3.nextn.enorm.weight is missing" in architecture.notes[-1]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"width": 512}, "has shape"),
        ({"width": 512, "dialect": "llama.cpp"}, "its embedding_length is 512, and the model's is 256"),
        ({"experts": 8}, "has shape"),
        ({"layers": 9}, "target_layers must be a list of 3 integers from 0 to 4"),
        ({"metadata": {"dspark.noise_token_id": 320}}, "noise_token_id must be an integer from 0 to 319"),
        ({"metadata": {"dspark.block_size": None}}, "block_size is missing"),
        ({"edit": lambda tensors: tensors.pop("mtp.2.markov_head.markov_w1.weight")}, "no Markov head"),
        ({"dialect": "llama.cpp", "metadata": {"dflash.sample_from_anchor": False}}, "first row guesses nothing"),
    ],
)
def test_a_dspark_that_doesnt_fit_is_refused_with_the_reason(tiny_deepseek4, tmp_path, options, reason):
    with pytest.raises(UserError, match=f"^--draft: .*draft.gguf.*{reason}"):
        drafter_of(tiny_deepseek4, tiny_models.write_dspark(tmp_path / "draft.gguf", **options))


def test_another_familys_drafter_and_a_name_that_means_nothing_are_refused(tiny_granite, tiny_deepseek4, tmp_path):
    qwen = tiny_models.write_qwen35(tmp_path / "qwen.gguf")
    for model, draft, reason in (
        (tiny_granite, tiny_granite, "granitemoe models have no trained drafter"),
        (qwen, tiny_deepseek4, "that would be a qwen35moe MTP block"),
        (qwen, tiny_models.write_qwen35(tmp_path / "short.gguf", mtp=True, layers=2), "isn't the last"),
        (qwen, "missing.gguf", "no such file"),
    ):
        with pytest.raises(UserError, match=reason):
            drafter_of(model, draft)
    with pytest.raises(ValidationError, match="should be auto, none, ngram, a GGUF file or a hub name"):
        EngineSettings(draft="ngrams")


def test_a_drafter_on_the_hub_is_fetched_only_if_it_fits(hub, tiny_deepseek4, tmp_path):
    (folder := tmp_path / "published").mkdir()
    for name, experts in (("fits", 16), ("other", 8)):
        tiny_models.write_dspark(folder / f"dspark-{name}.gguf", experts=experts)
    hub.add("owner/name", folder)
    model = ModelFile.open(tiny_deepseek4)
    with pytest.raises(UserError, match="has shape"):
        with_local_draft(model, EngineSettings(draft="owner/name:dspark-other.gguf"))
    local = with_local_draft(model, EngineSettings(draft="owner/name:dspark-fits.gguf")).draft
    assert ModelFile.open(tmp_path / local).tensors.keys() == ModelFile.open(folder / "dspark-fits.gguf").tensors.keys()
    assert len(list(tmp_path.rglob("dspark-other.gguf"))) == 1


def test_a_fault_of_the_model_is_not_blamed_on_its_drafter(tmp_path):
    model = tiny_models.write_qwen35(tmp_path / "m.gguf", mtp=True, edit=lambda all: all.pop("output_norm.weight"))
    for draft in ("auto", model):
        with pytest.raises(UserError, match=r"^(?!--draft).*output_norm.weight is missing"):
            drafter_of(model, draft)


def test_the_plan_counts_a_drafters_experts_and_file(tiny_deepseek4, tmp_path):
    draft = tiny_models.write_dspark(tmp_path / "draft.gguf", expert_types=((QuantType.Q2_K, QuantType.Q2_K),))
    plain, drafting = (
        preview(ModelFile.open(tiny_deepseek4), EngineSettings(draft=flag), vram_bytes=8 << 30)
        for flag in ("none", str(draft))
    )
    assert (plain.expert_slots, drafting.expert_slots) == ((64,), (64, 48))
    assert drafting.machine.ram.file_bytes - plain.machine.ram.file_bytes == draft.stat().st_size


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["deepseek-v4-flash", "qwen3.6-35b-a3b", "qwen3.8-flash-next", "glm-5.3-flash"])
def test_each_synthetic_drafter_fits_its_shape(shape, tmp_path):
    assert Architecture(synthetic_headers(shape, 4), unwritten(tmp_path, *synthetic_drafter(shape, 4))).proposer
