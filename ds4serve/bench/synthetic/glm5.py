"""GLM 5.3 Flash with random weights, and the types of ggml-org's Q2_K_S file."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

from ds4serve.bench.synthetic.draws import Draws, Layer
from ds4serve.bench.synthetic.transformers import Transformer
from ds4serve.bench.synthetic.vocabularies import glm_vocabulary
from ds4serve.weights.tensor import QuantType
from ds4serve.weights.vocabulary import Vocabulary
from ds4serve.weights.writer import NewTensor

_DELTA_DIM, _INDEXER_DIM, _LATENT_DIM, _POOL, _STREAMS, _TAPS = 128, 128, 512, 4, 4, 4
_POPULARITY_STD = 0.095  # of the router's bias, by the same rule as V4 Flash's


@dataclass(frozen=True)
class Glm5(Transformer):
    architecture = "glm5-next"
    gains = ((1.0, 0.03), (1.5, 1.0))

    name: str = "synthetic-glm-5.3-flash"
    layers: int = 45
    width: int = 4096
    heads: int = 64  # of both kinds of layer
    kv_heads: int = 1
    head_dim: int = 256
    experts: int = 288
    experts_used: int = 8
    expert_width: int = 2048
    vocab_size: int = 154880
    context: int = 1 << 20
    matrix_type: QuantType = QuantType.Q8_0
    small_type: QuantType | None = QuantType.BF16  # of the gates, MLA's maps and the indexer; None is `matrix_type`
    expert_types: tuple[tuple[QuantType, QuantType], ...] = ((QuantType.Q2_K, QuantType.Q2_K),)
    medium: bool = False
    attention_interval: int = 4  # the last of so many layers has MLA, and the others the delta rule
    dense_layers: int = 3  # but the last layer always has experts
    dense_width: int = 12288
    query_rank: int = 1536
    indexer_heads: int = 32
    indexer_top_k: int = 2048  # in tokens
    mtp: bool = False  # a block for multi-token prediction follows the layers

    def tensors(self) -> Iterator[NewTensor]:
        yield from super().tensors()
        if self.mtp:
            draws = Draws(self.seed)
            yield from self._layer(draws, self.layers)
            block = Layer(draws, f"blk.{self.layers}.nextn.", self.matrix_type)
            yield block.matrix("eh_proj", self.width, 2 * self.width)
            yield from (block.norm(name, self.width) for name in ("enorm", "hnorm"))
            yield block.vector("shared_head_norm.weight", self.width, 0, 2 / self.width**0.5)  # as the model's own

    def _own_keys(self) -> dict[str, Any]:
        blocks = self.layers + self.mtp
        return {
            **({"block_count": blocks, "nextn_predict_layers": 1} if self.mtp else {}),
            "feed_forward_length": self.dense_width,
            "leading_dense_block_count": self._dense_layers,
            "attention.head_count_kv": [int(self._attends(layer)) for layer in range(blocks)],
            "attention.layer_norm_rms_epsilon": 1e-5,
            "attention.layer_norm_epsilon": 1e-6,
            "attention.q_lora_rank": self.query_rank,
            **{f"attention.{key}": _LATENT_DIM for key in ("kv_lora_rank", "key_length", "value_length")},
            **{f"attention.{key}_length_mla": self.head_dim for key in ("key", "value")},
            "attention.indexer.head_count": self.indexer_heads,
            "attention.indexer.key_length": _INDEXER_DIM,
            "attention.indexer.top_k": self.indexer_top_k,
            "attention.indexer.kpool": _POOL,
            "attention.indexer.kpool_select_tail": True,
            "rope.dimension_count": 0,
            "ssm.conv_kernel": _TAPS,
            "kda.head_dim": _DELTA_DIM,
            "kda.gate_lower_bound": -5.0,
            "hyper_connection.count": _STREAMS,
            "hyper_connection.sinkhorn_iterations": 20,
            "hyper_connection.epsilon": 1e-6,
            "expert_feed_forward_length": self.expert_width,
            "expert_shared_count": 1,
            "expert_gating_func": 2,
            "expert_weights_scale": 2.5,
            "expert_weights_norm": True,
            "swiglu_clamp_exp": [10.0] * blocks,
        }

    def _vocabulary(self) -> Vocabulary:
        return glm_vocabulary(self.vocab_size)

    @property
    def _dense_layers(self) -> int:
        return min(self.dense_layers, self.layers - 1)

    def _attends(self, layer: int) -> bool:
        return (layer + 1) % self.attention_interval == 0 or layer == self.layers

    def _layer(self, draws: Draws, layer: int) -> Iterator[NewTensor]:
        block = Layer(draws, f"blk.{layer}.", self.matrix_type)
        for user in ("attn", "ffn"):
            outputs, spread = _STREAMS * (_STREAMS + 2), 0.3 * self.full_gain
            if layer < self.layers:
                yield block.matrix(f"hc_{user}_fn", outputs, _STREAMS * self.width, kind=QuantType.F32)
                yield block.vector(f"hc_{user}_base.weight", outputs, 0, 2 * spread)
                yield block.vector(f"hc_{user}_scale.weight", 3, 0.3 + 2 * spread, spread)
            yield block.norm(f"{user}_norm", self.width)
        yield from self._mla(block) if self._attends(layer) else self._delta_rule(block)
        if layer < self._dense_layers:
            yield from self._mlp(block, "", self.dense_width)
            return
        yield self._router(draws, f"{block.prefix}ffn_gate_inp.weight")
        name, quantile = f"{block.prefix}exp_probs_b.bias", NormalDist(0, _POPULARITY_STD).inv_cdf
        ranks = np.argsort(draws.bits(name).random_raw(self.experts))
        bias = np.array([quantile((rank + 0.5) / self.experts) for rank in ranks], np.float32)
        yield NewTensor(name, QuantType.F32, bias.shape, lambda: [bias])
        yield from self._mlp(block, "_shexp", self.expert_width)
        yield from self._mlp(block, "_exps", self.expert_width, self.expert_types[layer % len(self.expert_types)])

    def _mlp(
        self, block: Layer, ending: str, width: int, routed: tuple[QuantType, QuantType] | None = None
    ) -> Iterator[NewTensor]:
        (up_type, down_type), count = routed or (self.matrix_type,) * 2, (self.experts,) if routed else ()
        input_gain = 4.0 if self.full_gain else 1.0  # at full gain, the clamp is reached
        output_gain = self.gains[self.full_gain][1] / input_gain**2
        for part in ("gate", "up"):
            yield block.matrix(f"ffn_{part}{ending}", *count, width, self.width, kind=up_type, gain=input_gain)
        yield block.matrix(f"ffn_down{ending}", *count, self.width, width, kind=down_type, gain=output_gain)

    def _delta_rule(self, block: Layer) -> Iterator[NewTensor]:
        inner = self.heads * _DELTA_DIM
        for part in "qkv":
            yield block.matrix(f"attn_{part}", inner, self.width)
            yield block.matrix(f"ssm_conv1d_{part}", 1, inner, 1, _TAPS, kind=QuantType.F32)
        for name in "fg":
            yield block.matrix(f"ssm_{name}_a", _DELTA_DIM, self.width, kind=self.small_type)
            yield block.matrix(f"ssm_{name}_b", inner, _DELTA_DIM, kind=self.small_type)
        yield block.matrix("ssm_beta", self.heads, self.width, kind=self.small_type)
        # Some channels forget at once, and some in a thousand tokens.
        yield block.vector("ssm_a", self.heads, -1.5, 0.2)
        yield block.vector("ssm_dt.bias", inner, -3, 1.5)
        yield block.norm("ssm_norm", _DELTA_DIM)
        yield block.matrix("attn_output", self.width, inner, gain=self.gains[self.full_gain][1])

    def _mla(self, block: Layer) -> Iterator[NewTensor]:
        (score_gain, output_gain), inner = self.gains[self.full_gain], self.heads * self.head_dim
        yield block.matrix("attn_q_a", self.query_rank, self.width)
        yield block.norm("attn_q_a_norm", self.query_rank)
        yield block.matrix("attn_q_b", inner, self.query_rank, gain=score_gain)
        yield block.matrix("attn_kv_a_mqa", _LATENT_DIM, self.width, kind=self.small_type)
        yield block.norm("attn_kv_a_norm", _LATENT_DIM)
        yield block.matrix("attn_k_b", self.heads, _LATENT_DIM, self.head_dim, kind=self.small_type)
        yield block.matrix("attn_v_b", self.heads, self.head_dim, _LATENT_DIM, kind=self.small_type)
        yield block.matrix("attn_output", self.width, inner, gain=output_gain)
        yield block.matrix("indexer.attn_q_b", self.indexer_heads * _INDEXER_DIM, self.query_rank, kind=self.small_type)
        yield block.matrix("indexer.attn_k", _INDEXER_DIM, self.width, kind=self.small_type)
        yield block.norm("indexer.k_norm", _INDEXER_DIM)
        yield block.vector("indexer.k_norm.bias", _INDEXER_DIM, 0, 0.2)
        yield block.matrix("indexer.proj", self.indexer_heads, self.width, kind=QuantType.F32)
        yield block.matrix("indexer_compressor_gate", _INDEXER_DIM, self.width, kind=QuantType.F32)
        yield block.draws.table(
            f"{block.prefix}indexer_compressor_ape.weight", QuantType.F32, (_POOL, _INDEXER_DIM), 1.0
        )
