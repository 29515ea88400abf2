"""A GPU as a `Device`."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.codebook import codebook
from ds4serve.devices.cuda import layouts
from ds4serve.devices.cuda.driver.interface import Driver
from ds4serve.devices.cuda.footprint import CudaFootprint
from ds4serve.devices.cuda.launches.experts import CudaExpertCache, LayerSlots, Lookahead, take_fetches
from ds4serve.devices.cuda.launches.fusion import fuse
from ds4serve.devices.cuda.launches.launcher import Launcher
from ds4serve.devices.cuda.launches.ops import OpLaunches
from ds4serve.devices.cuda.launches.prefetch import Prefetcher
from ds4serve.devices.cuda.launches.scratch import Scratch
from ds4serve.devices.cuda.weights import fetch
from ds4serve.devices.cuda.weights.disk import DiskWeights
from ds4serve.devices.cuda.weights.in_place import PinnedWeights
from ds4serve.devices.device import Bandwidths, Workload
from ds4serve.devices.expert_cache import CacheTable, ExpertCache, ExpertTensors, pools_of
from ds4serve.devices.io.streaming import StreamedCache
from ds4serve.devices.ops.base import Op
from ds4serve.devices.ops.dense import Embedding, Matrix
from ds4serve.errors import DeviceError
from ds4serve.weights.tensor import Tensor

FOOTPRINT = CudaFootprint()


class CudaDevice:
    cache_dtype = FOOTPRINT.cache_dtype

    def __init__(self, workload: Workload, driver: Driver) -> None:
        self._workload, self._driver, self._launch = workload, driver, Launcher(driver)
        start = driver.allocate(workload.scratch_bytes)
        self._scratch = range(start, start + workload.scratch_bytes)
        codebooks = self.constant(codebook()[None]), self.constant(layouts.matmul_codebook()[None])
        self._launches = OpLaunches(self._launch, Scratch(self._scratch), *codebooks)
        launch, tier, pinning = self._launch, workload.streaming.ram_tier, workload.streaming.pinning
        self._weights = DiskWeights(self, launch, workload, tier) if tier else PinnedWeights(launch, pinning)

    def buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Buffer:
        nbytes = shape[0] * Buffer.contiguous(0, shape, dtype).stride
        return Buffer.contiguous(self._driver.allocate(nbytes), shape, dtype)

    def operand(self, rows: int, columns: int) -> Buffer:
        return layouts.operand_at(self._driver.allocate(FOOTPRINT.operand_bytes(rows, columns)), rows, columns)

    def constant(self, source: Tensor | NDArray[Any]) -> Buffer:
        values = source.values() if isinstance(source, Tensor) else source
        buffer = self.buffer(values.shape, values.dtype)
        self.write(buffer, values)
        return buffer

    def matrix(self, *tensors: Tensor) -> Matrix:
        fetch.check_rows(tensors)
        address = self._driver.allocate(layouts.packed_bytes(tensors))
        for i, tensor in enumerate(tensors):
            self._weights.pack_matrix(tensor, address + layouts.packed_bytes(tensors[:i]))
        self._driver.synchronize()  # matmuls read their weights without waiting for earlier kernels
        return Matrix(tensors, address)

    def embedding(self, tensor: Tensor) -> Embedding:
        fetch.check_rows([tensor])
        return self._weights.embedding(tensor)

    def expert_cache(self, layers: Sequence[ExpertTensors], slots: Sequence[int]) -> ExpertCache:
        fetch.check_rows(part for layer in layers for part in layer.parts)
        numbers, sizes = pools_of(layers), (len(layers), layers[0].count, len(slots))
        table = CacheTable(self.buffer((1, CacheTable.nbytes(*sizes)), np.uint8), *sizes)
        self.write(table.slot_of, np.full(table.slot_of.shape, -1, np.int32))
        self.write(table.victims, np.full(table.victims.shape, -1, np.int32))
        pools = [
            self.buffer((count, FOOTPRINT.slot_bytes(layers[numbers.index(number)])), np.uint8)
            for number, count in enumerate(slots)
        ]
        short = [count < numbers.count(number) * layers[0].count for number, count in enumerate(slots)]
        staging_bytes = FOOTPRINT.staging_slots_bytes(layers, self._workload) if any(short) else 0
        start = self._driver.allocate(staging_bytes)

        def place(source: fetch.ExpertSource, layer: ExpertTensors, number: int) -> LayerSlots:
            slot_bytes = pools[number].stride
            staging = Buffer.contiguous(start, (staging_bytes // slot_bytes, slot_bytes), np.uint8)
            return LayerSlots.of(source, layer, number, pools[number], staging if short[number] else None)

        def build(sources: Sequence[fetch.ExpertSource]) -> CudaExpertCache:
            stop, marks = self.buffer((1,), np.int32), self.buffer((layers[0].count, fetch.FETCH_BLOCKS), np.int32)
            places, lookahead = list(map(place, sources, layers, numbers)), Lookahead(stop, marks)
            nbytes = FOOTPRINT.prefetch_bytes(layers, self._workload) if any(short) else 0
            prefetcher = Prefetcher(self._launch, self.buffer((1, nbytes), np.uint8), layers, table) if nbytes else None
            own = (places, set[int](), lookahead, self._weights.check, prefetcher)
            return CudaExpertCache(tuple(layers), tuple(slots), table, *own)

        return self._weights.expert_cache(layers, table, build)

    def preload(self, cache: ExpertCache, layer: int, experts: Sequence[int]) -> None:
        assert isinstance(cache, CudaExpertCache)
        place, row = cache.places[layer], cache.table.slot_of[layer : layer + 1]
        slot_of, filled = self.read(row), self.read(cache.table.filled)
        first = int(filled[place.pool_number])
        wanted = [expert for expert in dict.fromkeys(experts) if slot_of[0, expert] < 0][: len(place.pool) - first]
        if wanted:
            slots = np.arange(first, first + len(wanted))
            count, fetches = take_fetches(Scratch(self._scratch), len(wanted))
            self.write(count, np.array([len(wanted)], np.int32))
            self.write(fetches, np.stack([place.pool.address + slots * place.pool.stride, wanted], axis=1))
            slot_of[0, wanted] = slots
            filled[place.pool_number] += len(wanted)
            self.write(row, slot_of)
            self.write(cache.table.filled, filled)
            place.source.fetch((count, fetches))  # last, since it takes back the slot of an unreadable expert
            if isinstance(cache, StreamedCache) and (failure := cache.end_step().failure):
                raise DeviceError(failure)
        if place.staging is None and slot_of.min() >= 0:
            cache.complete.add(layer)

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        values = layouts.to_operand(values) if buffer.operand else np.ascontiguousarray(values)
        self._driver.upload(layouts.stored(buffer), values.reshape(-1).view(np.uint8))

    def read_later(self, buffer: Buffer) -> Callable[[], NDArray[Any]]:
        stored = layouts.stored(buffer)
        wait = self._driver.download(stored)

        def values() -> NDArray[Any]:
            plain = wait().view(stored.dtype).reshape(stored.shape)
            return layouts.from_operand(plain, buffer.shape[1]) if buffer.operand else plain

        return values

    def read(self, buffer: Buffer) -> NDArray[Any]:
        return self.read_later(buffer)()

    def copy(self, source: Buffer, target: Buffer) -> None:
        self._driver.copy(source, target)

    def run(self, ops: Iterable[Op]) -> None:
        self._launches.run(self._weights.staged(fuse(ops)))

    def record(self, ops: Sequence[Op]) -> Callable[[], None]:
        self._launch.recording = True
        try:
            return self._weights.record(lambda: self.run(ops))
        finally:
            self._launch.recording = False

    def bandwidths(self) -> Bandwidths:
        return self._driver.bandwidths()

    def close(self) -> None:
        self._driver.close()
        self._weights.close()
