"""GLM 5.3 Flash (`glm5-next`), in llama.cpp's dialect and in ds4's. docs/glm.md explains its parts."""

import math
from dataclasses import replace

import numpy as np

from ds4serve.devices.ops.moe import Scoring
from ds4serve.models.blocks.delta_rule import KimiDeltaAttention
from ds4serve.models.blocks.mla import SparseMla
from ds4serve.models.blocks.mlp import ClampedMlp
from ds4serve.models.blocks.moe import Moe, shared_expert
from ds4serve.models.blocks.residual import HyperConnections, PlainResidual
from ds4serve.models.builder import Block, Builder
from ds4serve.models.decoder import Decoder
from ds4serve.models.drafters.mtp import Mtp
from ds4serve.weights.file import ModelFile
from ds4serve.weights.tensor import Derived, Tensor

SIGMOID = 2  # GGUF's number for that scoring function

# ds4's names, and llama.cpp's.
_KEYS = {
    "layer_types": "attention.head_count_kv",
    "swiglu_limit": "swiglu_clamp_exp",
    "attention.key_length": "attention.key_length_mla",
    "attention.value_length": "attention.value_length_mla",
    "attention.rope_dimension_count": "rope.dimension_count",
    "attention.indexer.pool_size": "attention.indexer.kpool",
    "linear_attention.conv_kernel": "ssm.conv_kernel",
    "linear_attention.head_dimension": "kda.head_dim",
    "linear_attention.gate_lower_bound": "kda.gate_lower_bound",
}
_TENSORS = {
    **{f"kda_{part}.": f"attn_{part}." for part in ("q", "k", "v", "output")},
    **{f"kda_{part}_conv.": f"ssm_conv1d_{part}." for part in "qkv"},
    **{f"kda_{part}.": f"ssm_{part}." for part in ("f_a", "f_b", "g_a", "g_b", "beta")},
    "kda_o_norm.": "ssm_norm.",
    "kda_dt_bias.weight": "ssm_dt.bias",
    "kda_a_log.weight": "ssm_a",
    "indexer.pool_": "indexer_compressor_",
}


def glm5(b: Builder) -> Decoder:
    keys = b.keys
    keys.translate(_from_ds4)
    keys.fixed("expert_gating_func", SIGMOID)
    attends = keys.per_layer("attention.head_count_kv")
    indexes = keys.per_layer("attention.indexer.types", [1] * keys.layers)
    keys.require(
        all(own >= bool(mla) for own, mla in zip(indexes, attends, strict=True)), "layers can't share an indexer"
    )
    dense = keys.integer("leading_dense_block_count", 0, least=0, most=keys.layers - 1)

    def layer(i: int) -> tuple[Block, Block]:
        return SparseMla(b) if attends[i] else KimiDeltaAttention(b), _ffn(b, i, is_dense=i < dense)

    return Decoder(b, HyperConnections(b, mean_output=True), layer, may_tie=False)


def glm5_mtp(b: Builder, model: Decoder) -> Mtp:
    """It has no hyper-connections, and is clamped as the last layer is."""
    b.keys.translate(_from_ds4)
    b.layer = b.keys.layers
    return Mtp(b, model, PlainResidual(b), SparseMla(b), _ffn(b, -1, is_dense=False), streams=1)


def _ffn(b: Builder, i: int, is_dense: bool) -> Block:
    keys, limits = b.keys, b.keys.per_layer("swiglu_clamp_exp")
    shared_limit = keys.per_layer("swiglu_clamp_shexp", limits)[i]
    if is_dense:
        return ClampedMlp(b, keys.width("feed_forward_length"), shared_limit)
    width, scale = keys.width("expert_feed_forward_length"), keys.number("expert_weights_scale")
    shared = shared_expert(b, width * keys.integer("expert_shared_count", 1), shared_limit or math.inf)
    return Moe(b, width, Scoring.SIGMOID, scale, "biased score", limits[i] or math.inf, shared)


def _from_ds4(file: ModelFile) -> ModelFile:
    if "glm5-next.layer_types" not in file.metadata:
        return file
    names = {f"glm5-next.{theirs}": f"glm5-next.{ours}" for theirs, ours in _KEYS.items()}
    metadata = {key: value for key, value in file.metadata.items() if key not in names}
    metadata |= {names[key]: value for key, value in file.metadata.items() if key in names}
    return replace(file, metadata=metadata, tensors=dict(map(_tensor_from_ds4, file.tensors.values())))


def _tensor_from_ds4(tensor: Tensor) -> tuple[str, Tensor]:
    name = tensor.name
    for theirs, ours in _TENSORS.items():
        name = name.replace(theirs, ours)
    if tensor.name.endswith("kda_a_log.weight"):  # llama.cpp's converter has done this
        return name, Derived.of(tensor, tensor.shape, lambda: -np.exp(tensor.floats()))
    return name, tensor
