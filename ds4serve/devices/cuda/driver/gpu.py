"""The `Driver` of a real GPU, through CuPy. Launches use NVIDIA's bindings, for programmatic dependent launch (PDL)."""

import ctypes
import gc
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import wraps
from itertools import accumulate
from typing import Any, ParamSpec, TypeVar

import cupy
import numpy as np
from cuda.bindings import driver as cu
from cupy.cuda import runtime
from numpy.typing import NDArray

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cuda.driver.card import find_card
from ds4serve.devices.cuda.driver.compiler import HOPPER, compile_kernel
from ds4serve.devices.cuda.driver.interface import Launch
from ds4serve.devices.cuda.driver.transfers import Transfers
from ds4serve.devices.device import Bandwidths
from ds4serve.errors import DeviceError, UserError

SLAB_BYTES = 128 << 20  # smaller buffers share slabs, since CUDA rounds each allocation up to 2 MiB
MOST_KERNEL_TRANSFER_BYTES = 256 << 10
SHARED_PERCENT = 70  # kernels overlap only if all use the same split of L1 and shared memory
CUDA_ERRORS = (runtime.CUDARuntimeError, cupy.cuda.driver.CUDADriverError)
OUT_OF_MEMORY = 2  # in both the runtime and the driver
PORTABLE_AND_MAPPED, READ_ONLY = 3, 8  # flags of cudaHostRegister
PDL_IN_GRAPHS = 12030  # CUDA 12.3, the first whose graphs can hold PDL

P = ParamSpec("P")
R = TypeVar("R")


def failure(status: int, text: str) -> Exception:
    if status == OUT_OF_MEMORY:
        return UserError("the GPU ran out of memory; raise --cache-reserve, or stop what else uses it")
    return DeviceError(f"CUDA failed: {text}")


def reporting(call: Callable[P, R]) -> Callable[P, R]:
    @wraps(call)
    def reported(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return call(*args, **kwargs)
        except CUDA_ERRORS as error:
            raise failure(error.status, str(error)) from error

    return reported


def check(status: Any, doing: str) -> None:
    if status != cu.CUresult.CUDA_SUCCESS:
        raise failure(int(status), f"{status.name} at {doing}")


@contextmanager
def without_collection() -> Iterator[None]:
    """Turns the garbage collector off.

    It might free a closed device's graphs or pinned memory, which ruins a capture.
    """
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class Kernel:
    """A loaded kernel, with room for its parameters."""

    def __init__(self, file: str, instance: str, capability: int, launch: Launch) -> None:
        compiled = compile_kernel(file, instance, capability)
        self._module = cupy.cuda.Module()
        self._module.load(compiled.cubin)
        self.function = cu.CUfunction(self._module.get_function(compiled.symbol).ptr)
        shared_percent = 100 if launch.alone else SHARED_PERCENT
        for attribute, value in (
            (cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, launch.shared_bytes),
            (cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, shared_percent),
        ):
            check(cu.cuFuncSetAttribute(self.function, attribute, value)[0], instance)
        sizes = [len(parameter) for parameter in launch.parameters]
        self.parameters = ctypes.create_string_buffer(sum(sizes))
        starts = accumulate(sizes[:-1], initial=ctypes.addressof(self.parameters))
        self.pointers = (ctypes.c_void_p * len(sizes))(*starts)


class Gpu:
    @reporting
    def __init__(self, portable: bool = False) -> None:
        """With `portable`, it uses only what Ampere has: no `hopper*.cu`, and no PDL (see `ptx.cuh`)."""
        self._card = find_card()
        self.sms = self._card.sms
        self.hopper = not portable and self._card.capability == HOPPER
        self._main = cupy.cuda.Stream(non_blocking=True)
        self._sides = [cupy.cuda.Stream(non_blocking=True, priority=-1) for _ in range(2)]  # few blocks, but at once
        self._stream = self._main
        self._forked = cupy.cuda.Event(disable_timing=True)
        self._allocations: list[int] = []
        self._slabs: list[range] = []  # what is left of each
        self._registered: dict[int, NDArray[np.uint8]] = {}  # by address
        self._transfers = Transfers()
        self._kernels: dict[str, Kernel] = {}
        self._plain, self._pdl = cu.CUlaunchConfig(), cu.CUlaunchConfig()
        if not portable and self._card.capability >= 90 and runtime.driverGetVersion() >= PDL_IN_GRAPHS:
            attribute = cu.CUlaunchAttribute()
            attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            self._pdl.attrs, self._pdl.numAttrs = [attribute], 1
        self._follows_kernel = False  # PDL applies only after a kernel, and not after a copy

    @reporting
    def allocate(self, nbytes: int) -> int:
        nbytes = -(-max(nbytes, 1) // 256) * 256
        if nbytes > SLAB_BYTES // 2:
            return self._allocate_zeros(nbytes)
        index = next((i for i, slab in enumerate(self._slabs) if len(slab) >= nbytes), -1)
        if index < 0:
            start = self._allocate_zeros(SLAB_BYTES)
            self._slabs.append(range(start, start + SLAB_BYTES))
        address, self._slabs[index] = self._slabs[index].start, self._slabs[index][nbytes:]
        return address

    @reporting
    def register(self, memory: NDArray[np.uint8], read_only: bool = False) -> int | None:
        try:
            runtime.hostRegister(memory.ctypes.data, memory.nbytes, PORTABLE_AND_MAPPED | READ_ONLY * read_only)
        except runtime.CUDARuntimeError:
            return None
        self._registered[memory.ctypes.data] = memory
        return int(runtime.pointerGetAttributes(memory.ctypes.data).devicePointer)

    @reporting
    def unregister(self, memory: NDArray[np.uint8]) -> None:
        runtime.hostUnregister(memory.ctypes.data)
        del self._registered[memory.ctypes.data]

    @reporting
    def upload(self, buffer: Buffer, data: NDArray[np.uint8]) -> None:
        transfer = self._transfers.take(data.size)
        transfer.data[: data.size] = data
        self._transfer(transfer.address, buffer.row_bytes, buffer.address, buffer.stride, buffer)
        transfer.done.record(self._main)
        self._transfers.give_back_when_done(transfer)

    @reporting
    def download(self, buffer: Buffer) -> Callable[[], NDArray[np.uint8]]:
        nbytes = len(buffer) * buffer.row_bytes
        transfer = self._transfers.take(nbytes)
        self._transfer(buffer.address, buffer.stride, transfer.address, buffer.row_bytes, buffer)
        transfer.done.record(self._main)

        @reporting
        def wait() -> NDArray[np.uint8]:
            transfer.done.synchronize()
            data = transfer.data[:nbytes].copy()
            self._transfers.give_back(transfer)
            return data

        return wait

    @reporting
    def copy(self, source: Buffer, target: Buffer) -> None:
        self._copy(source.address, source.stride, target.address, target.stride, source)

    @reporting
    def launch(self, file: str, instance: str, launch: Launch) -> None:
        kernel = self._kernels.get(instance)
        if kernel is None:
            kernel = self._kernels[instance] = Kernel(file, instance, self._card.capability, launch)
        kernel.parameters.raw = b"".join(launch.parameters)
        config = self._pdl if self._follows_kernel else self._plain
        config.gridDimX, config.gridDimY, config.gridDimZ = (*launch.grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes, config.hStream = launch.shared_bytes, cu.CUstream(self._stream.ptr)
        check(cu.cuLaunchKernelEx(config, kernel.function, ctypes.addressof(kernel.pointers), 0)[0], instance)
        self._follows_kernel = True

    @reporting
    def branch(self, work: Callable[[], None], link: bool = False) -> Callable[[], None]:
        """In a graph, PDL reaches across a fork and a join too: a kernel then awaits all that it depends on."""
        side, joined = self._sides[link], cupy.cuda.Event(disable_timing=True)
        self._forked.record(self._main)
        side.wait_event(self._forked)
        follows_kernel, self._stream = self._follows_kernel, side
        self._follows_kernel &= self._main.is_capturing()
        try:
            work()
        finally:
            self._follows_kernel, self._stream = follows_kernel, self._main
        joined.record(side)

        @reporting
        def join() -> None:
            self._main.wait_event(joined)
            self._follows_kernel &= self._main.is_capturing()

        return join

    @reporting
    @without_collection()
    def record(self, step: Callable[[], object]) -> Callable[[], None]:
        self._follows_kernel = False
        self._main.begin_capture(runtime.streamCaptureModeThreadLocal)
        try:
            step()
        except BaseException:
            with suppress(*CUDA_ERRORS):
                self._main.end_capture()
            raise
        finally:
            self._follows_kernel = False
        graph = self._main.end_capture()
        graph.upload(self._main)

        @reporting
        def replay() -> None:
            graph.launch(self._main)
            self._follows_kernel = False

        return replay

    @reporting
    def synchronize(self) -> None:
        self._main.synchronize()
        self._follows_kernel = False

    @reporting
    def bandwidths(self) -> Bandwidths:
        def bytes_per_second(source: int, target: int, nbytes: int, repeats: int) -> float:
            self.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                runtime.memcpyAsync(target, source, nbytes, runtime.memcpyDefault, self._main.ptr)
            self.synchronize()
            return repeats * nbytes / (time.perf_counter() - start)

        nbytes = 512 << 20  # far more than L2 holds
        first, second = cupy.cuda.Memory(nbytes), cupy.cuda.Memory(nbytes)
        host = cupy.cuda.PinnedMemory(nbytes // 8)
        return Bandwidths(
            memory=2 * max(bytes_per_second(first.ptr, second.ptr, nbytes, 20) for _ in range(3)),  # read and written
            link=max(bytes_per_second(host.ptr, first.ptr, nbytes // 8, 10) for _ in range(3)),
        )

    def close(self) -> None:
        with suppress(*CUDA_ERRORS, DeviceError):  # after a failure nothing is given back before the process ends
            for stream in (self._main, *self._sides):
                stream.synchronize()
            while self._allocations:
                runtime.free(self._allocations.pop())
            while self._registered:
                self.unregister(next(iter(self._registered.values())))

    def _allocate_zeros(self, nbytes: int) -> int:
        address: int = runtime.malloc(nbytes)
        self._allocations.append(address)
        runtime.memsetAsync(address, 0, nbytes, self._main.ptr)
        self._follows_kernel = False
        return address

    def _transfer(self, source: int, source_stride: int, target: int, target_stride: int, shape: Buffer) -> None:
        """A copy between VRAM and pinned RAM. `transfer.cu` says why a small one is a kernel."""
        nbytes, is_contiguous = len(shape) * shape.row_bytes, len(shape) == 1 or source_stride == target_stride
        if not (is_contiguous and 0 < nbytes <= MOST_KERNEL_TRANSFER_BYTES and (source | target | nbytes) % 4 == 0):
            self._copy(source, source_stride, target, target_stride, shape)
            return
        parameters = [struct.pack("Q", source), struct.pack("Q", target), struct.pack("i", nbytes // 4)]
        self._follows_kernel = False
        self.launch("transfer", "transfer<256>", Launch((-(-nbytes // 1024),), 256, 0, parameters))
        self._follows_kernel = False

    def _copy(self, source: int, source_stride: int, target: int, target_stride: int, shape: Buffer) -> None:
        rows, width, kind, stream = len(shape), shape.row_bytes, runtime.memcpyDefault, self._main.ptr
        if rows == 1 or source_stride == target_stride == width:
            runtime.memcpyAsync(target, source, rows * width, kind, stream)
        elif rows and width:
            runtime.memcpy2DAsync(target, target_stride, source, source_stride, width, rows, kind, stream)
        self._follows_kernel = False
