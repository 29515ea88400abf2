"""Granite MoE (`granitemoe`): grouped-query attention and softmax-routed experts, with four fixed multipliers."""

import math
from dataclasses import dataclass

import numpy as np

from ds4serve.devices.arguments import KvCache, Matrix, Norm, Router, Routing, Rows
from ds4serve.devices.buffers import Buffer
from ds4serve.devices.device import Dimensions
from ds4serve.devices.experts import ExpertCache
from ds4serve.devices.ops import Ops
from ds4serve.models.header import MOST_EXPERTS, MOST_LAYERS, Header
from ds4serve.models.model import Room
from ds4serve.weights.tensor import Tensor


class Granite:
    page_tokens = 64

    def __init__(self, header: Header) -> None:
        self.layer_count = header.integer("block_count", most=MOST_LAYERS)
        self.context = header.integer("context_length")
        width = header.integer("embedding_length")
        heads = header.integer("attention.head_count")
        self.kv_heads = header.integer("attention.head_count_kv", heads)
        experts = header.integer("expert_count", most=MOST_EXPERTS)
        used = header.integer("expert_used_count", most=32)
        expert_width = header.integer("feed_forward_length")
        self.epsilon = header.number("attention.layer_norm_rms_epsilon")
        self.rope_base = header.number("rope.freq_base", 10000.0)
        self.embedding_scale = header.number("embedding_scale")
        self.residual_scale = header.number("residual_scale")
        self.attention_scale = header.number("attention.scale")
        self.logit_divisor = header.number("logit_scale")
        header.check()

        head_dim, vocabulary = width // heads, header.rows_of("token_embd.weight")
        self.dimensions = Dimensions(vocabulary, width, width, heads, head_dim, experts, used, expert_width)
        header.require(head_dim in (32, 64, 128) and width == heads * head_dim, "heads must be 32, 64 or 128 wide")
        header.require(heads % self.kv_heads == 0, "the KV heads must divide the heads")
        header.require(used <= experts, "more experts are used than there are")
        header.require(expert_width % 32 == 0, "the experts' width must be a multiple of 32")
        header.require(not header.has("blk.0.ffn_up_shexp.weight"), "a shared expert isn't supported")

        self.tensors: dict[str, Tensor] = {}
        head = "output" if header.has("output.weight") else "token_embd"
        self.tensors["token_embd"] = header.tensor("token_embd.weight", vocabulary, width)
        self.tensors["output"] = header.tensor(f"{head}.weight", vocabulary, width)
        self.tensors["output_norm"] = header.tensor("output_norm.weight", width)
        shapes = {
            "attn_norm": (width,),
            "attn_q": (width, width),
            "attn_k": (self.kv_heads * head_dim, width),
            "attn_v": (self.kv_heads * head_dim, width),
            "attn_output": (width, width),
            "ffn_norm": (width,),
            "ffn_gate_inp": (experts, width),
        }
        for i in range(self.layer_count):
            for name, shape in shapes.items():
                self.tensors[f"blk.{i}.{name}"] = header.tensor(f"blk.{i}.{name}.weight", *shape)
        self.experts = [header.experts(f"blk.{i}", experts, width, expert_width) for i in range(self.layer_count)]
        header.check()

    def build(self, room: Room) -> "GraniteModel":
        return GraniteModel(self, room)


@dataclass(frozen=True)
class Layer:
    attn_norm: Norm
    attn_qkv: Matrix
    cache: KvCache
    attn_output: Matrix
    ffn_norm: Norm
    router: Router


class GraniteModel:
    def __init__(self, config: Granite, room: Room) -> None:
        self.config, size, memory, tensors = config, config.dimensions, room.memory, config.tensors

        def norm(name: str) -> Norm:
            return Norm(memory.constant(tensors[name]), config.epsilon)

        def layer(block: str) -> Layer:
            page = (config.kv_heads, config.page_tokens, size.head_dim)
            return Layer(
                norm(f"{block}.attn_norm"),
                memory.matrix(*(tensors[f"{block}.attn_{part}"] for part in "qkv")),
                KvCache(room.pages.field(page, memory.cache_dtype), room.pages.field(page, memory.cache_dtype)),
                memory.matrix(tensors[f"{block}.attn_output"]),
                norm(f"{block}.ffn_norm"),
                Router(memory.constant(tensors[f"{block}.ffn_gate_inp"]), "softmax"),
            )

        self.token_embd = memory.table(tensors["token_embd"])
        self.layers = [layer(f"blk.{i}") for i in range(config.layer_count)]
        self.output_norm = norm("output_norm")
        self.output = memory.matrix(tensors["output"])
        exponents = -np.arange(0, size.head_dim, 2) / size.head_dim
        self.frequencies = memory.constant((config.rope_base**exponents).astype(np.float32))

        self.residual = memory.buffer((room.rows, size.width))
        self.x = memory.operand(room.rows, size.width)
        self.exact_x = memory.buffer((room.rows, size.width))
        self.qkv = memory.buffer((room.rows, self.layers[0].attn_qkv.rows))
        self.attended = memory.operand(room.rows, size.width)
        choices = (room.rows, size.experts_used)
        self.routing = Routing(memory.buffer(choices, np.int32), memory.buffer(choices))
        self.picked = memory.operand(room.logit_rows, size.width)
        self.picked_logits = memory.buffer((room.logit_rows, size.vocabulary))

    def forward(self, ops: Ops, experts: ExpertCache, rows: Rows) -> None:
        config, n = self.config, len(rows)
        residual, x, exact_x = self.residual[:n], self.x[:n], self.exact_x[:n]
        qkv, attended, routing = self.qkv[:n], self.attended[:n], self.routing[:n]
        queries = qkv.columns(0, config.dimensions.width)

        ops.embed(self.token_embd, rows.tokens, residual, config.embedding_scale)
        for i, layer in enumerate(self.layers):
            ops.norm(residual, layer.attn_norm, x)
            ops.matmul(layer.attn_qkv, x, qkv)
            ops.rope_store(qkv, self.frequencies, layer.cache, rows)
            ops.attention(queries, layer.cache, config.attention_scale, attended, rows)
            ops.matmul(layer.attn_output, attended, residual, config.residual_scale, add=True)

            ops.norm(residual, layer.ffn_norm, x, exact_x)
            ops.route(layer.router, exact_x, routing, rows)
            ops.experts(experts, i, routing, x, residual, math.inf, scale=config.residual_scale, add=True)
        ops.norm(residual, self.output_norm, x)

    def logits(self, ops: Ops, picks: Buffer) -> Buffer:
        picked, logits = self.picked[: len(picks)], self.picked_logits[: len(picks)]
        ops.gather(self.x, picks, picked)
        ops.matmul(self.output, picked, logits, 1 / self.config.logit_divisor)
        return logits
