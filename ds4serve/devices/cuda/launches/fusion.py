"""Neighbours in a step's list of ops that can share kernels.

A recorded step is seen whole. An eager one comes op by op, except that latent attention comes with its matmul.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise

from ds4serve.devices.ops.attention import Attention, KvCache, RopeStore
from ds4serve.devices.ops.base import Op
from ds4serve.devices.ops.dense import Matmul, Norm
from ds4serve.devices.ops.latent import LatentAttention
from ds4serve.devices.ops.moe import Experts, Route

MOST_SPLIT_ROWS = 16  # so few rows can't fill a GPU, unless each span of their attention gets its own block


@dataclass(frozen=True)
class FusedAttention(Op):
    """For sequences of one row each. It leaves the queries in `qkv` as they were."""

    store: RopeStore
    attention: Attention


@dataclass(frozen=True)
class FusedLatent(Op):
    """Attention, and the matmul of its result. That result may be left in an order which only the matmul knows."""

    attention: LatentAttention
    matmul: Matmul


@dataclass(frozen=True)
class FusedMoe(Op):
    """A MoE layer and, for one row, the norms on either side, if they are plain. Those kernels are in `one_row.cu`."""

    route: Route
    experts: Experts
    before: Norm | None = None
    after: Norm | None = None
    next_route: Route | None = None  # that of the cache's next layer, if the step goes on to it


def fuse(ops: Iterable[Op]) -> list[Op]:
    fused: list[Op] = []
    stored: list[KvCache] = []
    for op in ops:
        match fused[-2:], op:
            case [*_, RopeStore() as store], Attention() if _decodes(store, op) and stored.count(op.cache) == 1:
                fused[-1] = FusedAttention(store, op)
            case [*_, LatentAttention() as attention], Matmul() if op.x == attention.out:
                fused[-1] = FusedLatent(attention, op)
            case [Norm() as norm, Route() as route], Experts() if (
                len(op.x) == 1 and route.routing == op.routing and norm.exact == route.x
            ):
                fused[-2:] = [FusedMoe(route, op, before=norm)]
            case [*_, Route() as route], Experts() if route.routing == op.routing:
                fused[-1] = FusedMoe(route, op)
            case [*_, FusedMoe(after=None) as moe], Norm() if len(op.x) == 1 and op.x == moe.experts.out:
                fused[-1] = replace(moe, after=op)
            case _:
                fused.append(op)
        if isinstance(op, RopeStore):
            stored.append(op.cache)
    for (at, moe), (_, later) in pairwise([(at, op) for at, op in enumerate(fused) if isinstance(op, FusedMoe)]):
        if later.experts.layer == moe.experts.layer + 1 and later.route.rows == moe.route.rows:
            fused[at] = replace(moe, next_route=later.route)
    return fused


def _decodes(store: RopeStore, op: Attention) -> bool:
    belong_together = (store.cache, store.rows, store.qkv.address) == (op.cache, op.rows, op.queries.address)
    return belong_together and op.rows.one_each and op.rows.count <= MOST_SPLIT_ROWS and op.chosen is None
