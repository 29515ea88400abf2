"""Launching the kernels of `fetch.cu`, which read weights from the pinned file."""

from dataclasses import dataclass

import numpy as np

from ds4serve.devices.arguments import Table
from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cuda.launcher import Launcher, instance
from ds4serve.devices.experts import ExpertTensors
from ds4serve.errors import UserError
from ds4serve.weights.tensor import Tensor

PIECE_BYTES = 24 * 1024
MOST_ROW_BYTES = 48 * 1024  # two must fit in the shared memory of every card
FETCH_BLOCKS = 32  # enough to fill the link, and few enough to leave the GPU to the hits


@dataclass(frozen=True, eq=False)
class CudaTable(Table):
    source: Buffer


def pinned(launch: Launcher, tensor: Tensor) -> Buffer:
    """Where kernels read the tensor."""
    if tensor.path.stat().st_size < tensor.offset + tensor.nbytes:
        raise UserError(f"{tensor.path} is truncated: it ends inside {tensor.name}")
    if tensor.row_bytes > MOST_ROW_BYTES:
        raise UserError(f"{tensor.name} has rows of {tensor.row_bytes} bytes, and CUDA takes at most {MOST_ROW_BYTES}")
    return Buffer.contiguous(launch.driver.pin(tensor.path) + tensor.offset, (tensor.nbytes,), np.uint8)


def pack_matrix(launch: Launcher, tensor: Tensor, address: int) -> None:
    kernel, target = instance("pack_matrix", tensor.type, *tensor.shape), Buffer.contiguous(address, (1,), np.uint8)
    grid = (launch.driver.processors,)
    launch("fetch", kernel, grid, 512, pinned(launch, tensor), target, shared_bytes=_stage_bytes(tensor))


def fetch_experts(
    launch: Launcher, layer: ExpertTensors, sources: tuple[Buffer, ...], fetches: tuple[Buffer, Buffer]
) -> None:
    kernel = instance("fetch_experts", *(part.type for part in layer.parts), *layer.down.shape[1:])
    shared_bytes = max(map(_stage_bytes, layer.parts))
    launch("fetch", kernel, (FETCH_BLOCKS,), 512, *fetches, *sources, shared_bytes=shared_bytes)


def embed(launch: Launcher, table: Table, codebook: Buffer, tokens: Buffer, out: Buffer, scale: float) -> None:
    assert isinstance(table, CudaTable)
    width = table.tensor.shape[1]
    kernel = instance("embed", table.tensor.type, width, out.shape[1] // width)
    arguments = (table.source, codebook, tokens, out, float(scale))
    launch("fetch", kernel, (len(tokens),), 256, *arguments, shared_bytes=table.tensor.row_bytes + 256)


def _stage_bytes(tensor: Tensor) -> int:
    return max(PIECE_BYTES, 2 * tensor.row_bytes) + 256
