"""Routed experts on CUDA: their slots in VRAM, and the launches of one layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cuda.launches.launcher import Argument, Launcher, divide_up, instance, threads_for_row
from ds4serve.devices.cuda.launches.matmul import GEMV_JOB, NO_BATCH, WGMMA_JOB, Batch, MatmulLauncher
from ds4serve.devices.cuda.launches.prefetch import MOST_PREFETCH_ROWS, Prefetcher
from ds4serve.devices.cuda.launches.route import RouterLaunches
from ds4serve.devices.cuda.launches.scratch import Scratch
from ds4serve.devices.cuda.layouts import RowRun, packed_bytes, padded, runs_of
from ds4serve.devices.cuda.weights.fetch import Ahead, ExpertSource, FetchDemand, Prefetch
from ds4serve.devices.expert_cache import VICTIMS, ExpertCache, ExpertTensors, model_layers
from ds4serve.devices.ops.dense import Norm
from ds4serve.devices.ops.moe import Experts, Route

MOST_ROWS_BESIDE = 32  # up to here the shared expert runs on a branch, unless that would often delay a fetch
MOST_GEMV_PAIRS = 6  # for each expert, on average
FEWEST_ROWS_AHEAD = 256  # fewer need too few of a layer's experts
_NO_BIASES = (None, None, None, 0.0, 0)


@dataclass(frozen=True)
class LayerSlots:
    tensors: ExpertTensors
    source: ExpertSource
    gate_up: tuple[RowRun, ...]
    down: RowRun
    pool_number: int
    pool: Buffer  # [slots, slot_bytes]
    staging: Buffer | None  # the same; None if the pool has a slot for every expert

    @classmethod
    def of(
        cls, source: ExpertSource, tensors: ExpertTensors, number: int, pool: Buffer, staging: Buffer | None
    ) -> "LayerSlots":
        (down,) = runs_of((tensors.down,), packed_bytes(tensors.parts[:2]))
        return cls(tensors, source, runs_of(tensors.parts[:2]), down, number, pool, staging)


@dataclass
class Lookahead:
    """Stages a layer's likely misses while the ops before its router run."""

    stop: Buffer
    marks: Buffer
    turns: int = 0
    running: Ahead | None = None

    def start(self, launch: Launcher, cache: "CudaExpertCache", layer: int) -> None:
        place, table = cache.places[layer], cache.table
        if place.staging is not None and len(place.staging) >= place.tensors.count:
            self.turns += 1
            self.running = ahead = Ahead(layer, self.turns, place.staging, self.stop, self.marks)
            scores, slot_of = table.scores[layer:], table.slot_of[layer:]
            launch.driver.branch(lambda: place.source.fetch_ahead(scores, slot_of, ahead), link=True)

    def take(self, layer: int) -> Ahead | None:
        """The layer's own fetch follows it on the branch, so joining that joins both."""
        ahead, self.running = self.running, None
        return ahead if ahead and ahead.layer == layer else None


@dataclass(frozen=True, eq=False)
class CudaExpertCache(ExpertCache):
    places: Sequence[LayerSlots]
    complete: set[int]  # layers that were preloaded whole into a pool that never evicts: they can't miss
    lookahead: Lookahead
    check_files: Callable[[], None]
    prefetcher: Prefetcher | None

    @property
    def seldom_misses(self) -> bool:
        return sum(self.slots) >= 0.75 * len(self.layers) * self.layers[0].count

    def check(self) -> None:
        self.check_files()


@dataclass(frozen=True)
class MlpScratch:
    wide: Buffer  # gate and up
    hidden: Buffer
    scales: Buffer
    out: Buffer  # takes the place of `wide`, unless one kernel reads that and writes this

    @classmethod
    def take(cls, scratch: Scratch, rows: int, width: int, hidden: int, apart: bool = False) -> "MlpScratch":
        wide = scratch.take(rows, max(2 * hidden, width))
        return cls(
            wide, scratch.operand(rows, hidden), scratch.take(rows), scratch.take(rows, width) if apart else wide
        )


def take_fetches(scratch: Scratch, experts: int) -> tuple[Buffer, Buffer]:
    """Their number, and (slot's address, expert) for each."""
    return scratch.take(1, dtype=np.int32), scratch.take(experts, 2, dtype=np.int64)


class ExpertLayer:
    """One `Experts` op. docs/cuda.md draws its branches."""

    def __init__(self, launch: Launcher, matmul: MatmulLauncher, scratch: Scratch, op: Experts) -> None:
        cache, layer, routing = op.cache, op.layer, op.routing
        assert isinstance(cache, CudaExpertCache)
        self._launch, self._matmul, self._scratch, self._op = launch, matmul, scratch, op
        self._cache, self._layer, self._place, self._routing = cache, layer, cache.places[layer], routing
        self._experts, self._width, self._hidden = self._place.tensors.down.shape
        self._rows, self._used = routing.experts.shape
        self._pairs = self._rows * self._used
        self._job_size = GEMV_JOB if self._pairs <= MOST_GEMV_PAIRS * self._experts else matmul.gemm_job

    def run(
        self, router: RouterLaunches | None = None, norm: Norm | None = None, next_route: Route | None = None
    ) -> None:
        """For one row, the `router`'s choice can be fused with the look-up, and the next `norm` with the sum.

        With `next_route`, which is the next layer's on this one's input, that layer's likeliest miss is prefetched.
        """
        cache, shared, complete = self._cache, self._op.shared, self._layer in self._cache.complete
        branch, following = self._launch.driver.branch, self._layer + 1
        hits, misses = self._take_batch(), self._take_batch()
        fetches = take_fetches(self._scratch, self._experts)
        routed = MlpScratch.take(self._scratch, self._pairs, self._width, self._hidden, apart=self._rows == 1)
        tokens = self._matmul.input_for(self._job_size, self._op.x)
        of_shared = MlpScratch.take(self._scratch, self._rows, self._width, shared.down.shape[1]) if shared else None
        ahead, demand = cache.lookahead.take(self._layer), self._demand()
        may_guess = self._op.reads_ahead and self._rows <= MOST_PREFETCH_ROWS and following not in cache.complete
        prefetcher = cache.prefetcher if may_guess and next_route else None
        beside = shared and (self._rows == 1 or (cache.seldom_misses and self._rows <= MOST_ROWS_BESIDE))
        # One expert takes about as long as all of a lone row's, so nothing is gained by computing its hits first.
        apart = self._rows > 1 and not complete

        join_shared = branch(lambda: self._compute_shared(of_shared)) if beside else None
        self._look_up(hits, misses if apart else None, fetches, ahead, router, demand.prefetch)
        join_fetch = branch(lambda: self._place.source.fetch(fetches, ahead, demand), link=True) if apart else None
        if prefetcher and next_route:
            prefetcher.guess(following, next_route)
        if not (apart or complete):
            if demand.prefetch:
                demand.prefetch.join()
            self._place.source.fetch(fetches, ahead, demand)
        if prefetcher and self._rows == 1:
            prefetcher.copy(following, cache.places[following].source)
        if not beside:
            self._compute_shared(of_shared)
        self._compute(hits, tokens, routed, few=False)
        if join_fetch:
            join_fetch()
            self._compute(misses, tokens, routed, few=True)
        if prefetcher and self._rows > 1:  # not before, since the experts of several rows need every SM whole
            prefetcher.copy(following, cache.places[following].source)
        if join_shared:
            join_shared()
        if demand.reads_ahead and following < model_layers(cache.layers):
            cache.lookahead.start(self._launch, cache, following)
        self._combine(routed, of_shared, norm)

    def _demand(self) -> FetchDemand:
        # A graph would freeze the look-ahead's turn, and trust the marks of its last replay.
        reads_ahead = self._op.reads_ahead and self._rows >= FEWEST_ROWS_AHEAD and not self._launch.recording
        prefetcher = self._cache.prefetcher
        return FetchDemand(self._routing.experts, reads_ahead, prefetcher.take(self._layer) if prefetcher else None)

    def _compute_shared(self, scratch: MlpScratch | None) -> None:
        if (shared := self._op.shared) and scratch:
            self._matmul.dense(shared.gate_up, self._op.x, scratch.wide)
            self._swiglu(scratch, shared.limit, None)
            self._matmul.dense(shared.down, scratch.hidden, scratch.out)

    def _take_batch(self) -> Batch:
        take = self._scratch.take
        jobs = take(self._experts + self._pairs // GEMV_JOB, 2, dtype=np.int64)
        return take(4, dtype=np.int32), jobs, take(self._pairs, dtype=np.int32)

    def _look_up(
        self,
        hits: Batch,
        misses: Batch | None,
        fetches: tuple[Buffer, Buffer],
        ahead: Ahead | None,
        router: RouterLaunches | None,
        prefetch: Prefetch | None,
    ) -> None:
        place, table, own = self._place, self._cache.table, slice(self._place.pool_number, None)
        of_pool = (table.victims[own], table.cursors[own])
        parts = (
            table.scores,
            *of_pool,
            table.uses,
            table.counts,
            table.slot_of,
            table.filled[own],
            place.source.vacant,
        )
        stop, turn = (ahead.stop, ahead.turn) if ahead else (None, 0)
        job_size = 1 if self._rows == 1 else self._job_size  # a table may list an expert twice for a token
        scalars = (self._rows, self._layer, len(place.pool), job_size, turn, place.source.blocks)
        look_up = (
            parts,
            place.pool,
            place.staging,
            hits,
            misses or NO_BATCH,
            *fetches,
            stop,
            prefetch.guess if prefetch else None,
            *scalars,
        )
        kind = instance("LookUp", self._experts, self._used, VICTIMS)
        threads = min(32 * divide_up(max(self._experts, self._pairs), 32), 1024)
        if router:
            kernel = instance("choose_and_look_up", router.choice_type, kind)
            self._launch("one_row", kernel, (1,), threads, router.choice, look_up)
        else:
            self._launch("experts", instance("look_up", kind), (1,), threads, look_up, self._routing.experts)

    def _compute(self, batch: Batch, x: Buffer, scratch: MlpScratch, few: bool) -> None:
        place, limit = self._place, self._op.limit
        most_jobs = min(self._pairs, self._experts + self._pairs // self._job_size)
        for run in place.gate_up:
            if self._rows == 1:
                self._matmul.of_row(run, batch, x, scratch.wide)
            else:
                self._matmul.routed(run, batch, most_jobs, self._job_size, self._used, x, scratch.wide, few)
        if self._rows == 1:
            self._matmul.of_row(place.down, batch, x, scratch.out, self._activation(scratch, limit, True))
        else:
            self._swiglu(scratch, limit, batch)
            self._matmul.routed(place.down, batch, most_jobs, self._job_size, 1, scratch.hidden, scratch.out, few)

    def _activation(self, scratch: MlpScratch, limit: float, routed: bool) -> tuple[str, Argument]:
        """The type and the struct of a `Swiglu`."""
        own = self._op.biased if routed else None
        biases = (own.gate, own.up, self._routing.experts, float(own.sharpness), self._used) if own else _NO_BIASES
        kind = instance("Swiglu", scratch.hidden.shape[1], bool(own))
        return kind, (scratch.wide, scratch.scales, biases, float(limit))

    def _swiglu(self, scratch: MlpScratch, limit: float, batch: Batch | None) -> None:
        (rows, width), (kind, activation) = scratch.hidden.shape, self._activation(scratch, limit, batch is not None)
        threads = threads_for_row(padded(width), most=256)
        kernel = instance("swiglu", kind, threads, batch is not None and self._job_size == WGMMA_JOB)
        self._launch("experts", kernel, (rows,), threads, activation, batch or NO_BATCH, scratch.hidden)

    def _combine(self, routed: MlpScratch, shared: MlpScratch | None, norm: Norm | None) -> None:
        op, routing, of_shared = self._op, self._routing, (shared.out, shared.scales) if shared else (None, None)
        views = (routing.experts, routing.weights, routed.out, routed.scales, *of_shared, routing.shared_weight)
        kind = instance("Combine", self._width, self._used, op.add, bool(op.biased))
        combine = (*views, op.biased.down if op.biased else None, op.out, float(op.scale))
        if norm:
            threads, arguments = threads_for_row(self._width), (norm.norm.weight, norm.out, norm.exact)
            kernel = instance("combine_and_norm", kind, threads)
            self._launch("one_row", kernel, (self._rows,), threads, combine, *arguments, float(norm.norm.epsilon))
        else:
            self._launch("experts", instance("combine", kind), (self._rows, divide_up(self._width, 512)), 128, combine)
