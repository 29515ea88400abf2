"""The CPU back end. Every call is done when it returns."""

import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ds4serve.devices.arguments import Matrix, Table
from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cpu import encoding
from ds4serve.devices.cpu.footprint import CpuFootprint, operand_stride, shared_scratch_bytes, thread_scratch_bytes
from ds4serve.devices.cpu.heap import Heap, view
from ds4serve.devices.cpu.library import Machine, instruction_sets
from ds4serve.devices.cpu.ops import CpuOps
from ds4serve.devices.cpu.weights import CpuExpertCache, Loader
from ds4serve.devices.device import Bandwidths, Workload
from ds4serve.devices.experts import ExpertCache, ExpertTensors
from ds4serve.devices.ops import Ops
from ds4serve.weights.tensor import Tensor

PROBE_SHAPE = (2048, 64 << 10)  # 128 MiB: more than the last cache of a core holds
PROBE_ROUNDS = 5


class CpuDevice:
    def __init__(self, workload: Workload, threads: int, instruction_set: str | None = None) -> None:
        self.instruction_set = instruction_set or instruction_sets()[0]
        scratch = thread_scratch_bytes(workload), shared_scratch_bytes(workload)
        self._machine, self._heap = Machine(self.instruction_set, max(threads, 1), *scratch), Heap()
        self._loader, self._ops = Loader(self._machine, self._heap), CpuOps(self._machine)
        self._expert_layers: Sequence[ExpertTensors] = ()
        self._release = weakref.finalize(self, _release, self._machine, self._loader, self._heap)
        self._release.atexit = False  # another thread may still be inside a step then

    @property
    def ops(self) -> Ops:
        return self._ops

    @property
    def cache_dtype(self) -> np.dtype[Any]:
        return CpuFootprint().cache_dtype

    def buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Buffer:
        return self._heap.buffer(shape, dtype)

    def operand(self, rows: int, columns: int) -> Buffer:
        stride = operand_stride(columns)
        return Buffer(self._heap.allocate(rows * stride), (rows, columns), np.dtype(np.float32), stride, operand=True)

    def constant(self, source: Tensor | NDArray[Any]) -> Buffer:
        return self._heap.constant(source.values() if isinstance(source, Tensor) else source)

    def matrix(self, *tensors: Tensor) -> Matrix:
        return self._loader.matrix(tensors)

    def table(self, tensor: Tensor) -> Table:
        return self._loader.table(tensor)

    def expert_cache(self, layers: Sequence[ExpertTensors], slots: Sequence[int]) -> ExpertCache:
        self._expert_layers = layers
        return self._loader.expert_cache(layers, slots)

    def preload(self, cache: ExpertCache, layer: int, experts: Sequence[int]) -> None:
        assert isinstance(cache, CpuExpertCache)
        self._loader.preload(cache, layer, experts)

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        self._machine.check()
        view(buffer)[...] = values
        if buffer.operand:
            self._machine.run(encoding.call("Quantize", buffer))

    def read_later(self, buffer: Buffer) -> Callable[[], NDArray[Any]]:
        values = self.read(buffer)
        return lambda: values

    def read(self, buffer: Buffer) -> NDArray[Any]:
        self._machine.check()
        return view(buffer).copy()

    def copy(self, source: Buffer, target: Buffer) -> None:
        self._machine.check()
        view(target)[...] = view(source)

    def record(self, step: Callable[[], object]) -> Callable[[], None]:
        calls = self._machine.record(step)
        return lambda: self._machine.run(calls)

    def bandwidths(self) -> Bandwidths:
        """The link is the way from the file, as the system caches it now, into a slot."""
        heap = Heap()
        probe = heap.buffer(PROBE_SHAPE, np.uint8)
        view(probe)[...] = 1  # unwritten pages would all be one page
        scan = encoding.call("Scan", probe)
        memory = len(probe) * probe.stride / min(self._seconds(scan) for _ in range(PROBE_ROUNDS))
        if not self._expert_layers:
            return Bandwidths(memory, memory)

        layers = self._expert_layers[:: -(-len(self._expert_layers) // PROBE_ROUNDS)]
        slot = heap.buffer((1, max(map(CpuFootprint().slot_bytes, layers))), np.uint8)
        view(slot)[...] = 1
        sample = [(layer, expert) for layer in layers for expert in range(min(layer.count, PROBE_ROUNDS))]
        loads = b"".join(self._loader.expert_load(layer, expert, slot.address) for layer, expert in sample)
        return Bandwidths(memory, sum(layer.expert_bytes for layer, _ in sample) / self._seconds(loads))

    def close(self) -> None:
        self._release()

    def _seconds(self, calls: bytes) -> float:
        start = time.perf_counter()
        self._machine.run(calls)
        return time.perf_counter() - start


def _release(machine: Machine, loader: Loader, heap: Heap) -> None:
    machine.close()
    loader.close()
    heap.release()
