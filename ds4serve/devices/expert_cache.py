"""The expert cache as a device sees it: pools of slots, and a table on which it talks with the policy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ds4serve.devices.buffers import Arena, Buffer
from ds4serve.weights.tensor import QuantType, Tensor

VICTIMS = 512  # per pool and step

Layout = tuple[tuple[QuantType, tuple[int, ...]], ...]


@dataclass(frozen=True)
class ExpertTensors:
    """One layer's routed experts. Every layer of a model has the same shapes."""

    gate: Tensor  # [experts, expert_width, width]
    up: Tensor  # the same
    down: Tensor  # [experts, width, expert_width]
    drafts: bool = False  # a drafter's layers come last. No prompt goes through them, so nothing reads ahead for them

    @property
    def parts(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.gate, self.up, self.down

    @property
    def count(self) -> int:
        return self.gate.shape[0]

    @property
    def expert_bytes(self) -> int:
        """One expert's size in the file."""
        return sum(part.nbytes for part in self.parts) // self.count

    @property
    def layout(self) -> Layout:
        return tuple((part.type, part.shape) for part in self.parts)


def pools_of(layers: Sequence[ExpertTensors]) -> list[int]:
    """Each layer's pool. Layers of one layout share a pool, and pools are numbered in order of appearance."""
    layouts = list(dict.fromkeys(layer.layout for layer in layers))
    return [layouts.index(layer.layout) for layer in layers]


def model_layers(layers: Sequence[ExpertTensors]) -> int:
    """How many aren't a drafter's."""
    return sum(not layer.drafts for layer in layers)


class Lookups(NamedTuple):
    hits: int
    misses: int
    evictions: int
    prefetches: int = 0
    prefetches_used: int = 0  # these are among the misses


class CacheTable:
    """Before each step the host writes `hints`, and after it may read `report`; the two overlap in the tallies.

    An expert's number is layer * experts + expert. In each layer the device first adds the rows that chose an expert
    to `uses`. Then it takes the chosen experts by index. One that is resident is a hit. A miss takes

    1. the pool's next free slot; else
    2. the slot of the victim at the cursor, if that scores less than the newcomer's score + 1. Victims that aren't
       resident or have uses in this step are passed over for good, and one that scores too much stays first; else
    3. a staging slot, for this layer only.
    """

    def __init__(self, memory: Buffer, layers: int, experts: int, pools: int) -> None:
        arena = Arena(memory)  # one entry

        def field(shape: tuple[int, ...], dtype: type) -> Buffer:
            return Buffer.contiguous(arena.field(shape, dtype).address, shape, dtype)

        self.scores = field((layers, experts), np.float32)
        self.victims = field((pools, VICTIMS), np.int32)  # experts' numbers, lowest score first; -1 ends the list
        self.cursors = field((pools,), np.int32)  # the host writes zeros
        tallies_start = arena.used_bytes
        self.uses = field((layers, experts), np.int32)  # the host writes zeros
        self.counts = field((3,), np.int32)  # distinct hits, misses and evictions; the host writes zeros
        self.prefetches = field((2,), np.int32)  # begun, and then used; the host writes zeros, and only CUDA counts
        tallies_end = arena.used_bytes
        self.slot_of = field((layers, experts), np.int32)  # the device's own; -1 if not resident
        self.filled = field((pools,), np.int32)  # the device's own: slots taken so far
        self.hints = memory.columns(0, tallies_end)
        self.report = memory.columns(tallies_start, arena.used_bytes)

    @staticmethod
    def nbytes(layers: int, experts: int, pools: int) -> int:
        unbounded = Buffer.contiguous(0, (1, 1 << 62), np.uint8)
        report = CacheTable(unbounded, layers, experts, pools).report
        return report.address + report.row_bytes


@dataclass(frozen=True, eq=False)
class ExpertCache:
    """A model's routed experts on one device. A back end subclasses this to hold the slots."""

    layers: tuple[ExpertTensors, ...]
    slots: tuple[int, ...]  # of each pool
    table: CacheTable

    def check(self) -> None:
        """Raises `DeviceError` if the steps so far may have used other weights than the model's."""

    def progress(self) -> int:
        """A number that grows while a launched step is still reading from a slow disk. Any thread may ask for it."""
        return 0


class TableOwner(Protocol):
    """Whatever holds a cache and its table, such as a `Device`. See that for what the methods do."""

    def preload(self, cache: ExpertCache, layer: int, experts: Sequence[int]) -> None: ...

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None: ...

    def read_later(self, buffer: Buffer) -> Callable[[], NDArray[Any]]: ...
