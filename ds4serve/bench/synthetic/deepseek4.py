"""A `deepseek4` model with random weights. The defaults are V4 Flash, with the keys and types of ds4's 2-bit file."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds4serve.bench.synthetic.draws import Draws, normals
from ds4serve.bench.synthetic.vocabularies import deepseek_vocabulary
from ds4serve.weights.tensor import QuantType
from ds4serve.weights.writer import NewTensor

_HEAD_SIZE, _INDEXER_HEAD_SIZE, _STREAMS = 512, 128, 4

# The deviation of the router's bias. It makes some experts popular: with this value an LRU cache of 53.5% of
# Flash's experts hits about 96% of the time, which is what ds4's authors report for the real weights.
_POPULARITY_STD = 0.25


@dataclass(frozen=True)
class _Gains:
    """How large each kind of weight is."""

    attention_output: float
    expert_input: float
    routed_output: float
    shared_output: float
    logits: float
    window_row: float
    compressed_row: float
    sink: float
    mixer_scale: float
    spread: float  # how far the entries of a vector stray from its mean


# For timing, blocks barely change the residual. So routing depends on the token, and its skew is the bias's.
_MUTED = _Gains(
    attention_output=0.03,
    expert_input=1,
    routed_output=0.12,
    shared_output=0.03,
    logits=1,
    window_row=1,
    compressed_row=1,
    sink=1,
    mixer_scale=0.3,
    spread=0,
)
# For accuracy checks, every op counts: the clamp is reached, and the sink and compressed rows get real weight.
_FULL = _Gains(
    attention_output=1,
    expert_input=4,
    routed_output=0.06,
    shared_output=0.03,
    logits=2,
    window_row=1.5,
    compressed_row=2.5,
    sink=4.5,
    mixer_scale=0.9,
    spread=0.2,
)


@dataclass(frozen=True)
class DeepSeek4:
    name: str = "synthetic-deepseek-v4-flash"
    layers: int = 43
    window_layers: int = 2  # the first layers have no compressor; ratios 4 and 128 then take turns
    hash_layers: int = 3
    width: int = 4096
    heads: int = 64
    query_rank: int = 1024
    output_groups: int = 8
    output_rank: int = 1024
    indexer_heads: int = 64
    indexer_top_k: int = 512
    experts: int = 256
    experts_used: int = 6
    expert_width: int = 2048
    vocab_size: int = 129280
    context: int = 1 << 20
    matrix_type: QuantType = QuantType.Q8_0
    expert_types: tuple[tuple[QuantType, QuantType], ...] = ((QuantType.IQ2_XXS, QuantType.Q2_K),)
    """The types of (gate and up, down) in each layer; repeated if there are more layers."""
    full_gain: bool = False
    seed: int = 0

    def metadata(self) -> dict[str, Any]:
        keys = {
            "block_count": self.layers,
            "nextn_predict_layers": 1,  # published files count a draft layer that they don't hold
            "hash_layer_count": min(self.hash_layers, self.layers),
            "context_length": self.context,
            "embedding_length": self.width,
            "vocab_size": self.vocab_size,
            "attention.head_count": self.heads,
            "attention.head_count_kv": 1,
            "attention.key_length": _HEAD_SIZE,
            "attention.value_length": _HEAD_SIZE,
            "attention.sliding_window": 128,
            "attention.q_lora_rank": self.query_rank,
            "attention.output_group_count": self.output_groups,
            "attention.output_lora_rank": self.output_rank,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "attention.compress_ratios": [*map(self._ratio, range(self.layers)), 0],
            "attention.compress_rope_freq_base": 160000.0,
            "attention.indexer.head_count": self.indexer_heads,
            "attention.indexer.key_length": _INDEXER_HEAD_SIZE,
            "attention.indexer.top_k": self.indexer_top_k,
            "rope.dimension_count": 64,
            "rope.freq_base": 10000.0,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 16.0,
            "rope.scaling.original_context_length": 65536,
            "rope.scaling.yarn_beta_fast": 32.0,
            "rope.scaling.yarn_beta_slow": 1.0,
            "expert_count": self.experts,
            "expert_used_count": self.experts_used,
            "expert_shared_count": 1,
            "expert_feed_forward_length": self.expert_width,
            "expert_gating_func": 4,
            "expert_weights_scale": 1.5,
            "expert_weights_norm": True,
            "swiglu_clamp_exp": [10.0] * self.layers,
            "hyper_connection.count": _STREAMS,
            "hyper_connection.sinkhorn_iterations": 20,
            "hyper_connection.epsilon": 1e-6,
        }
        return {
            "general.architecture": "deepseek4",
            "general.name": self.name,
            **{f"deepseek4.{key}": value for key, value in keys.items()},
            **deepseek_vocabulary(self.vocab_size).metadata(),
        }

    def tensors(self) -> Iterator[NewTensor]:
        draws, table_shape = Draws(self.seed), (self.vocab_size, self.width)
        yield draws.table("token_embd.weight", QuantType.F16, table_shape, 1.0)
        for layer in range(self.layers):
            yield from self._attention(draws, layer)
            yield from self._feed_forward(draws, layer)
        yield from self._mixer(draws, "output_hc", _STREAMS, 1)
        yield self._norm(draws, "output_norm", self.width)
        yield draws.matrix("output.weight", self.matrix_type, table_shape, self._gains.logits)

    @property
    def _gains(self) -> _Gains:
        return _FULL if self.full_gain else _MUTED

    def _ratio(self, layer: int) -> int:
        return 0 if layer < self.window_layers else (4, 128)[(layer - self.window_layers) % 2]

    def _attention(self, draws: Draws, layer: int) -> Iterator[NewTensor]:
        block, ratio, gains = f"blk.{layer}", self._ratio(layer), self._gains

        def matrix(name: str, *shape: int, kind: QuantType = self.matrix_type, gain: float = 1.0) -> NewTensor:
            return draws.matrix(f"{block}.{name}.weight", kind, shape, gain)

        query_width, joined_rank = self.heads * _HEAD_SIZE, self.output_groups * self.output_rank
        yield from self._mixer(draws, f"{block}.hc_attn", _STREAMS * (_STREAMS + 2), 3)
        yield self._norm(draws, f"{block}.attn_norm", self.width)
        yield matrix("attn_q_a", self.query_rank, self.width)
        yield self._norm(draws, f"{block}.attn_q_a_norm", self.query_rank)
        yield matrix("attn_q_b", query_width, self.query_rank, gain=gains.window_row)
        yield matrix("attn_kv", _HEAD_SIZE, self.width)
        yield self._norm(draws, f"{block}.attn_kv_a_norm", _HEAD_SIZE, gains.window_row)
        yield draws.vector(f"{block}.attn_sinks.weight", self.heads, gains.sink, 3 * gains.spread)
        yield matrix("attn_output_a", joined_rank, query_width // self.output_groups)
        yield matrix("attn_output_b", self.width, joined_rank, gain=gains.attention_output)
        if ratio:
            yield from self._compressor(draws, f"{block}.attn_compressor", ratio, _HEAD_SIZE, gains.compressed_row)
        if ratio == 4:
            yield from self._compressor(draws, f"{block}.indexer_compressor", ratio, _INDEXER_HEAD_SIZE, 1.0)
            yield matrix(
                "indexer.attn_q_b", self.indexer_heads * _INDEXER_HEAD_SIZE, self.query_rank, kind=QuantType.F16
            )
            yield matrix("indexer.proj", self.indexer_heads, self.width, kind=QuantType.F16)

    def _compressor(self, draws: Draws, name: str, ratio: int, row_width: int, gain: float) -> Iterator[NewTensor]:
        outputs = 2 * row_width if ratio == 4 else row_width  # blocks of 4 overlap, so a token feeds two rows
        yield draws.matrix(f"{name}_kv.weight", QuantType.F16, (outputs, self.width))
        yield draws.matrix(f"{name}_gate.weight", QuantType.F16, (outputs, self.width))
        yield draws.table(f"{name}_ape.weight", QuantType.F16, (ratio, outputs), 1.0)
        yield self._norm(draws, f"{name}_norm", row_width, gain)

    def _feed_forward(self, draws: Draws, layer: int) -> Iterator[NewTensor]:
        block, gains = f"blk.{layer}", self._gains
        yield from self._mixer(draws, f"{block}.hc_ffn", _STREAMS * (_STREAMS + 2), 3)
        yield self._norm(draws, f"{block}.ffn_norm", self.width)
        yield draws.matrix(f"{block}.ffn_gate_inp.weight", QuantType.F16, (self.experts, self.width))

        bias = self._popularity(draws.bits(f"{block}.exp_probs_b.bias"))
        if layer < self.hash_layers:
            name, shape = f"{block}.ffn_gate_tid2eid.weight", (self.vocab_size, self.experts_used)
            yield NewTensor(name, QuantType.I32, shape, lambda: self._hash_table(draws.bits(name), bias))
        else:
            yield NewTensor(f"{block}.exp_probs_b.bias", QuantType.F32, bias.shape, lambda: [bias])

        up_type, down_type = self.expert_types[layer % len(self.expert_types)]
        up, down = (self.expert_width, self.width), (self.width, self.expert_width)
        for part in ("gate", "up"):
            yield draws.matrix(f"{block}.ffn_{part}_exps.weight", up_type, (self.experts, *up), gains.expert_input)
            yield draws.matrix(f"{block}.ffn_{part}_shexp.weight", self.matrix_type, up, gains.expert_input)
        yield draws.matrix(f"{block}.ffn_down_exps.weight", down_type, (self.experts, *down), gains.routed_output)
        yield draws.matrix(f"{block}.ffn_down_shexp.weight", self.matrix_type, down, gains.shared_output)

    def _popularity(self, bits: np.random.PCG64) -> NDArray[np.float32]:
        """Evenly spaced quantiles in random order, so that every layer is equally skewed."""
        ranks = np.argsort(bits.random_raw(self.experts))
        quantile = NormalDist(0, _POPULARITY_STD).inv_cdf
        return np.array([quantile((rank + 0.5) / self.experts) for rank in ranks], np.float32)

    def _hash_table(self, bits: np.random.PCG64, bias: NDArray[np.float32]) -> Iterator[NDArray[np.int32]]:
        """Each token's experts, chosen as a learned router with this bias would choose them."""
        for first in range(0, self.vocab_size, 4096):
            tokens = min(4096, self.vocab_size - first)
            logits = normals(bits, tokens * self.experts).reshape(tokens, self.experts).astype(np.float64)
            scores = np.sqrt(np.log1p(np.exp(logits))) + bias
            yield np.argsort(-scores)[:, : self.experts_used].astype(np.int32)

    def _mixer(self, draws: Draws, name: str, outputs: int, scales: int) -> Iterator[NewTensor]:
        yield draws.matrix(f"{name}_fn.weight", QuantType.F16, (outputs, _STREAMS * self.width))
        yield draws.vector(f"{name}_base.weight", outputs, 0, 3 * self._gains.spread)
        yield draws.vector(f"{name}_scale.weight", scales, self._gains.mixer_scale, 1.5 * self._gains.spread)

    def _norm(self, draws: Draws, name: str, size: int, gain: float = 1.0) -> NewTensor:
        return draws.vector(f"{name}.weight", size, gain, gain * self._gains.spread)
