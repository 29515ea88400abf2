"""Reading a drafter's file, in any dialect, as a header of its model's family."""

import re
from dataclasses import replace
from typing import Any

from ds4serve.errors import UserError
from ds4serve.models.header import HeaderReader
from ds4serve.weights.file import ModelFile

ROLE = "a drafter for this model"

# We use llama.cpp's names. ds4 puts those outside the layers under a stage's `mtp.N.`, and its forks under `dspark.`.
_DS4_NAME = re.compile(r"(?:mtp|dspark)\.(?:(\d{1,3})\.)?(?:markov_head\.)?(.*)")
_OUTSIDE_LAYERS = {
    "main_proj.weight": "fc.weight",
    "main_norm.weight": "enc.output_norm.weight",
    "norm.weight": "output_norm.weight",
    "confidence_head.proj.weight": "conf_proj.weight",
    **{f"hc_head_{part}.weight": f"output_hc_{part}.weight" for part in ("fn", "base", "scale")},
    **{name: name for name in ("markov_w1.weight", "markov_w2.weight", "conf_proj.weight")},
}
# Lengths are chosen before the drafter runs, so its confidence isn't needed. The tables would be the model's own.
_UNUSED = ("conf_proj.", "token_embd.", "output.")
_LAYER = re.compile(r"blk\.(\d{1,3})\.")


def has_mtp_block(file: ModelFile) -> bool:
    return any(name.endswith(".nextn.eh_proj.weight") for name in file.tensors)


def is_only_a_drafter(file: ModelFile) -> bool:
    has_first_layer = any(name.startswith("blk.0.") for name in file.tensors)
    return file.architecture in ("dflash", "deepseek4-dspark") or (has_mtp_block(file) and not has_first_layer)


def mtp_header(model: ModelFile, draft: ModelFile) -> HeaderReader:
    """`draft` is the model itself, or a file that has only its MTP block."""
    if draft.architecture != model.architecture or not has_mtp_block(draft):
        raise UserError(f"{draft.path} is no drafter for this model: that would be a {model.architecture} MTP block")
    keys = HeaderReader(draft, ROLE)
    keys.require(keys.layers == HeaderReader(model).layers, f"it follows layer {keys.layers}, which isn't the last")
    return keys


def dspark_header(model: ModelFile, draft: ModelFile) -> HeaderReader:
    """Keys that the drafter's file lacks are the model's."""
    tensors = {_our_name(name): tensor for name, tensor in draft.tensors.items()}
    tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(_UNUSED)}
    if "markov_w1.weight" not in tensors:
        raise UserError(f"{draft.path} is no drafter for this model: that would be DSpark, and it has no Markov head")
    layers = 1 + max((int(match[1]) for match in map(_LAYER.match, tensors) if match), default=0)
    keys = _keys_under(model, "deepseek4.")
    for key in ("swiglu_clamp_exp", "swiglu_clamp_shexp"):
        if isinstance(keys.get(key), list) and keys[key]:
            keys[key] = keys[key][-1]
    keys |= _llama_cpp_keys(draft) if draft.architecture == "dflash" else _ds4_keys(draft)
    keys |= {"block_count": layers, "hash_layer_count": 0, "attention.compress_ratios": 0, "attention.causal": None}
    keys["dspark.markov_rank"] = tensors["markov_w1.weight"].shape[-1]
    metadata = {"general.architecture": "deepseek4"} | {f"deepseek4.{key}": value for key, value in keys.items()}
    reader = HeaderReader(replace(draft, metadata=metadata, tensors=tensors), ROLE)
    reader.require(keys.get("sample_from_anchor", True), "its block's first row guesses nothing")
    return reader


def _our_name(name: str) -> str:
    match = _DS4_NAME.fullmatch(name)
    return (_OUTSIDE_LAYERS.get(match[2]) or (f"blk.{match[1]}.{match[2]}" if match[1] else name)) if match else name


def _llama_cpp_keys(draft: ModelFile) -> dict[str, Any]:
    keys = _keys_under(draft, "dflash.")
    return keys | {
        "dspark.block_size": keys.get("block_size"),
        "dspark.noise_token_id": draft.metadata.get("tokenizer.ggml.mask_token_id"),
        "dspark.target_layers": keys.get("target_layers"),
    }


def _ds4_keys(draft: ModelFile) -> dict[str, Any]:
    """ds4 names the layers whose output is read, and llama.cpp those whose input is."""
    keys = _keys_under(draft, "deepseek4.dspark.") | _keys_under(draft, "dspark.")
    layers = keys.get("target_layer_ids", keys.get("target_layers"))
    if isinstance(layers, list):
        keys["target_layers"] = [layer + 1 if isinstance(layer, int) else layer for layer in layers]
    return {f"dspark.{key}": value for key, value in keys.items()}


def _keys_under(file: ModelFile, prefix: str) -> dict[str, Any]:
    return {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
