"""The host's side of the expert cache's board: advice before each step, and the report after it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.device import Device
from ds4serve.devices.experts import VICTIMS, ExpertCache, pools_of
from ds4serve.devices.streaming import Reads, StreamedCache
from ds4serve.experts.policy import Policy


class Lookups(NamedTuple):
    hits: int
    misses: int
    evictions: int


class Advisor:
    def __init__(self, device: Device, cache: ExpertCache, experts_used: int) -> None:
        self.cache = cache
        self._device, self._board = device, cache.board
        self._pools, experts = pools_of(cache.layers), cache.layers[0].count
        self.policy = Policy(self._pools, experts, experts_used)
        partial = [pool for pool, slots in enumerate(cache.slots) if slots < self._pools.count(pool) * experts]
        self.contested = [pool for pool in partial if cache.slots[pool]]
        sizes = [layer.expert_bytes for layer, pool in zip(cache.layers, self._pools, strict=True) if pool in partial]
        self.miss_bytes = sum(sizes) // max(len(sizes), 1)

        self._advice = np.zeros(self._board.advice.shape, np.uint8)
        self._scores = _view(self._advice, self._board.advice, self._board.scores)
        self._victims = _view(self._advice, self._board.advice, self._board.victims)
        self._victims[:] = -1
        self.slots_used = 0

    def recall(self, scores: NDArray[np.float32]) -> None:
        """Starts from an earlier run's scores."""
        self.policy.recall(scores)
        self._scores[:] = self.policy.scores

    def preload(self) -> None:
        """Fills all slots, by score. Any expert is a better guess than an empty slot."""
        for layer, experts in enumerate(self.policy.favourites(self.cache.slots)):
            if experts:
                self._device.preload(self.cache, layer, experts)
            self.slots_used += len(experts)

    def advise(self, may_evict: bool) -> None:
        advice = self._advice
        if not may_evict:
            advice = advice.copy()
            _view(advice, self._board.advice, self._board.victims)[:] = -1
        self._device.write(self._board.advice, advice)

    def ask_report(self) -> Callable[[], NDArray[np.uint8]]:
        return self._device.read_later(self._board.report)

    def end_step(self) -> Reads | None:
        """None where misses don't come from a disk."""
        return self.cache.end_step() if isinstance(self.cache, StreamedCache) else None

    def learn(self, report: NDArray[np.uint8], prefill: Sequence[tuple[int, int]] | None) -> Lookups:
        """Updates the advice from a step's report. `prefill` is as for `Policy.count_prefill`, or None for decode."""
        board = self._board
        uses, slot_of = _view(report, board.report, board.uses), _view(report, board.report, board.slot_of)
        self.slots_used = int(np.count_nonzero(slot_of >= 0))
        if self.contested:
            if prefill is None:
                self.policy.count_decode(uses)
            else:
                self.policy.count_prefill(uses, prefill)
            self._scores[:] = self.policy.scores
            for pool in self.contested:
                victims = self.policy.victims(pool, slot_of, VICTIMS)
                self._victims[pool, : len(victims)] = victims
                self._victims[pool, len(victims) :] = -1
        return Lookups(*_view(report, board.report, board.counts).tolist())


def _view(copy: NDArray[np.uint8], whole: Buffer, part: Buffer) -> NDArray[Any]:
    """Where `part` lies in a host copy of `whole`."""
    return np.ndarray(part.shape, part.dtype, copy, part.address - whole.address)
