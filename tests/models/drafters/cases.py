"""The tiny drafters whose logits llama.cpp has given, in `expected.npz`."""

from pathlib import Path

import numpy as np

from ds4serve.weights.tensor import QuantType
from tests import tiny_models

EXPECTED = Path(__file__).with_name("expected.npz")
COLUMNS = slice(None, None, 8)  # of the logits that are kept
LENGTHS = (1, 42, 131)  # of prompts: the last two make the indexer prune, and the last fills DSpark's window
# With these seeds, no router or indexer meets a tie or a near one. llama.cpp breaks ties in its own way, and rounding
# to float16 flips near ones; either would make the logits jump. Exact ties are common, as the indexer's ReLU gives 0.
_SEEDS = {"qwen35": (10, 1, 8), "flash-next": (10, 1, 8), "glm": (10, 6, 6), "dspark": (10, 1, 19)}
# With weights in F32, llama.cpp rounds no activation.
_SMALL = {"floats": QuantType.F32, "experts": 8, "expert_width": 64}
_TYPES = ((QuantType.Q8_0, QuantType.Q8_0),)


def write_case(name, folder):
    """The model's path and the drafter's."""
    path = folder / "model.gguf"
    if name == "dspark":
        tiny_models.write_deepseek4(path, dialect="llama.cpp", expert_types=_TYPES, **_SMALL)
        return path, tiny_models.write_dspark(folder / "draft.gguf", dialect="llama.cpp", expert_types=_TYPES, **_SMALL)
    write = getattr(tiny_models, f"write_{name.replace('-', '_')}")
    return write(path, mtp=True, expert_types=_TYPES, edit=_widen_bfloat16, **_SMALL), path


def _widen_bfloat16(tensors):
    for name, tensor in tensors.items():
        if tensor.type == QuantType.BF16:
            tensors[name] = tiny_models.with_values(tensor, tiny_models.values_of(tensor))


CASES = {"qwen35": 4, "flash-next": 4, "glm": 4, "dspark": 5}  # and their numbers of drafts


def prompts_of(name):
    pairs = zip(LENGTHS, _SEEDS[name], strict=True)
    return [tuple(np.random.default_rng(pair).integers(300, size=pair[0]).tolist()) for pair in pairs]
