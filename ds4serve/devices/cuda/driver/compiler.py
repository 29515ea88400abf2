"""Compiling one instance of a kernel template with NVRTC. It needs no GPU, and keeps its results on disk."""

import hashlib
import os
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from ds4serve.errors import DeviceError
from ds4serve.weights.sources import cache_folder

HOPPER = 90  # the only capability that has the instructions of hopper*.cu
KERNELS = Path(__file__).parents[1] / "kernels"
HEADERS = (*sorted(KERNELS.glob("*.cuh")), *sorted(KERNELS.parents[1].glob("*.h")))

# Without --fmad=false the compiler would fuse some products and sums, and not the same ones in every kernel.
OPTIONS = ("--std=c++20", "--fmad=false", "-default-device", "--ptxas-options=-v", "--generate-line-info")


@dataclass(frozen=True)
class Compiled:
    symbol: str
    log: str  # has the registers, spills and shared memory
    cubin: bytes


def compile_kernel(file: str, instance: str, capability: int) -> Compiled:
    """`instance` is a C++ name such as `norm<1024,256>`, and `file` the stem of the .cu file that defines it."""
    from cupy.cuda import nvrtc

    key = hashlib.sha256(repr((_sources(file), instance, OPTIONS, nvrtc.getVersion())).encode()).hexdigest()
    path = cache_folder() / "kernels" / f"sm_{capability}" / f"{file}-{key[:24]}"
    with suppress(OSError, ValueError):
        digest, content = path.read_bytes().split(b"\0", 1)
        if digest == _digest(content):
            symbol, log, cubin = content.split(b"\0", 2)
            return Compiled(symbol.decode(), log.decode(), cubin)

    program = nvrtc.createProgram((KERNELS / f"{file}.cu").read_text(), f"{file}.cu", [], [])
    try:
        nvrtc.addNameExpression(program, instance)
        nvrtc.compileProgram(program, [*OPTIONS, f"-arch={_target(capability)}", f"-I{KERNELS}"])
        log = nvrtc.getProgramLog(program).replace("\0", "")
        cubin = nvrtc.getCUBIN(program) + b"\0"  # CuPy drops the last byte, as if it ended a string
        compiled = Compiled(nvrtc.getLoweredName(program, instance), log, cubin)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise DeviceError(f"{instance} doesn't compile for sm_{capability}: {log}") from error
    finally:
        nvrtc.destroyProgram(program)
    with suppress(OSError):  # a read-only home only costs time
        _store(path, b"\0".join((compiled.symbol.encode(), compiled.log.encode(), compiled.cubin)))
    return compiled


def _target(capability: int) -> str:
    return "sm_90a" if capability == HOPPER else f"sm_{capability}"


@cache
def _sources(file: str) -> bytes:
    return _digest(b"".join(path.read_bytes() for path in (*HEADERS, KERNELS / f"{file}.cu")))


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _store(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    handle, partial = tempfile.mkstemp(dir=path.parent)
    with os.fdopen(handle, "wb") as out:
        out.write(_digest(content) + b"\0" + content)
    Path(partial).replace(path)
