"""What the expert cache has done, for each of its tiers. Any thread may read it."""

from dataclasses import replace
from typing import get_args

import numpy as np

from ds4serve.devices.backends import Backend
from ds4serve.devices.expert_cache import Lookups
from ds4serve.devices.io.streaming import Reads
from ds4serve.engine.stats import ExpertCounts, ExpertMap, ExpertSlots, Phase, Tier
from ds4serve.experts.hints import EvictionHints


class ExpertTally:
    def __init__(self, hints: EvictionHints, backend: Backend) -> None:
        self._hints = hints
        self._top: Tier = "vram" if backend.discrete else "ram"
        self._tiers = {self._top: hints.top}
        if hints.below:
            self._tiers["ram"] = hints.below
        self._counts = {(tier, phase): ExpertCounts(tier, phase) for tier in self._tiers for phase in get_args(Phase)}

    def add(self, phase: Phase, lookups: Lookups, reads: Reads | None) -> None:
        """The disk's bytes and stalls belong to the lowest tier."""
        if reads and reads.in_ram:
            self._add(self._top, phase, lookups, None)
            self._add("ram", phase, reads.in_ram, reads)
        else:
            self._add(self._top, phase, lookups, reads)

    def counts(self) -> tuple[ExpertCounts, ...]:
        """The fastest tier first."""
        return tuple(self._counts.values())

    def slots(self) -> tuple[ExpertSlots, ...]:
        return tuple(
            ExpertSlots(name, int(np.count_nonzero(tier.resident)), sum(tier.cache.slots))
            for name, tier in self._tiers.items()
        )

    def map(self) -> ExpertMap:
        in_vram, in_ram = (self._tiers.get(name) for name in get_args(Tier))
        places = np.ones(self._hints.uses.shape, np.uint8)  # a pinned file holds them all
        if in_ram:
            places[~in_ram.resident] = 0
        if in_vram:
            places[in_vram.resident] = 2
        return ExpertMap(places, self._hints.uses.copy())

    def _add(self, tier: Tier, phase: Phase, lookups: Lookups, reads: Reads | None) -> None:
        old, missed_bytes = self._counts[tier, phase], lookups.misses * self._tiers[tier].miss_bytes
        self._counts[tier, phase] = replace(
            old,
            hits=old.hits + lookups.hits,
            misses=old.misses + lookups.misses,
            evictions=old.evictions + lookups.evictions,
            missed_bytes=old.missed_bytes + missed_bytes,
            read_bytes=old.read_bytes + (reads.nbytes if reads else missed_bytes),
            stalled_seconds=old.stalled_seconds + (reads.stalled_seconds if reads else 0),
            prefetches=old.prefetches + lookups.prefetches,
            prefetches_used=old.prefetches_used + lookups.prefetches_used,
        )
