"""A `Driver` that runs the CUDA kernels on an x86-64 CPU, through emulator.h. It checks logic, not races or speed.

DS4SERVE_TEST_BACKENDS=tests.devices.cuda.emulator:open_emulated pytest tests/devices tests/models
"""

import ctypes
import hashlib
import mmap
import os
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from ds4serve.devices.cuda.device import CudaDevice
from ds4serve.devices.cuda.driver.compiler import HEADERS, KERNELS
from ds4serve.devices.device import Bandwidths

EMULATOR = Path(__file__).with_suffix(".h")
FLAGS = ["-std=c++20", "-O1", "-mavx2", "-mfma", "-mf16c", "-ffp-contract=off", "-fno-strict-aliasing", "-w", "-pipe"]
CHECKS = ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
FAULTS = {1: "its parameters differ from the launcher's", 2: "its threads deadlock", 3: "it overruns shared memory"}


@cache
def build(file, instance):
    side_by_side = "#define SIDE_BY_SIDE\n" * instance.startswith("receive")  # its blocks wait for each other
    source = f"""{side_by_side}#include "{EMULATOR}"
#include "{KERNELS / file}.cu"
extern "C" __attribute__((visibility("default")))
int run(const unsigned* launch, const char* parameters) {{ return emulator::run({instance}, launch, parameters); }}"""
    inputs = b"".join(path.read_bytes() for path in (EMULATOR, *HEADERS, KERNELS / f"{file}.cu"))
    folder = Path(tempfile.gettempdir()) / f"ds4serve-emulator-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    library = folder / f"{hashlib.sha256(inputs + source.encode()).hexdigest()}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        command = ["g++", *FLAGS, *CHECKS, "-fvisibility=hidden", "-shared", "-fPIC", "-xc++", "-", "-o", partial]
        subprocess.run(command, input=source, text=True, check=True, env=os.environ | {"LD_PRELOAD": ""})
        partial.replace(library)
    return ctypes.CDLL(str(library)).run


def rows_of(buffer):
    nbytes = max(len(buffer) - 1, 0) * buffer.stride + buffer.row_bytes
    memory = (ctypes.c_uint8 * nbytes).from_address(buffer.address)
    return np.ndarray((len(buffer), buffer.row_bytes), np.uint8, memory, strides=(buffer.stride, 1))


class Emulator:
    sms, hopper = 2, True

    def __init__(self):
        self.mappings, self.registered, self.recording = [], {}, None

    def keep(self, mapping):
        self.mappings.append(mapping)
        return np.frombuffer(mapping, np.uint8).ctypes.data

    def allocate(self, nbytes):
        return self.keep(mmap.mmap(-1, max(nbytes, 1)))

    def register(self, memory, read_only=False):
        self.registered[memory.ctypes.data] = memory
        return memory.ctypes.data

    def unregister(self, memory):
        del self.registered[memory.ctypes.data]

    def upload(self, buffer, data):
        rows_of(buffer)[:] = data.reshape(len(buffer), buffer.row_bytes)

    def download(self, buffer):
        data = rows_of(buffer).flatten()
        return lambda: data

    def copy(self, source, target):
        rows_of(target)[:] = rows_of(source)

    def launch(self, file, instance, launch):
        if self.recording is not None:
            self.recording.append((file, instance, launch))
            return
        sizes = [len(parameter) for parameter in launch.parameters]
        numbers = [*(*launch.grid, 1, 1)[:3], launch.threads, launch.shared_bytes, len(sizes), *sizes]
        fault = build(file, instance)((ctypes.c_uint * len(numbers))(*numbers), b"".join(launch.parameters))
        assert not fault, f"{instance}: {FAULTS[fault]}"

    def branch(self, work, link=False):
        work()
        return lambda: None

    def record(self, step):
        self.recording = launches = []
        try:
            step()
        finally:
            self.recording = None

        def replay():
            for launch in launches:
                self.launch(*launch)

        return replay

    def synchronize(self):
        pass

    def bandwidths(self):
        return Bandwidths(1.0, 1.0)

    def close(self):
        self.mappings.clear()
        self.registered.clear()


def open_emulated(workload):
    return CudaDevice(workload, Emulator())
