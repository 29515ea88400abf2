"""Launching the kernels of `fetch.cu`, which read weights from the pinned file."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ds4serve.devices.arguments import Table
from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cuda.launcher import Argument, Launcher, divide_up, instance
from ds4serve.devices.experts import ExpertTensors
from ds4serve.errors import UserError
from ds4serve.weights.tensor import Tensor

PIECE_BYTES = 24 * 1024
MOST_ROW_BYTES = 40 * 1024  # two must fit in the shared memory of every card
RING_BYTES = 56 * 1024
FETCH_BLOCKS = 32  # enough to fill the link, and few enough to leave the GPU to the hits


@dataclass(frozen=True, eq=False)
class CudaTable(Table):
    source: Buffer


@dataclass(frozen=True)
class Ahead:
    """One run of `fetch_ahead`."""

    layer: int
    turn: int  # numbers the runs, so that neither `stop` nor `marks` needs clearing
    staging: Buffer  # [experts, slot_bytes]
    stop: Buffer  # [1]
    marks: Buffer  # [experts, FETCH_BLOCKS]


def pinned(launch: Launcher, tensor: Tensor) -> Buffer:
    """Where kernels read the tensor."""
    if tensor.path.stat().st_size < tensor.offset + tensor.nbytes:
        raise UserError(f"{tensor.path} is truncated: it ends inside {tensor.name}")
    if tensor.row_bytes > MOST_ROW_BYTES:
        raise UserError(f"{tensor.name} has rows of {tensor.row_bytes} bytes, and CUDA takes at most {MOST_ROW_BYTES}")
    return Buffer.contiguous(launch.driver.pin(tensor.path) + tensor.offset, (tensor.nbytes,), np.uint8)


def pack_matrix(launch: Launcher, tensor: Tensor, address: int) -> None:
    stages, stage_bytes = _ring_for([tensor])
    kernel = instance("pack_matrix", instance("Tensor", tensor.type, *tensor.shape), stages, stage_bytes)
    arguments = (pinned(launch, tensor), Buffer.contiguous(address, (1,), np.uint8))
    launch("fetch", kernel, (launch.driver.processors,), 512, *arguments, shared_bytes=stages * stage_bytes)


class ExpertSource:
    """One layer's experts in the pinned file."""

    def __init__(self, launch: Launcher, layer: ExpertTensors) -> None:
        self._launch = launch
        self._parts = tuple(pinned(launch, part) for part in layer.parts)
        shape = instance("Experts", *(part.type for part in layer.parts), *layer.down.shape[1:])
        stages, stage_bytes = _ring_for(layer.parts)
        self._constants, self._shared_bytes = (shape, stages, stage_bytes, layer.count), stages * stage_bytes

    def fetch(self, fetches: tuple[Buffer, Buffer], ahead: Ahead | None = None) -> None:
        staged = (ahead.staging, ahead.marks, ahead.turn) if ahead else (None, None, 0)
        self._run(instance("fetch_experts", *self._constants), *fetches, *staged)

    def fetch_ahead(self, scores: Buffer, slot_of: Buffer, ahead: Ahead) -> None:
        kernel = instance("fetch_ahead", *self._constants)
        self._run(kernel, scores, slot_of, ahead.staging, ahead.stop, ahead.marks, ahead.turn)

    def _run(self, kernel: str, *arguments: Argument) -> None:
        self._launch("fetch", kernel, (FETCH_BLOCKS,), 512, self._parts, *arguments, shared_bytes=self._shared_bytes)


def embed(launch: Launcher, table: Table, codebook: Buffer, tokens: Buffer, out: Buffer, scale: float) -> None:
    assert isinstance(table, CudaTable)
    width = table.tensor.shape[1]
    kernel = instance("embed", table.tensor.type, width, out.shape[1] // width)
    arguments = (table.source, codebook, tokens, out, float(scale))
    launch("fetch", kernel, (len(tokens),), 256, *arguments, shared_bytes=table.tensor.row_bytes + 256)


def _ring_for(tensors: Sequence[Tensor]) -> tuple[int, int]:
    """The number of stages, and the bytes of each."""
    piece_bytes = max(
        max(rows * tensor.row_bytes for rows in (2, 4, 8, 16) if rows == 2 or rows * tensor.row_bytes <= PIECE_BYTES)
        for tensor in tensors
    )
    stage_bytes = divide_up(piece_bytes, 128) * 128 + 256
    return min(max(RING_BYTES // stage_bytes, 1), 3), stage_bytes
