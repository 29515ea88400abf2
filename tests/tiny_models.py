"""Tiny seeded models at full gain, so that a wrong op shows in the logits. Their bytes are the same on any platform.

Each `write_` function returns the path to open. They share these options:

    matrix_type   the type of the dense matrices (Q8_0, or Q4_K_M's mix)
    expert_types  one entry per layer, repeated as needed: a type, or a pair (gate and up, down)
    floats        F32, F16 or BF16: store the quantized tensors' values in that type instead; F32 keeps them exact
    shards        split the file; the first shard holds no tensors
    metadata      keys to replace; None removes one, and a gguf.GGUFValue sets its type
    edit          a function from the dict of NewTensors, by name, that changes it in place (see `with_values`)

Any other field of the synthetic models may be given too: context, layers, seed, expert_width, tied and so on.
"""

import re
from dataclasses import replace

import gguf
import numpy as np
from gguf import GGUFValue, GGUFValueType

from ds4serve.bench.synthetic.deepseek4 import DeepSeek4
from ds4serve.bench.synthetic.dspark import DSpark
from ds4serve.bench.synthetic.glm5 import Glm5
from ds4serve.bench.synthetic.gpt_oss import GptOss
from ds4serve.bench.synthetic.qwen35 import FlashNext, Qwen35
from ds4serve.bench.synthetic.transformers import Granite, Mixtral, Qwen3
from ds4serve.weights.file import shard_name
from ds4serve.weights.tensor import QuantType, dequantize
from ds4serve.weights.writer import NewTensor, write_gguf

# Four query heads of 64. The down matrices are too narrow for K-quants unless expert_width is raised to 256.
GRANITE = Granite(
    name="tiny-granite",
    layers=3,
    width=256,
    heads=4,
    kv_heads=2,
    experts=16,
    experts_used=4,
    expert_width=64,
    vocab_size=323,
    context=2048,
    full_gain=True,
)

# These two have Q4_K_M's types. Qwen's heads are together twice as wide as the model, like the real one's.
_SMALL = {"layers": 2, "width": 256, "heads": 4, "expert_width": 256, "vocab_size": 323, "context": 2048}
QWEN3 = Qwen3(name="tiny-qwen3", kv_heads=2, experts=12, experts_used=4, full_gain=True, **_SMALL)
MIXTRAL = Mixtral(name="tiny-mixtral", kv_heads=1, head_dim=64, full_gain=True, **_SMALL)

# Heads have their real sizes. Qwen3.5's layers are delta, attention, delta. Flash-Next's are delta, n-grams and delta,
# and attention that prunes from position 35 on; its experts' width is no multiple of a tile's.
_HYBRID = _SMALL | {"layers": 3, "experts": 12, "experts_used": 3, "key_heads": 2, "value_heads": 4, "full_gain": True}
QWEN35 = Qwen35(name="tiny-qwen35", attention_interval=2, **_HYBRID)
FLASH_NEXT = FlashNext(
    name="tiny-flash-next",
    attention_interval=3,
    kv_heads=1,
    mixer_rank=32,
    indexer_top_k=32,
    ngram_heads=8,
    ngram_rows=100,
    **_HYBRID | {"heads": 3, "expert_width": 192},
)
_JOINED = {
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    "hc_attn_down_inject": ("hc_attn_down", "hc_attn_inject"),
    "hc_ffn_down_inject": ("hc_ffn_down", "hc_ffn_inject"),
    "ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"),
}

# A window, full attention, and a window. As in the real model, its widths are no multiple of a tile's.
GPT_OSS = GptOss(
    name="tiny-gpt-oss",
    kv_heads=2,
    experts=10,
    full_gain=True,
    **_SMALL | {"layers": 3, "width": 192, "heads": 8, "expert_width": 192},
)

# The delta rule with a dense FFN, MLA that prunes from position 35 on, and the delta rule. Heads have their real sizes.
GLM = Glm5(
    name="tiny-glm",
    small_type=None,
    attention_interval=2,
    dense_layers=1,
    dense_width=96,
    query_rank=64,
    indexer_heads=8,
    indexer_top_k=32,
    experts=12,
    experts_used=3,
    full_gain=True,
    **_SMALL | {"layers": 3, "heads": 2},
)

# Ratios 0, 4, 128, 4. The head size, RoPE, window and clamp are Flash's.
DEEPSEEK4 = DeepSeek4(
    name="tiny-deepseek4",
    layers=4,
    window_layers=1,
    hash_layers=2,
    width=256,
    heads=4,
    query_rank=64,
    output_groups=2,
    output_rank=32,
    indexer_heads=8,
    indexer_top_k=16,
    experts=16,
    expert_width=256,
    vocab_size=320,
    context=4096,
    full_gain=True,
)

# Between them, every type that published V4 files give their experts.
MIXED_EXPERTS = ((QuantType.IQ2_XXS, QuantType.Q2_K), QuantType.Q4_K, QuantType.MXFP4, QuantType.Q8_0)


def write_granite(path, *, matrix_type=QuantType.Q8_0, expert_types=None, **options):
    """The experts have `matrix_type` too, unless `expert_types` is given."""
    return _write(path, GRANITE, None, matrix_type=matrix_type, expert_types=expert_types or [matrix_type], **options)


def write_qwen3(path, *, expert_types=(), **options):
    return _write(path, QWEN3, None, expert_types=expert_types, **options)


def write_mixtral(path, *, expert_types=(), **options):
    return _write(path, MIXTRAL, None, expert_types=expert_types, **options)


def write_qwen35(path, *, joined=False, expert_types=QWEN35.expert_types, **options):
    """`joined` stores matrices that have the same input as one, with exactly the same values."""
    return _write(path, QWEN35, _join if joined else None, expert_types=expert_types, **options)


def write_flash_next(path, *, joined=False, expert_types=FLASH_NEXT.expert_types, **options):
    return _write(path, FLASH_NEXT, _join if joined else None, expert_types=expert_types, **options)


def write_gpt_oss(path, *, expert_types=GPT_OSS.expert_types, **options):
    return _write(path, GPT_OSS, None, expert_types=expert_types, **options)


def write_glm(path, *, dialect="llama.cpp", expert_types=GLM.expert_types, **options):
    translate = {"llama.cpp": None, "ds4": _glm_to_ds4}[dialect]
    return _write(path, GLM, translate, expert_types=expert_types, **options)


def write_deepseek4(path, *, dialect="ds4", expert_types=DEEPSEEK4.expert_types, **options):
    """The dialects, "ds4" and "llama.cpp", hold exactly the same values."""
    translate = {"ds4": None, "llama.cpp": _to_llama_cpp}[dialect]
    return _write(path, DEEPSEEK4, translate, expert_types=expert_types, **options)


def write_dspark(path, *, dialect="ds4", floats=None, metadata=None, edit=None, **fields):
    """The drafter of the `write_deepseek4` that has the same fields. All dialects hold exactly the same values."""
    model = replace(DEEPSEEK4, **fields)
    keys, tensors = (
        DSpark(model).metadata(),
        {tensor.name: tensor for tensor in DSpark(model, markov_rank=64).tensors()},
    )
    keys["dspark.markov_rank"] = 64
    if dialect == "llama.cpp":
        keys, tensors = _dspark_to_llama_cpp(model, keys, tensors)
    elif dialect == "fork":
        keys = {key.replace("dspark.", "deepseek4.dspark.").replace("layer_ids", "layers"): keys[key] for key in keys}
        tensors = _renamed(
            tensors, {r"mtp\.\d\.(markov_head\.)?(?=main|norm|hc_head|markov)": "dspark.", "^mtp": "dspark"}
        )
        del tensors["dspark.2.confidence_head.proj.weight"]
    return _finish(path, keys, tensors, floats, 1, metadata, edit)


def _dspark_to_llama_cpp(model, own_keys, tensors):
    keys = replace(model, layers=3, window_layers=3, hash_layers=0).metadata()
    names = {"main_proj": "fc", "main_norm": "enc.output_norm", "norm": "output_norm", "hc_head": "output_hc"}
    names |= {"markov_head.": "", "confidence_head.proj": "conf_proj"}
    tensors = _renamed(tensors, {rf"mtp\.\d\.{old}": new for old, new in names.items()} | {"^mtp": "blk"})
    _to_llama_cpp(keys, tensors)
    del keys["deepseek4.embedding_length_out"]
    return {key.replace("deepseek4.", "dflash."): value for key, value in keys.items()} | {
        "general.architecture": "dflash",
        "dflash.attention.compress_ratios": [0] * 3,
        "dflash.block_size": own_keys["dspark.block_size"],
        "dflash.target_layers": [layer + 1 for layer in own_keys["dspark.target_layer_ids"]],
        "tokenizer.ggml.mask_token_id": own_keys["dspark.noise_token_id"],
    }, tensors


def _renamed(tensors, patterns):
    for pattern, new in patterns.items():
        tensors = {re.sub(pattern, new, name): tensor for name, tensor in tensors.items()}
    return {name: replace(tensor, name=name) for name, tensor in tensors.items()}


def values_of(tensor):
    return dequantize(_stored(tensor), tensor.type).reshape(tensor.shape)


def _stored(tensor):
    pieces = [np.ascontiguousarray(piece).reshape(-1).view(np.uint8) for piece in tensor.pieces()]
    return np.concatenate(pieces).reshape(*tensor.shape[:-1], -1)


def with_values(tensor, values, kind=QuantType.F32):
    values = np.asarray(values, np.float32)
    return NewTensor(tensor.name, kind, values.shape, lambda: [gguf.quantize(values, kind)])


def _write(path, model, translate, *, expert_types, floats=None, shards=1, metadata=None, edit=None, **fields):
    pairs = tuple(entry if isinstance(entry, tuple) else (entry, entry) for entry in expert_types)
    model = replace(model, expert_types=pairs, **fields)
    keys, tensors = model.metadata(), {tensor.name: tensor for tensor in model.tensors()}
    if translate:
        translate(keys, tensors)
    return _finish(path, keys, tensors, floats, shards, metadata, edit)


def _finish(path, keys, tensors, floats, shards, metadata, edit):
    for name, tensor in tensors.items():
        if floats is not None and tensor.type.block_size > 1:
            tensors[name] = with_values(tensor, values_of(tensor), floats)
    if edit:
        edit(tensors)
    keys = {key: value for key, value in (keys | (metadata or {})).items() if value is not None}
    if shards > 1:
        return _write_shards(path, keys, list(tensors.values()), shards)
    write_gguf(path, keys, list(tensors.values()))
    return path


def _to_llama_cpp(keys, tensors):
    del keys["deepseek4.vocab_size"], keys["deepseek4.nextn_predict_layers"]
    keys["deepseek4.swiglu_clamp_shexp"] = keys["deepseek4.swiglu_clamp_exp"]
    keys["deepseek4.embedding_length_out"] = 4 * keys["deepseek4.embedding_length"]
    for name, tensor in tensors.items():
        if name.endswith(("_fn.weight", "_ape.weight", "ffn_gate_inp.weight", "indexer.proj.weight")):
            tensors[name] = with_values(tensor, values_of(tensor))


def _glm_to_ds4(keys, tensors):
    def move(old, new=None):
        value = keys.pop(f"glm5-next.{old}")
        keys.update({f"glm5-next.{new}": value} if new else {})
        return value

    attends = move("attention.head_count_kv", "layer_types")
    keys["glm5-next.swiglu_limit"] = move("swiglu_clamp_exp")[0]
    for old in ("expert_gating_func", "attention.layer_norm_epsilon", "attention.indexer.kpool_select_tail"):
        move(old)
    for part in ("key", "value"):
        move(f"attention.{part}_length_mla", f"attention.{part}_length")
    move("rope.dimension_count", "attention.rope_dimension_count")
    move("attention.indexer.kpool", "attention.indexer.pool_size")
    move("ssm.conv_kernel", "linear_attention.conv_kernel")
    move("kda.head_dim", "linear_attention.head_dimension")
    move("kda.gate_lower_bound", "linear_attention.gate_lower_bound")

    special = {"ssm_a": "kda_a_log.weight", "ssm_dt.bias": "kda_dt_bias.weight", "ssm_norm.weight": "kda_o_norm.weight"}
    for old in [name for name in tensors if name.startswith("blk.")]:
        tensor, (_, layer, name) = tensors.pop(old), old.split(".", 2)
        if name == "ssm_a":
            tensor = with_values(tensor, np.log(-values_of(tensor)))
        elif name.startswith("ssm_conv1d"):
            tensor, name = with_values(tensor, values_of(tensor)[0]), f"kda_{name[11]}_conv.weight"
        if not attends[int(layer)]:
            name = special.get(name) or re.sub(r"^(ssm|attn)_(?!norm)", "kda_", name)
        name = f"blk.{layer}.{name.replace('indexer_compressor_', 'indexer.pool_')}"
        tensors[name] = replace(tensor, name=name)


def _join(_, tensors):
    for block in sorted({name.rsplit(".", 2)[0] for name in tensors}):
        for joined, parts in _JOINED.items():
            if f"{block}.{parts[0]}.weight" not in tensors:
                continue
            first, second = (tensors.pop(f"{block}.{part}.weight") for part in parts)
            if first.type != second.type:
                first, second = (with_values(part, values_of(part)) for part in (first, second))
            name, stored = f"{block}.{joined}.weight", np.concatenate([_stored(first), _stored(second)], axis=-2)
            shape = (*stored.shape[:-1], first.shape[-1])
            tensors[name] = NewTensor(name, first.type, shape, lambda stored=stored: [stored])


def _write_shards(path, keys, tensors, count):
    paths = [path.with_name(shard_name(path.stem, index, count)) for index in range(count)]
    for index, shard in enumerate(paths):
        split = {
            "split.no": GGUFValue(index, GGUFValueType.UINT16),
            "split.count": GGUFValue(count, GGUFValueType.UINT16),
            "split.tensors.count": GGUFValue(len(tensors), GGUFValueType.INT32),
        }
        contents = (split, tensors[index - 1 :: count - 1]) if index else (keys | split, [])
        write_gguf(shard, *contents)
    return paths[0]
