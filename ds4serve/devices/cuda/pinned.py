"""Host memory that the GPU can read: model files, and buffers for transfers."""

import mmap
from collections import defaultdict, deque
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import psutil
from cupy.cuda import runtime
from numpy.typing import NDArray

from ds4serve.errors import UserError

PORTABLE_AND_MAPPED, READ_ONLY = 3, 8  # flags of cudaHostRegister
MOST_BYTES_IN_FLIGHT = 32 << 20


class PinnedFile:
    """A file, pinned where it lies in tmpfs or the page cache. Where the driver refuses that, a copy is pinned."""

    def __init__(self, path: Path) -> None:
        with path.open("rb", buffering=0) as file:
            self._memory = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
            if self._register(PORTABLE_AND_MAPPED | READ_ONLY):
                return
            if len(self._memory) > psutil.virtual_memory().available:
                raise UserError(f"the NVIDIA driver can't pin {path} where it lies, and RAM has no room for a copy")
            self._memory = mmap.mmap(-1, len(self._memory), flags=mmap.MAP_PRIVATE)
            rest = memoryview(self._memory)
            while rest and (count := file.readinto(rest)):
                rest = rest[count:]
        if rest:
            raise UserError(f"{path} shrank while it was being read")
        if not self._register(PORTABLE_AND_MAPPED):
            raise UserError(f"the NVIDIA driver refuses to pin {path} in RAM; free some, or use --device cpu")

    def close(self) -> None:
        runtime.hostUnregister(self._host_address)

    def _register(self, flags: int) -> bool:
        self._host_address = np.frombuffer(self._memory, np.uint8).ctypes.data
        try:
            runtime.hostRegister(self._host_address, len(self._memory), flags)
        except runtime.CUDARuntimeError:
            return False
        self.address: int = runtime.pointerGetAttributes(self._host_address).devicePointer
        return True


class Transfer:
    """A pinned buffer, and the event that says when its copy is done."""

    def __init__(self, nbytes: int) -> None:
        memory = cupy.cuda.PinnedMemoryPointer(cupy.cuda.PinnedMemory(nbytes), 0)
        self.address: int = memory.ptr
        self.data: NDArray[np.uint8] = np.frombuffer(memory, np.uint8, nbytes)
        self.done: Any = cupy.cuda.Event(disable_timing=True)


class Transfers:
    """Lends transfer buffers, so that steps soon stop allocating any."""

    def __init__(self) -> None:
        self._free: defaultdict[int, list[Transfer]] = defaultdict(list)
        self._uploading: deque[Transfer] = deque()
        self._uploading_bytes = 0

    def take(self, nbytes: int) -> Transfer:
        size = max(1 << (nbytes - 1).bit_length(), 4096)
        while not self._free[size] and self._uploading:
            oldest = self._uploading[0]
            if self._uploading_bytes < MOST_BYTES_IN_FLIGHT and not oldest.done.done:
                break
            oldest.done.synchronize()
            self._uploading_bytes -= oldest.data.size
            self.give_back(self._uploading.popleft())
        return self._free[size].pop() if self._free[size] else Transfer(size)

    def give_back(self, transfer: Transfer) -> None:
        self._free[transfer.data.size].append(transfer)

    def give_back_when_done(self, transfer: Transfer) -> None:
        self._uploading.append(transfer)
        self._uploading_bytes += transfer.data.size
