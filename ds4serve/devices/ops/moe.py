"""Mixture of experts: choosing each row's experts, and running them."""

import math
from dataclasses import dataclass
from enum import IntEnum

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.expert_cache import ExpertCache
from ds4serve.devices.ops.base import ANY, INT, Dtype, Op, Rows, aligned_rows, expect, require
from ds4serve.devices.ops.dense import Matrix


class Scoring(IntEnum):
    SOFTMAX = 0  # the weights are a softmax over the chosen logits
    SQRT_SOFTPLUS = 1  # p = sqrt(softplus(logit)), and a weight is scale * p / max(sum of the chosen p, 2^-14)
    SIGMOID = 2  # the same with p = sigmoid(logit)


@dataclass(frozen=True)
class Router:
    weights: Buffer  # [experts, width]
    scoring: Scoring
    scale: float = 1.0
    bias: Buffer | None = None  # [experts]: added to p for the choice only
    by_token: Buffer | None = None  # [vocabulary, used] int32: the choice itself, in a hash-routed layer
    shared_gate: Buffer | None = None  # [width]: the shared expert's weight is sigmoid(shared_gate . x)
    logit_bias: Buffer | None = None  # [experts]: added to the logits, and so to the weights too


@dataclass(frozen=True)
class Routing:
    """Each row's experts, best first and the lowest index first among equals, or as `Router.by_token` lists them."""

    experts: Buffer  # [rows, used] int32; -1 in padding rows
    weights: Buffer  # [rows, used]
    shared_weight: Buffer | None = None  # [rows, 1]; without it, 1

    def check(self, rows: int, experts: int) -> None:
        _, used = expect("the routing's experts", self.experts, rows, ANY, dtype=INT)
        expect("the routing's weights", self.weights, rows, used)
        expect("the shared expert's weight", self.shared_weight, rows, 1)
        require(used <= experts, "more experts are used than there are")


@dataclass(frozen=True)
class Mlp:
    """SwiGLU: down(silu(min(gate x, limit)) * clamp(up x, -limit, limit))"""

    gate_up: Matrix  # the gate's rows, then up's
    down: Matrix
    limit: float  # may be infinite


@dataclass(frozen=True)
class BiasedSwiglu:
    """gpt-oss's experts: down(g * sigmoid(sharpness * g) * (u + 1)). Each matrix adds the expert's row of its bias.

    g and u are the gate's and up's results, limited as in an `Mlp`.
    """

    gate: Buffer  # [experts, expert_width]
    up: Buffer  # the same
    down: Buffer  # [experts, width]
    sharpness: float


@dataclass(frozen=True)
class Route(Op):
    """Chooses each row's experts from logits = weights x, all in float32. Choices are valid even if x is NaN."""

    router: Router
    x: Buffer
    routing: Routing
    rows: Rows
    writes = ("routing.experts", "routing.weights", "routing.shared_weight")

    def check(self, cache_dtype: Dtype) -> None:
        n, width = aligned_rows("x", self.x, self.rows.check(), ANY)
        experts, _ = expect("the router's weights", self.router.weights, ANY, width)
        self.routing.check(n, experts)
        expect("the router's bias", self.router.bias, experts)
        expect("the logits' bias", self.router.logit_bias, experts)
        expect("the shared expert's gate", self.router.shared_gate, width)
        gated = self.router.shared_gate is not None
        require(gated == (self.routing.shared_weight is not None), "a shared gate and its weight must come together")
        expect("the router's table", self.router.by_token, ANY, self.routing.experts.shape[1], dtype=INT)

    def weight_bytes(self) -> int:
        return len(self.router.weights) * self.router.weights.row_bytes


@dataclass(frozen=True)
class Experts(Op):
    """y = sum of weight * expert(x) in the routing's order, + its weight * shared(x).

    out = scale * y, or with `add`, += that. Each expert is an `Mlp` with this limit, unless it is `biased`.
    Experts are found, and misses are fetched, as `CacheTable` describes.
    """

    cache: ExpertCache
    layer: int
    routing: Routing
    x: Buffer  # an operand
    out: Buffer
    limit: float
    shared: Mlp | None = None
    scale: float = 1.0
    add: bool = False
    biased: BiasedSwiglu | None = None
    reads_ahead: bool = True  # whether the next layer's likely misses may be fetched already

    def check(self, cache_dtype: Dtype) -> None:
        require(0 <= self.layer < len(self.cache.layers), "the expert cache has no such layer")
        experts, expert_width, width = self.cache.layers[self.layer].gate.shape
        n, _ = expect("x", self.x, ANY, width, operand=True)
        aligned_rows("out", self.out, n, width)
        self.routing.check(n, experts)
        if biased := self.biased:
            aligned_rows("the gate's bias", biased.gate, experts, expert_width)
            aligned_rows("up's bias", biased.up, experts, expert_width)
            aligned_rows("down's bias", biased.down, experts, width)
        if shared := self.shared:
            hidden, parts = shared.down.shape[1], [tensor.shape[0] for tensor in shared.gate_up.tensors]
            fits = (shared.gate_up.shape[1], shared.down.shape[0], len(shared.down.tensors)) == (width, width, 1)
            require(fits and parts in ([hidden, hidden], [2 * hidden]), "the shared expert's matrices must fit x")

    def weight_bytes(self) -> int:
        return self.shared.gate_up.nbytes + self.shared.down.nbytes if self.shared else 0

    def temporary_bytes(self) -> int:
        (_, hidden, width), (rows, used) = self.cache.layers[0].gate.shape, self.routing.experts.shape
        return 4 * rows * (used + bool(self.shared)) * (2 * hidden + width)

    def flops(self) -> int:
        rows, used = self.routing.experts.shape
        shared = math.prod(self.shared.down.shape) if self.shared else 0
        return 6 * rows * (used * math.prod(self.cache.layers[0].gate.shape[1:]) + shared)
