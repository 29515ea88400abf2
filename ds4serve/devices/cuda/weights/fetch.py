"""Launching the kernels of `fetch.cu`, which read weights from pinned RAM."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cuda.launches.launcher import Argument, Launcher, divide_up, instance
from ds4serve.devices.expert_cache import ExpertTensors
from ds4serve.errors import UserError
from ds4serve.weights.tensor import QuantType, Tensor

PIECE_BYTES = 24 * 1024
MOST_ROW_BYTES = 40 * 1024  # two must fit in the shared memory of every card
RING_BYTES = 56 * 1024
FETCH_BLOCKS = 32  # enough to fill the link, and few enough to leave the GPU to the hits
PREFETCH_BLOCKS = 4  # `copy_guess` then has 128 KiB in flight, and a GEMV still has the SMs that it needs
PACKING_BLOCKS = 96  # that a fetch adds for what was prefetched
QUICK_TYPES = {QuantType.IQ2_XXS, QuantType.Q2_K}  # these pack so fast that half as many do


@dataclass(frozen=True)
class Ahead:
    """One run of `fetch_ahead`."""

    layer: int
    turn: int  # numbers the runs, so that neither `stop` nor `marks` needs clearing
    staging: Buffer  # [experts, slot_bytes]
    stop: Buffer  # [1]
    marks: Buffer  # [experts, FETCH_BLOCKS]


@dataclass(frozen=True)
class Prefetch:
    """One run of `copy_guess`."""

    guess: Buffer
    struct: Argument  # of `prefetch.cuh`
    join: Callable[[], None]  # of the branch that it runs on


@dataclass(frozen=True)
class FetchDemand:
    """The step behind a fetch."""

    chosen: Buffer  # [rows, used]
    reads_ahead: bool  # it will need most of the next layer too
    prefetch: Prefetch | None = None


def pack_matrix(launch: Launcher, tensor: Tensor, source: int, target: int) -> None:
    stages, stage_bytes = ring_for([tensor])
    kernel = instance("pack_matrix", instance("Tensor", tensor.type, *tensor.shape), stages, stage_bytes)
    arguments = (Buffer.contiguous(address, (1,), np.uint8) for address in (source, target))
    launch("fetch", kernel, (launch.driver.sms,), 512, *arguments, shared_bytes=stages * stage_bytes)


class ExpertSource:
    """One layer's experts in the pinned file."""

    vacant: Buffer | None = None  # slots that failed reads have given back; see `CacheTable` in `look_up.cuh`

    def __init__(self, launch: Launcher, layer: ExpertTensors, experts: Argument, blocks: int) -> None:
        """`experts` is the struct of `pieces.cuh` that says where they are."""
        self._launch, self._experts, self._count, self.blocks = launch, experts, layer.count, blocks
        self._shape = instance("Experts", *(part.type for part in layer.parts), *layer.down.shape[1:])
        self._ring = ring_for(layer.parts)

    def fetch(
        self, fetches: tuple[Buffer, Buffer], ahead: Ahead | None = None, demand: FetchDemand | None = None
    ) -> None:
        staged = (ahead.staging, ahead.marks, ahead.turn) if ahead else (None, None, 0)
        prefetch = demand.prefetch if demand else None
        arguments = (*fetches, *staged, prefetch.struct if prefetch else (None,) * 4, self.blocks)
        self._run("fetch", "fetch_experts", *arguments, more_blocks=PACKING_BLOCKS if prefetch else 0)

    def copy_guess(self, prefetch: Argument) -> None:
        self._launch("prefetch", instance("copy_guess", self._shape), (PREFETCH_BLOCKS,), 512, self._experts, prefetch)

    def fetch_ahead(self, scores: Buffer, slot_of: Buffer, ahead: Ahead) -> None:
        self._run("fetch", "fetch_ahead", scores, slot_of, ahead.staging, ahead.stop, ahead.marks, ahead.turn)

    def _run(self, file: str, template: str, *arguments: Argument, more_blocks: int = 0) -> None:
        stages, stage_bytes = self._ring
        kernel, grid = instance(template, self._shape, stages, stage_bytes, self._count), (self.blocks + more_blocks,)
        self._launch(file, kernel, grid, 512, self._experts, *arguments, shared_bytes=stages * stage_bytes)


def fetch_blocks(layer: ExpertTensors) -> int:
    return FETCH_BLOCKS // 2 if all(part.type in QUICK_TYPES for part in layer.parts) else FETCH_BLOCKS


def check_rows(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.row_bytes > MOST_ROW_BYTES:
            most = f"CUDA takes at most {MOST_ROW_BYTES}"
            raise UserError(f"{tensor.name} has rows of {tensor.row_bytes} bytes, and {most}")
        if tensor.type in QUICK_TYPES and tensor.offset % 4:
            raise UserError(f"{tensor.name} starts at byte {tensor.offset}, and CUDA needs a multiple of 4")


def ring_for(tensors: Sequence[Tensor]) -> tuple[int, int]:
    """The number of stages, and the bytes of each."""
    piece_bytes = max(
        max(rows * tensor.row_bytes for rows in (2, 4, 8, 16) if rows == 2 or rows * tensor.row_bytes <= PIECE_BYTES)
        for tensor in tensors
    )
    stage_bytes = divide_up(piece_bytes, 128) * 128 + 256
    return min(max(RING_BYTES // stage_bytes, 1), 3), stage_bytes
