"""The host's side of the expert cache's tables: hints before each step, and the report after it."""

from collections.abc import Callable, Sequence
from functools import cache as once
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.device import Device
from ds4serve.devices.expert_cache import VICTIMS, ExpertCache, Lookups, TableOwner, pools_of
from ds4serve.devices.io.streaming import Reads, StreamedCache, TieredCache
from ds4serve.experts.policy import NEWCOMER_USES, Policy, Scores


class TierTable:
    """One tier's cache table: the hints to write to it, and which experts it last reported as resident."""

    def __init__(self, owner: TableOwner, cache: ExpertCache) -> None:
        self._owner, self.cache, self._table = owner, cache, cache.table
        pools, experts = pools_of(cache.layers), cache.layers[0].count
        partial = [pool for pool, slots in enumerate(cache.slots) if slots < pools.count(pool) * experts]
        self.contested = [pool for pool in partial if cache.slots[pool]]
        sizes = [layer.expert_bytes for layer, pool in zip(cache.layers, pools, strict=True) if pool in partial]
        self.miss_bytes = sum(sizes) // max(len(sizes), 1)
        self.resident = np.zeros((len(pools), experts), bool)  # replaced after each step, so any thread may read it

        self._hints = np.zeros(self._table.hints.shape, np.uint8)
        self._scores = _view(self._hints, self._table.hints, self._table.scores)
        self._victims = _view(self._hints, self._table.hints, self._table.victims)
        self._victims[:] = -1

    def preload(self, favourites: Sequence[Sequence[int]]) -> None:
        for layer, experts in enumerate(favourites):
            if experts:
                self._owner.preload(self.cache, layer, experts)

    def write_hints(self, may_evict: bool) -> None:
        hints = self._hints
        if not may_evict:
            hints = hints.copy()
            _view(hints, self._table.hints, self._table.victims)[:] = -1
        self._owner.write(self._table.hints, hints)

    def ask_report(self) -> Callable[[], NDArray[np.uint8]]:
        return self._owner.read_later(self._table.report)

    def take_in(self, report: NDArray[np.uint8]) -> tuple[NDArray[np.int32], Lookups]:
        """The step's uses and look-ups."""
        table = self._table
        self.resident = _view(report, table.report, table.slot_of) >= 0
        counts, prefetches = (_view(report, table.report, part).tolist() for part in (table.counts, table.prefetches))
        return _view(report, table.report, table.uses), Lookups(*counts, *prefetches)

    def post(self, scores: Scores) -> None:
        """Sets the scores, scaled so that the use which has just missed counts as 1, as the device assumes."""
        np.divide(scores, NEWCOMER_USES, out=self._scores)

    def rank(self, policy: Policy, scores: Scores) -> None:
        self.post(scores)
        for pool in self.contested:
            victims = policy.victims(pool, scores, self.resident, VICTIMS)
            self._victims[pool, : len(victims)] = victims
            self._victims[pool, len(victims) :] = -1


class EvictionHints:
    """One policy for the device's own tier and, if there is one, the tier in RAM below it."""

    def __init__(self, device: Device, cache: ExpertCache, experts_used: int) -> None:
        self.cache, self.top = cache, TierTable(device, cache)
        self.below = TierTable(cache.ram, cache.ram_cache) if isinstance(cache, TieredCache) else None
        self.policy = Policy(pools_of(cache.layers), cache.layers[0].count, experts_used)
        self.contested = bool(self.top.contested or (self.below and self.below.contested))
        self.miss_bytes = self.top.miss_bytes
        self.uses = np.zeros(self.policy.scores.shape, np.int64)  # since the start

    def recall(self, scores: Scores) -> None:
        """Starts from an earlier run's scores."""
        self.policy.recall(scores)
        self.top.post(self.policy.scores)

    def preload(self) -> None:
        """Fills all slots, by score. Any expert is a better guess than an empty slot."""
        self.top.resident = self.policy.favourites(self.policy.scores, self.cache.slots)
        if below := self.below:  # first, so that an expert for both tiers is read once
            below.post(scores := self.policy.scores_below(self.top.resident))
            below.resident = self.policy.favourites(scores, below.cache.slots)
        for tier in filter(None, (self.below, self.top)):
            tier.preload([np.flatnonzero(layer).tolist() for layer in tier.resident])

    def write_hints(self, may_evict: bool) -> None:
        self.top.write_hints(may_evict)
        if self.below:
            self.below.write_hints(may_evict)

    def ask_report(self) -> Callable[[], NDArray[np.uint8]]:
        return self.top.ask_report()

    def end_step(self) -> Callable[[], Reads | None]:
        """The result waits for the step, and may be called again. It gives None where no miss comes from a disk."""
        return once(self.cache.end_step_later()) if isinstance(self.cache, StreamedCache) else lambda: None

    def learn(self, report: NDArray[np.uint8], prefill: Sequence[tuple[int, int]] | None) -> Lookups:
        """Updates the hints from a step's report. `prefill` is as for `Policy.count_prefill`, or None for decode."""
        self.cache.check()
        uses, lookups = self.top.take_in(report)
        if self.below:
            self.below.take_in(self.below.ask_report()())
        self.uses += uses
        if self.contested:
            if prefill is None:
                self.policy.count_decode(uses)
            else:
                self.policy.count_prefill(uses, prefill)
            self.top.rank(self.policy, self.policy.scores)
            if self.below and self.below.contested:
                self.below.rank(self.policy, self.policy.scores_below(self.top.resident))
        return lookups


def _view(copy: NDArray[np.uint8], whole: Buffer, part: Buffer) -> NDArray[Any]:
    """Where `part` lies in a host copy of `whole`."""
    return np.ndarray(part.shape, part.dtype, copy, part.address - whole.address)
