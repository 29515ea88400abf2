"""Prefetching in decode: the launches of `prefetch.cu`, and the memory that they share with a layer's fetch."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cuda.launches.launcher import Argument, Launcher, divide_up, instance, threads_for_row
from ds4serve.devices.cuda.launches.route import DOTS_CHUNK, RouterLaunches
from ds4serve.devices.cuda.launches.scratch import Scratch
from ds4serve.devices.cuda.weights.fetch import ExpertSource, Prefetch
from ds4serve.devices.expert_cache import CacheTable, ExpertTensors
from ds4serve.devices.ops.moe import Route, Routing

MOST_PREFETCH_ROWS = 32  # a longer step keeps the link busy with misses, or has none


class Prefetcher:
    """Each layer `guess`es and `copy`s for the next, which `take`s that over. All of it runs on the link's branch."""

    def __init__(self, launch: Launcher, memory: Buffer, layers: Sequence[ExpertTensors], table: CacheTable) -> None:
        """`memory` is one row of `nbytes`. A guess outlasts its op, so it can't use the ops' scratch."""
        self._launch, self._table = launch, table
        own = Scratch(range(memory.address, memory.address + memory.row_bytes))
        self.spare, sums, self._chosen, self._weights, self._guesses, self._credit = _take_fields(own, layers)
        self._sums = range(sums.address, self._chosen.address)  # each guess takes its own shape from this
        self._join: Callable[[], None] | None = None

    @staticmethod
    def nbytes(layers: Sequence[ExpertTensors]) -> int:
        measured = Scratch(range(1 << 62))
        _take_fields(measured, layers)
        return measured.used_bytes

    def guess(self, layer: int, route: Route) -> None:
        """`route` has that layer's router, and the input of the layer before it."""
        (rows, used), count = route.routing.experts.shape, len(route.router.weights)
        chosen, weights, threads = (
            self._chosen[:rows].columns(0, used),
            self._weights[:rows],
            threads_for_row(4 * count),
        )
        routing = Routing(chosen, weights.columns(0, used), weights.columns(count, count + 1))
        router = RouterLaunches(self._launch, Scratch(self._sums), replace(route, routing=routing))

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


def _take_fields(memory: Scratch, layers: Sequence[ExpertTensors]) -> list[Buffer]:
    experts, _, width = layers[0].gate.shape
    return [
        memory.take(max(layer.expert_bytes for layer in layers) + 3 * 256, dtype=np.uint8),  # `Spare` in prefetch.cuh
        memory.take(MOST_PREFETCH_ROWS, divide_up(width, DOTS_CHUNK), experts + 1),
        memory.take(MOST_PREFETCH_ROWS, experts, dtype=np.int32),
        memory.take(MOST_PREFETCH_ROWS, experts + 1),
        memory.take(len(layers), 3, dtype=np.int32),  # `Guess` in jobs.cuh
        memory.take(1, dtype=np.int32),
    ]
