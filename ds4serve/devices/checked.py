"""The checks that all back ends share, so that each holds only kernels."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.device import Device
from ds4serve.devices.expert_cache import ExpertCache, ExpertTensors, pools_of
from ds4serve.devices.ops.base import BLOCK, Op, expect, require
from ds4serve.devices.ops.dense import Embedding, Matrix
from ds4serve.devices.ops.latent import LatentAttention
from ds4serve.weights.tensor import MATRIX_TYPES, Tensor


class CheckedDevice:
    """Raises `ValueError` for an ill-formed call."""

    def __init__(self, inner: Device) -> None:
        self.inner, self.cache_dtype = inner, inner.cache_dtype
        self.read, self.read_later, self.constant = inner.read, inner.read_later, inner.constant
        self.bandwidths, self.close = inner.bandwidths, inner.close
        self.ops_run = 0  # shows other threads that a long step is advancing
        self.tap: Callable[[Op], None] | None = None  # sees each op just after it has been issued

    def run(self, ops: Iterable[Op]) -> None:
        """Op by op, except that latent attention goes with the matmul of its result, which CUDA fuses it with."""
        waiting: list[Op] = []
        for op in ops:
            op.check(self.cache_dtype)
            waiting.append(op)
            if self.tap or not isinstance(op, LatentAttention):
                self.inner.run(waiting)
                waiting = []
            self.ops_run += 1
            if self.tap:
                self.tap(op)
        if waiting:
            self.inner.run(waiting)

    def rehearse(self, ops: Sequence[Op]) -> None:
        """Runs the ops as one list, so that the back end fuses the same ones as it would in `record`."""
        for op in ops:
            op.check(self.cache_dtype)
        self.inner.run(ops)

    def record(self, ops: Sequence[Op]) -> Callable[[], None]:
        for op in ops:
            op.check(self.cache_dtype)
        return self.inner.record(ops)

    def buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Buffer:
        require(len(shape) > 0 and min(shape) >= 0, "a buffer needs rows, and no negative size")
        return self.inner.buffer(shape, dtype)

    def operand(self, rows: int, columns: int) -> Buffer:
        require(rows >= 0 and columns > 0 and columns % BLOCK == 0, f"an operand must be a multiple of {BLOCK} wide")
        return self.inner.operand(rows, columns)

    def matrix(self, *tensors: Tensor) -> Matrix:
        require(len({tensor.shape[1:] for tensor in tensors}) == 1, "a matrix's tensors must have one row length")
        _require_weights(tensors, dimensions=2)
        return self.inner.matrix(*tensors)

    def embedding(self, tensor: Tensor) -> Embedding:
        _require_weights([tensor], dimensions=2, unit=4)
        return self.inner.embedding(tensor)

    def expert_cache(self, layers: Sequence[ExpertTensors], slots: Sequence[int]) -> ExpertCache:
        _require_weights([part for layer in layers for part in layer.parts], dimensions=3)
        shapes = {(layer.down.shape[0], *layer.down.shape[:0:-1]) for layer in layers}
        shapes |= {part.shape for layer in layers for part in (layer.gate, layer.up)}
        require(len(shapes) == 1, "the experts of all layers must have one shape")
        require(len(slots) == max(pools_of(layers)) + 1 and min(slots) >= 0, "each pool needs its number of slots")
        return self.inner.expert_cache(layers, slots)

    def preload(self, cache: ExpertCache, layer: int, experts: Sequence[int]) -> None:
        require(0 <= layer < len(cache.layers), "the expert cache has no such layer")
        require(all(0 <= expert < cache.layers[layer].count for expert in experts), "the layer has no such expert")
        self.inner.preload(cache, layer, experts)

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        expect("a buffer for these values", buffer, *values.shape, dtype=values.dtype, operand=buffer.operand)
        self.inner.write(buffer, values)

    def copy(self, source: Buffer, target: Buffer) -> None:
        require(not source.operand, "an operand can't be copied")
        expect("the target", target, *source.shape, dtype=source.dtype)
        self.inner.copy(source, target)


def _require_weights(tensors: Sequence[Tensor], dimensions: int, unit: int = BLOCK) -> None:
    for tensor in tensors:
        if tensor.type not in MATRIX_TYPES or len(tensor.shape) != dimensions:
            raise ValueError(f"{tensor.name} must have {dimensions} dimensions and a type that kernels can unpack")
        require(tensor.shape[-1] % unit == 0, f"{tensor.name} must be a multiple of {unit} wide")
