"""Getting matrices, tables and experts from their files to the kernels."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ds4serve.devices.arguments import Matrix, Mlp, Table
from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cpu import encoding
from ds4serve.devices.cpu.footprint import GROUP, CpuFootprint, panel_bytes
from ds4serve.devices.cpu.heap import Heap, view
from ds4serve.devices.cpu.library import Machine
from ds4serve.devices.experts import Board, ExpertCache, ExpertTensors, pools_of
from ds4serve.errors import DeviceError
from ds4serve.weights.tensor import Tensor

WEIGHTS_BYTES = 64  # of the struct


@dataclass(frozen=True, eq=False)
class CpuMatrix(Matrix):
    parts: Buffer  # a `Weights` struct for each tensor
    whole: bytes  # one for all its rows, if they lie in one tensor
    halves: bytes  # one for each half of its rows, if those do


@dataclass(frozen=True, eq=False)
class CpuTable(Table):
    stored: bytes


@dataclass(frozen=True, eq=False)
class CpuExpertCache(ExpertCache):
    pool_of: tuple[int, ...]  # by layer
    pools: tuple[Buffer, ...]  # each [slots, slot_bytes]
    encoded: tuple[bytes, ...]  # by layer: the `Board` and `ExpertLayer` structs


def shared_expert(mlp: Mlp | None) -> bytes:
    """Whether there is one, its gate, up and down, and its limit."""
    if mlp is None:
        return encoding.fields(False, bytes(3 * WEIGHTS_BYTES), 0.0)
    assert isinstance(mlp.gate_up, CpuMatrix) and isinstance(mlp.down, CpuMatrix)
    if not mlp.gate_up.halves or not mlp.down.whole:
        raise ValueError("a shared expert's gate, up and down must each lie in one tensor")
    return encoding.fields(True, mlp.gate_up.halves, mlp.down.whole, float(mlp.limit))


class Loader:
    """Files are read with pread and never mapped: the process holds no second copy, and a bad read is no crash."""

    def __init__(self, machine: Machine, heap: Heap) -> None:
        self._machine, self._heap = machine, heap
        self._files: dict[Path, tuple[Buffer, int]] = {}  # each one's path, for messages, and its descriptor

    def matrix(self, tensors: tuple[Tensor, ...]) -> CpuMatrix:
        addresses = [self._heap.allocate(panel_bytes(tensor)) for tensor in tensors]
        parts = [self._weights(tensor, address) for tensor, address in zip(tensors, addresses, strict=True)]
        self._machine.run(b"".join(encoding.call("Load", part) for part in parts))
        halves, (rows, columns) = b"", tensors[0].shape
        if len(tensors) == 2 and tensors[1].shape[0] == rows:
            halves = b"".join(parts)
        elif len(tensors) == 1 and rows % (2 * GROUP) == 0:
            half = replace(tensors[0], shape=(rows // 2, columns))
            halves = self._weights(half, addresses[0]) + self._weights(half, addresses[0] + half.nbytes)
        structs = np.frombuffer(b"".join(parts), np.uint8).reshape(len(parts), -1)
        return CpuMatrix(tensors, self._heap.constant(structs), parts[0] if len(parts) == 1 else b"", halves)

    def table(self, tensor: Tensor) -> CpuTable:
        return CpuTable(tensor, self._stored(tensor))

    def expert_cache(self, layers: Sequence[ExpertTensors], slots: Sequence[int]) -> CpuExpertCache:
        sizes = (len(layers), layers[0].count, len(slots))
        board = Board(self._heap.buffer((1, Board.nbytes(*sizes)), np.uint8), *sizes)
        view(board.slot_of)[...] = view(board.victims)[...] = -1
        pool_of = pools_of(layers)
        pools = [
            self._heap.buffer((count, CpuFootprint().slot_bytes(layers[pool_of.index(pool)])), np.uint8)
            for pool, count in enumerate(slots)
        ]
        encoded = [
            encoding.fields(
                encoding.board(board), i, pool, pools[pool], *(self._stored(p.part(0)) for p in layer.parts)
            )
            for i, (layer, pool) in enumerate(zip(layers, pool_of, strict=True))
        ]
        return CpuExpertCache(tuple(layers), tuple(slots), board, tuple(pool_of), tuple(pools), tuple(encoded))

    def preload(self, cache: CpuExpertCache, layer: int, experts: Sequence[int]) -> None:
        self._machine.check()
        pool, loads = cache.pool_of[layer], []
        slot_of, filled, slots = view(cache.board.slot_of)[layer], view(cache.board.filled), cache.pools[pool]
        for expert in experts:
            if slot_of[expert] < 0 and (slot := int(filled[pool])) < len(slots):
                slot_of[expert], filled[pool] = slot, slot + 1
                loads.append(self.expert_load(cache.layers[layer], expert, slots.address + slot * slots.stride))
        self._machine.run(b"".join(loads))

    def expert_load(self, layer: ExpertTensors, expert: int, address: int) -> bytes:
        """The calls that fill a slot."""
        calls = []
        for part in layer.parts:
            calls.append(encoding.call("Load", self._weights(part.part(int(expert)), address)))
            address += panel_bytes(part)
        return b"".join(calls)

    def close(self) -> None:
        while self._files:
            _, (_, descriptor) = self._files.popitem()
            os.close(descriptor)

    def _weights(self, tensor: Tensor, address: int) -> bytes:
        return encoding.fields(self._stored(tensor), address)

    def _stored(self, tensor: Tensor) -> bytes:
        if tensor.path not in self._files:
            name = self._heap.constant(np.frombuffer(os.fsencode(tensor.path) + b"\0", np.uint8))
            try:
                self._files[tensor.path] = name, os.open(tensor.path, os.O_RDONLY)
            except OSError as error:
                raise DeviceError(f"can't read {tensor.path}: {error.strerror}") from None
        name, descriptor = self._files[tensor.path]
        return encoding.fields(name.address, descriptor, tensor.offset, tensor.type, *tensor.shape, tensor.row_bytes)
