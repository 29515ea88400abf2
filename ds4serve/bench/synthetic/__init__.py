"""Models with real shapes and random weights: their text is noise, but a token costs what it really would."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from ds4serve.bench.synthetic.deepseek4 import DeepSeek4
from ds4serve.bench.synthetic.dspark import DSpark
from ds4serve.bench.synthetic.glm5 import Glm5
from ds4serve.bench.synthetic.gpt_oss import GptOss, SmallGptOss
from ds4serve.bench.synthetic.qwen35 import FlashNext, Qwen35
from ds4serve.bench.synthetic.transformers import Granite, Mixtral, Qwen3, Transformer
from ds4serve.errors import UserError
from ds4serve.weights.file import ModelFile
from ds4serve.weights.tensor import QuantType
from ds4serve.weights.writer import NewTensor, unwritten, write_gguf

SHAPES: dict[str, Transformer | DeepSeek4] = {
    "granite": Granite(),
    "qwen3-30b-a3b": Qwen3(),
    "qwen3.6-35b-a3b": Qwen35(),
    "qwen3.8-flash-next": FlashNext(),
    "gpt-oss-20b": SmallGptOss(),
    "gpt-oss-120b": GptOss(),
    "mixtral-8x7b": Mixtral(),
    "deepseek-v4-flash": DeepSeek4(),
    "glm-5.3-flash": Glm5(),
}

_UNIFORM_TYPES = {
    "q1": (QuantType.IQ1_S, QuantType.IQ1_M),
    "q2": (QuantType.IQ2_XXS, QuantType.Q2_K),
    "q4": (QuantType.Q4_K, QuantType.Q4_K),
    "mxfp4": (QuantType.MXFP4, QuantType.MXFP4),
    "q8": (QuantType.Q8_0, QuantType.Q8_0),
}
# What takes a type's place where a row isn't whole blocks of 256.
_NARROW_TYPES = dict.fromkeys((*_UNIFORM_TYPES["q1"], *_UNIFORM_TYPES["q2"]), QuantType.Q2_0)
_NARROW_TYPES[QuantType.Q4_K] = QuantType.Q5_1
EXPERT_CHOICES = (*_UNIFORM_TYPES, "mixed")


def synthesize(
    shape: str, output: Path, layers: int | None = None, experts: str | None = None, full_gain: bool = False
) -> None:
    """`experts` replaces the shape's own types. `full_gain` is for accuracy checks, not for timing."""
    model = synthetic_model(shape, layers, experts, full_gain)
    write_gguf(output, model.metadata(), list(model.tensors()), f"Writing {output}")


def synthesize_drafter(
    shape: str, output: Path, layers: int | None = None, experts: str | None = None, full_gain: bool = False
) -> None:
    """The file for `--draft` that fits what `synthesize` writes with the same arguments."""
    write_gguf(output, *synthetic_drafter(shape, layers, experts, full_gain), f"Writing {output}")


def is_synthetic(file: ModelFile) -> bool:
    return file.name.startswith("synthetic")


def synthetic_drafter(
    shape: str, layers: int | None = None, experts: str | None = None, full_gain: bool = False
) -> tuple[dict[str, Any], list[NewTensor]]:
    model = synthetic_model(shape, layers, experts, full_gain)
    if isinstance(model, DeepSeek4):
        return DSpark(model).metadata(), list(DSpark(model).tensors())
    if not isinstance(model, Qwen35 | Glm5):
        raise UserError(f"{shape} has no trained drafter")
    model = replace(model, mtp=True)
    return model.metadata(), [tensor for tensor in model.tensors() if tensor.name.startswith(f"blk.{model.layers}.")]


def synthetic_headers(shape: str, layers: int | None = None, experts: str | None = None) -> ModelFile:
    """Those of the file that `synthesize` would write."""
    model = synthetic_model(shape, layers, experts)
    return unwritten(Path(shape), model.metadata(), list(model.tensors()))


def synthetic_model(
    shape: str, layers: int | None = None, experts: str | None = None, full_gain: bool = False
) -> Transformer | DeepSeek4:
    if shape not in SHAPES:
        raise UserError(f"there is no shape {shape!r}; choose from {', '.join(SHAPES)}")
    model = SHAPES[shape]
    layers = model.layers if layers is None else layers
    if not 1 <= layers <= model.layers:
        raise UserError(f"--layers must be from 1 to {model.layers} for {shape}, not {layers}")
    if experts is not None:
        pairs = _expert_types(experts, layers)
        fitted = tuple((_fitting(up, model.width), _fitting(down, model.expert_width)) for up, down in pairs)
        model = replace(model, expert_types=fitted)
    return replace(model, layers=layers, full_gain=full_gain)


def _fitting(kind: QuantType, columns: int) -> QuantType:
    return _NARROW_TYPES[kind] if columns % kind.block_size else kind


def _expert_types(choice: str, layers: int) -> tuple[tuple[QuantType, QuantType], ...]:
    if choice not in EXPERT_CHOICES:
        raise UserError(f"--experts must be one of {', '.join(EXPERT_CHOICES)}, not {choice!r}")
    if choice != "mixed":
        return (_UNIFORM_TYPES[choice],)
    two_bit_layers = layers * 37 // 43  # the published mixed file has 4 bits in the last 6 of its 43 layers
    return tuple(_UNIFORM_TYPES["q2" if layer < two_bit_layers else "q4"] for layer in range(layers))
