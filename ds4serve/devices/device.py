"""What a back end offers: memory, transfers, and running or recording lists of ops."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.expert_cache import ExpertCache, ExpertTensors
from ds4serve.devices.io.streaming import Streaming
from ds4serve.devices.ops.base import Op
from ds4serve.devices.ops.dense import Embedding, Matrix
from ds4serve.weights.tensor import Tensor


@dataclass(frozen=True)
class Workload:
    """The largest steps that a device will be given, and how it is to read experts if it reads them from disk."""

    rows: int
    decode_rows: int
    logit_rows: int
    context: int
    experts_used: int
    scratch_bytes: int = 0  # as `Footprint.scratch_bytes` has measured it
    streaming: Streaming = Streaming()
    instruction_set: str = "auto"  # of the CPU back end
    prefetch: bool = False  # whether decode copies the next layer's likeliest miss ahead; only from a file pinned whole


@dataclass(frozen=True)
class Bandwidths:
    """Measured, in bytes per second."""

    memory: float  # reading the device's own memory
    link: float  # fetching missed experts


class Footprint(Protocol):
    """What things cost in a back end's memory. It needs no device, so a plan can be made for any machine."""

    @property
    def cache_dtype(self) -> np.dtype[Any]: ...

    def operand_bytes(self, rows: int, columns: int) -> int: ...

    def matrix_bytes(self, tensors: Sequence[Tensor]) -> int: ...

    def slot_bytes(self, layer: ExpertTensors) -> int: ...

    def staging_bytes(self, layers: Sequence[ExpertTensors], workload: Workload) -> int:
        """Room for the misses that aren't kept. None is taken if every expert has a slot."""

    def scratch_bytes(self, ops: Iterable[Op]) -> int:
        """The most scratch that any one of these ops needs. No op needs more for fewer rows or tokens."""


class Memory(Protocol):
    """Where a model puts its weights and activations. It all lasts until the device closes."""

    @property
    def cache_dtype(self) -> np.dtype[Any]:
        """The type of cached keys and values."""

    def buffer(self, shape: tuple[int, ...], dtype: DTypeLike = np.float32) -> Buffer:
        """Zeros, contiguous and aligned to 64 bytes."""

    def operand(self, rows: int, columns: int) -> Buffer: ...

    def constant(self, source: Tensor | NDArray[Any]) -> Buffer:
        """An array as it is, or a tensor's `values()`."""

    def matrix(self, *tensors: Tensor) -> Matrix: ...

    def embedding(self, tensor: Tensor) -> Embedding: ...


class Device(Memory, Protocol):
    """Ops, transfers and replays take effect in the order of the calls. One thread at a time may make them.

    Any call may raise `DeviceError`.
    """

    def run(self, ops: Iterable[Op]) -> None: ...

    def expert_cache(self, layers: Sequence[ExpertTensors], slots: Sequence[int]) -> ExpertCache:
        """A cache with that many slots in each pool of `pools_of(layers)`. It starts empty, with no victims."""

    def preload(self, cache: ExpertCache, layer: int, experts: Sequence[int]) -> None:
        """Puts those experts that aren't resident in free slots, while there are any."""

    def write(self, buffer: Buffer, values: NDArray[Any]) -> None:
        """The values must have the buffer's shape and type. The caller may reuse them at once."""

    def read_later(self, buffer: Buffer) -> Callable[[], NDArray[Any]]:
        """Copies the buffer as it is at this point. Calling the result, once, waits for that copy and nothing later.

        Any thread may make that call.
        """

    def read(self, buffer: Buffer) -> NDArray[Any]:
        return self.read_later(buffer)()

    def copy(self, source: Buffer, target: Buffer) -> None:
        """Copies between plain buffers of one shape and type."""

    def record(self, ops: Sequence[Op]) -> Callable[[], None]:
        """Runs nothing now. Each call of the result replays all the ops, on what their buffers hold by then."""

    def bandwidths(self) -> Bandwidths: ...

    def close(self) -> None: ...
