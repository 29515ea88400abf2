"""Prefetching in decode: the launches of `prefetch.cu`, and the memory that they share with a layer's fetch."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from ds4serve.devices.buffers import Arena, Buffer
from ds4serve.devices.cuda.launches.launcher import Argument, Launcher, divide_up, instance, threads_for_row
from ds4serve.devices.cuda.launches.route import DOTS_CHUNK, RouterLaunches
from ds4serve.devices.cuda.weights.fetch import ExpertSource, Prefetch
from ds4serve.devices.expert_cache import CacheTable, ExpertTensors
from ds4serve.devices.ops.moe import Route, Routing

MOST_PREFETCH_ROWS = 32  # a longer step keeps the link busy with misses, or has none


class Prefetcher:
    """Each layer `guess`es and `copy`s for the next, which `take`s that over. All of it runs on the link's branch."""

    def __init__(self, launch: Launcher, memory: Buffer, layers: Sequence[ExpertTensors], table: CacheTable) -> None:
        """`memory` is one row of `nbytes`. A guess outlasts its op, so it can't use the scratch."""
        self._launch, self._table, arena = launch, table, Arena(memory)
        fields = (Buffer.contiguous(arena.field(*each).address, *each) for each in _fields(layers))
        self.spare, self._sums, self._chosen, self._weights, self._guesses, self._credit = fields
        self._join: Callable[[], None] | None = None

    @staticmethod
    def nbytes(layers: Sequence[ExpertTensors]) -> int:
        arena = Arena(Buffer.contiguous(0, (1, 1 << 62), np.uint8))
        for each in _fields(layers):
            arena.field(*each)
        return arena.used_bytes

    def guess(self, layer: int, route: Route) -> None:
        """`route` has that layer's router, and the input of the layer before it."""
        (rows, used), count = route.routing.experts.shape, len(route.router.weights)
        chosen, weights, threads = (
            self._chosen[:rows].columns(0, used),
            self._weights[:rows],
            threads_for_row(4 * count),
        )
        routing = Routing(chosen, weights.columns(0, used), weights.columns(count, count + 1))
        router = RouterLaunches(self._launch, partial(_floats, self._sums), replace(route, routing=routing))

        def work() -> None:
            router.dots()
            router.choose()
            arguments = (chosen, self._table.slot_of[layer:], self._struct(layer), rows)
            self._launch("prefetch", instance("guess_miss", count, used, threads), (1,), threads, *arguments)

        self._launch.driver.branch(work, link=True)

    def copy(self, layer: int, source: ExpertSource) -> None:
        self._join = self._launch.driver.branch(lambda: source.copy_guess(self._struct(layer)), link=True)

    def take(self, layer: int) -> Prefetch | None:
        join, self._join = self._join, None
        return Prefetch(self._guesses[layer:], self._struct(layer), join) if join else None

    def _struct(self, layer: int) -> Argument:
        return self._guesses[layer:], self.spare, self._credit, self._table.prefetches


def _floats(memory: Buffer, *shape: int) -> Buffer:
    return Buffer.contiguous(memory.address, shape, np.float32)


def _fields(layers: Sequence[ExpertTensors]) -> list[tuple[tuple[int, ...], type]]:
    experts, _, width = layers[0].gate.shape
    return [
        ((max(layer.expert_bytes for layer in layers) + 3 * 256,), np.uint8),  # `Spare` in prefetch.cuh
        ((MOST_PREFETCH_ROWS, divide_up(width, DOTS_CHUNK) * (experts + 1)), np.float32),
        ((MOST_PREFETCH_ROWS, experts), np.int32),
        ((MOST_PREFETCH_ROWS, experts + 1), np.float32),
        ((len(layers), 3), np.int32),  # `Guess` in jobs.cuh
        ((1,), np.int32),
    ]
