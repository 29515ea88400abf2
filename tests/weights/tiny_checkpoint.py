"""A Granite MoE folder as transformers saves it, with random weights."""

import json

import numpy as np
from safetensors.numpy import save_file

from ds4serve.weights.vocabulary import byte_tokens

CONFIG = {
    "model_type": "granitemoe",
    "vocab_size": 263,
    "hidden_size": 128,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
    "max_position_embeddings": 512,
    "rope_theta": 1500000.0,
    "rope_scaling": None,
    "attention_multiplier": 0.015625,
    "embedding_multiplier": 12,
    "residual_multiplier": 0.25,
    "logits_scaling": 6.0,
    "tie_word_embeddings": True,
}
TOKENIZER = {
    "normalizer": None,
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
    "model": {
        "type": "BPE",
        "vocab": {token: index for index, token in enumerate(["<|end_of_text|>", *byte_tokens(), "Ġa", "Ġab"])},
        "merges": [["Ġ", "a"], ["Ġa", "b"]],
    },
    "added_tokens": [
        {"id": 0, "content": "<|end_of_text|>", "special": True},
        {"id": 259, "content": "<|start_of_role|>", "special": True},
        {"id": 260, "content": "<think>", "special": False},
    ],
}
TOKENIZER_CONFIG = {"eos_token": {"content": "<|end_of_text|>"}, "chat_template": "{{ messages[0].content }}"}


def random_weights():
    shapes = {"model.embed_tokens": (263, 128), "model.norm": (128,)}
    in_each_layer = {
        "input_layernorm": (128,),
        "post_attention_layernorm": (128,),
        "self_attn.q_proj": (128, 128),
        "self_attn.k_proj": (64, 128),
        "self_attn.v_proj": (64, 128),
        "self_attn.o_proj": (128, 128),
        "block_sparse_moe.router.layer": (4, 128),
        "block_sparse_moe.input_linear": (4, 64, 128),
        "block_sparse_moe.output_linear": (4, 128, 32),
    }
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in in_each_layer.items()}
    rng = np.random.default_rng(0)
    return {f"{name}.weight": rng.standard_normal(shape).astype(np.float16) for name, shape in shapes.items()}


def write_checkpoint(folder, weights=None, shards=1, **config):
    folder.mkdir(exist_ok=True)
    weights = weights or random_weights()
    documents = {"config": CONFIG | config, "tokenizer": TOKENIZER, "tokenizer_config": TOKENIZER_CONFIG}
    files = dict.fromkeys(weights, "model.safetensors")
    if shards > 1:
        files = {name: f"model-{index % shards}.safetensors" for index, name in enumerate(weights)}
        documents["model.safetensors.index"] = {"weight_map": files}
    for file in set(files.values()):
        save_file({name: weights[name] for name in weights if files[name] == file}, folder / file, {"format": "pt"})
    for name, document in documents.items():
        (folder / f"{name}.json").write_text(json.dumps(document))
    return folder
