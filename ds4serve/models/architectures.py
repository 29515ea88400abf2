"""The supported families, by their GGUF names, and what the engine needs to know of a model."""

from collections.abc import Callable
from dataclasses import replace

from ds4serve.errors import UserError
from ds4serve.models.builder import Builder
from ds4serve.models.decoder import Decoder
from ds4serve.models.drafters.files import dspark_header, is_only_a_drafter, mtp_header
from ds4serve.models.drafters.proposer import Proposer
from ds4serve.models.families.deepseek4 import deepseek4, dspark
from ds4serve.models.families.glm5 import glm5, glm5_mtp
from ds4serve.models.families.gpt_oss import gpt_oss
from ds4serve.models.families.granite import granite
from ds4serve.models.families.mixtral import mixtral
from ds4serve.models.families.qwen3 import qwen3
from ds4serve.models.families.qwen35 import flash_next, flash_next_mtp, qwen35, qwen35_mtp
from ds4serve.models.header import HeaderReader
from ds4serve.models.memory import DryMemory, ModelMemory
from ds4serve.weights.file import ModelFile

# Each with the tokens in a page of its KV.
FAMILIES: dict[str, tuple[Callable[[Builder], Decoder], int]] = {
    "deepseek4": (deepseek4, 128),
    "glm5-next": (glm5, 64),
    "gpt-oss": (gpt_oss, 64),
    "granitemoe": (granite, 32),
    "llama": (mixtral, 32),
    "qwen3moe": (qwen3, 32),
    "qwen35moe": (qwen35, 64),
    "qwen4exp": (flash_next, 64),
}
# The families that have a trained drafter: how its file is read, and how it is built.
DRAFTERS: dict[str, tuple[Callable[[ModelFile, ModelFile], HeaderReader], Callable[[Builder, Decoder], Proposer]]] = {
    "deepseek4": (dspark_header, dspark),
    "glm5-next": (mtp_header, glm5_mtp),
    "qwen35moe": (mtp_header, qwen35_mtp),
    "qwen4exp": (mtp_header, flash_next_mtp),
}
# For files that are published as, or beside, a model that we do run.
_ADVICE = {
    "clip": "that is only a vision encoder, and we serve only text; name the language model that it belongs to",
    "glm5next": "we read GLM 5.3 Flash only as 'glm5-next', so take a file like those of ggml-org/GLM-5.3-Flash-GGUF",
}


class Architecture:
    """A header that has been checked, by building its model on no memory. That reads no weights."""

    def __init__(self, file: ModelFile, draft: ModelFile | None = None) -> None:
        """`draft` holds a trained drafter, and may be the model's own file."""
        if is_only_a_drafter(file):
            raise UserError(f"{file.path} is only a drafter; name its model, and give this file with --draft")
        if file.architecture not in FAMILIES:
            advice = _ADVICE.get(file.architecture, f"supported architectures: {', '.join(FAMILIES)}")
            raise UserError(f"{file.path} is a {file.architecture!r} model; {advice}")
        self._keys, dry = HeaderReader(file), DryMemory()
        self._family, self.page_tokens = FAMILIES[file.architecture]
        self.context = self._keys.integer("context_length", most=2**31 - 1)  # that the model was trained for
        model = self._family(b := Builder(self._keys, ModelMemory(dry, dry.pages, dry.slots), self.page_tokens))
        self.vocabulary, self.experts, self._indices = b.vocabulary, b.experts, b.indices
        self.layers, self.experts_used = model.layers, self._keys.integer("expert_used_count")
        skipped = self._keys.finish()
        if draft is file:
            skipped.pop("draft layers", None)
        self.notes = [f"Skipped tensors: {count:,} of {kind}" for kind, count in skipped.items()]
        self.file, self.draft = file, draft
        self.proposer = self._check_drafter(b, model, file, draft) if draft else None
        if self.proposer and draft:
            self.notes.insert(0, f"Drafts: n-grams, and {self.proposer.name} from {draft.path}")

    @property
    def stored(self) -> ModelFile:
        """The model's file, with a drafter's as one more shard."""
        file, draft = self.file, self.draft
        if draft is None or draft.paths == file.paths:
            return file
        sizes, is_local = file.size_bytes + draft.size_bytes, file.is_local and draft.is_local
        stamps = {**file.stamps, **draft.stamps}
        return replace(file, paths=file.paths + draft.paths, size_bytes=sizes, is_local=is_local, stamps=stamps)

    def check_indices(self) -> None:
        """Checks the tables that kernels index with, such as hash routing's.

        Kernels trust them, so this runs before loading.
        """
        for tensor, limit in self._indices:
            values = tensor.values()
            self._keys.require(0 <= values.min() <= values.max() < limit, f"{tensor.name} names unknown experts")
        self._keys.check()

    def build(self, memory: ModelMemory) -> Decoder:
        model = self._family(b := Builder(self._keys, memory, self.page_tokens))
        if self.proposer:
            model.proposer = self._drafter(b.reading(self._draft_keys), model)
        model.activations = b.allocate()
        return model

    def _check_drafter(self, b: Builder, model: Decoder, file: ModelFile, draft: ModelFile) -> Proposer:
        """Adds its experts to the model's. The result is built on no memory, and only tells its name and sizes."""
        if file.architecture not in DRAFTERS:
            raise UserError(f"{draft.path} can't be used: {file.architecture} models have no trained drafter")
        header, self._drafter = DRAFTERS[file.architecture]
        keys = self._draft_keys = header(file, draft)
        for key in ("embedding_length", "expert_count", "expert_used_count", "expert_feed_forward_length"):
            ours = self._keys.get(key)
            keys.require(keys.get(key) == ours, f"its {key} is {keys.get(key)}, and the model's is {ours}")
        first, proposer = len(self.experts), self._drafter(b.reading(keys), model)
        keys.check()
        self.experts[first:] = [replace(layer, drafts=True) for layer in self.experts[first:]]
        return proposer
