"""A `granitemoe` model with random weights. The defaults are the shape of Granite 3.1 1B-A400M."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ds4serve.bench.synthetic.draws import Draws
from ds4serve.bench.synthetic.vocabularies import granite_vocabulary
from ds4serve.weights.tensor import QuantType
from ds4serve.weights.writer import NewTensor

_HEAD_SIZE = 64
_EMBEDDING_SCALE, _RESIDUAL_SCALE, _LOGIT_SCALE = 12.0, 0.22, 6.0


@dataclass(frozen=True)
class Granite:
    name: str = "synthetic-granite"
    layers: int = 24
    width: int = 1024
    kv_heads: int = 8
    experts: int = 32
    experts_used: int = 8
    expert_width: int = 512
    vocab_size: int = 49155
    context: int = 131072
    tied: bool = True
    matrix_type: QuantType = QuantType.Q8_0
    expert_types: tuple[tuple[QuantType, QuantType], ...] = ((QuantType.Q8_0, QuantType.Q8_0),)
    """The types of (gate and up, down) in each layer; repeated if there are more layers."""
    full_gain: bool = False
    seed: int = 0

    def metadata(self) -> dict[str, Any]:
        keys = {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.expert_width,
            "vocab_size": self.vocab_size,
            "expert_count": self.experts,
            "expert_used_count": self.experts_used,
            "attention.head_count": self.width // _HEAD_SIZE,
            "attention.head_count_kv": self.kv_heads,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.scale": 1 / _HEAD_SIZE,
            "rope.dimension_count": _HEAD_SIZE,
            "rope.freq_base": 1.5e6,
            "embedding_scale": _EMBEDDING_SCALE,
            "residual_scale": _RESIDUAL_SCALE,
            "logit_scale": _LOGIT_SCALE,
        }
        return {
            "general.architecture": "granitemoe",
            "general.name": self.name,
            **{f"granitemoe.{key}": value for key, value in keys.items()},
            **granite_vocabulary(self.vocab_size).metadata(),
        }

    def tensors(self) -> Iterator[NewTensor]:
        draws, table_shape = Draws(self.seed), (self.vocab_size, self.width)
        yield draws.table("token_embd.weight", self.matrix_type, table_shape, 1 / _EMBEDDING_SCALE)
        for layer in range(self.layers):
            yield from self._layer(draws, layer)
        # Weights of both signs keep a tied head from predicting its own input. The logits get a deviation of 2.
        norm_std = 2 * _LOGIT_SCALE * _EMBEDDING_SCALE / math.sqrt(self.width)
        yield draws.vector("output_norm.weight", self.width, 0, norm_std)
        if not self.tied:
            yield draws.table("output.weight", self.matrix_type, table_shape, 1 / _EMBEDDING_SCALE)

    def _layer(self, draws: Draws, layer: int) -> Iterator[NewTensor]:
        def matrix(name: str, kind: QuantType, *shape: int, gain: float = 1.0) -> NewTensor:
            return draws.matrix(f"blk.{layer}.{name}.weight", kind, shape, gain)

        # Full gain makes attention selective, and each block's output about as large as the embedding.
        score_gain, output_gain = (3.5, 2 / _RESIDUAL_SCALE) if self.full_gain else (1.0, 1.0)
        width, kv_width, dense = self.width, self.kv_heads * _HEAD_SIZE, self.matrix_type
        up_type, down_type = self.expert_types[layer % len(self.expert_types)]
        yield draws.vector(f"blk.{layer}.attn_norm.weight", width, 1, 0.2)
        yield matrix("attn_q", dense, width, width, gain=score_gain)
        yield matrix("attn_k", dense, kv_width, width, gain=score_gain)
        yield matrix("attn_v", dense, kv_width, width)
        yield matrix("attn_output", dense, width, width, gain=output_gain / 2)
        yield draws.vector(f"blk.{layer}.ffn_norm.weight", width, 1, 0.2)
        yield matrix("ffn_gate_inp", QuantType.F32, self.experts, width)
        yield matrix("ffn_gate_exps", up_type, self.experts, self.expert_width, width)
        yield matrix("ffn_up_exps", up_type, self.experts, self.expert_width, width)
        yield matrix("ffn_down_exps", down_type, self.experts, width, self.expert_width, gain=output_gain)
