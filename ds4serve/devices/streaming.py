"""The disk as the source of experts: how a back end is to read it, and what came of that."""

import mmap
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ds4serve.devices.experts import ExpertCache

ALIGNMENT = 4096  # of a direct read's offset, length and memory


@dataclass(frozen=True)
class Streaming:
    direct: bool = False  # past the page cache, where the file system allows it
    in_ram: bool = False  # the file lies in tmpfs
    chunk_bytes: int = 2 << 20
    timeout_seconds: float = 30.0


@dataclass(frozen=True)
class Reads:
    """One step's."""

    nbytes: int  # of experts, those that were read ahead in vain too
    stalled_seconds: float  # with nothing to do but wait for the disk
    lost_rows: tuple[int, ...] = ()  # they needed something that couldn't be read, and came out as NaN
    failure: str | None = None  # why


@dataclass(frozen=True, eq=False)
class StreamedCache(ExpertCache):
    """A cache whose misses are read from the file. A read that fails costs only the rows that needed it."""

    end_step: Callable[[], Reads]  # after a step's last op; until then, a lost row stays lost


def open_direct(path: Path) -> int | None:
    """A descriptor that reads past the page cache, or None if the file system refuses that."""
    if not hasattr(os, "O_DIRECT"):
        return None
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)
    except OSError:
        return None
    try:
        os.preadv(descriptor, [mmap.mmap(-1, ALIGNMENT)], 0)  # some refuse only here
    except OSError:
        os.close(descriptor)
        return None
    return descriptor


def allows_direct_reads(path: Path) -> bool:
    descriptor = open_direct(path)
    if descriptor is not None:
        os.close(descriptor)
    return descriptor is not None
