"""The few things that the back end asks of CUDA. The tests' emulator offers the same on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.device import Bandwidths


@dataclass(frozen=True)
class Launch:
    grid: tuple[int, ...]
    threads: int
    shared_bytes: int
    parameters: list[bytes]
    alone: bool = False  # it needn't overlap with other kernels, so its blocks get all of an SM's shared memory


class Driver(Protocol):
    """Everything runs in the order of the calls, apart from a branch. Any call may raise `DeviceError`."""

    @property
    def sms(self) -> int: ...

    @property
    def hopper(self) -> bool:
        """Whether to use the kernels of `hopper*.cu`."""

    def allocate(self, nbytes: int) -> int:
        """The address of zeros, aligned to 256 bytes."""

    def register(self, memory: NDArray[np.uint8], read_only: bool = False) -> int | None:
        """Pins and keeps whole pages until `unregister` or `close`. Their address for kernels; None if refused."""

    def unregister(self, memory: NDArray[np.uint8]) -> None: ...

    def upload(self, buffer: Buffer, data: NDArray[np.uint8]) -> None: ...

    def download(self, buffer: Buffer) -> Callable[[], NDArray[np.uint8]]: ...

    def copy(self, source: Buffer, target: Buffer) -> None: ...

    def launch(self, file: str, instance: str, launch: Launch) -> None: ...

    def branch(self, work: Callable[[], None], link: bool = False) -> Callable[[], None]:
        """Runs `work` on a side stream, concurrently with later calls. Work on the PCIe `link` has a stream of its own.

        Returns a function that makes later calls wait for that work.
        """

    def record(self, step: Callable[[], object]) -> Callable[[], None]: ...

    def synchronize(self) -> None: ...

    def bandwidths(self) -> Bandwidths: ...

    def close(self) -> None: ...
