"""Large output files: written by many threads, and given their name only when whole."""

import ctypes
import fcntl
import mmap
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ds4serve.errors import UserError
from ds4serve.weights.progress import size_text

_MADV_POPULATE_WRITE = 23  # Linux 5.14 and later


def check_room(folder: Path, needed_bytes: int, purpose: str) -> None:
    free_bytes = shutil.disk_usage(folder).free
    if needed_bytes > free_bytes:
        raise UserError(f"{purpose} needs {size_text(needed_bytes)}, but {folder} has {size_text(free_bytes)} free")


@contextmanager
def whole_or_absent(path: Path) -> Iterator[Path]:
    """Gives an empty draft to write, which replaces `path` if the block succeeds and is removed if it doesn't.

    The draft's name is fixed, so what a killed process leaves behind is reused by the next attempt.
    """
    try:
        if path.exists() and not path.is_file():
            raise UserError(f"can't write {path}: it is a {'folder' if path.is_dir() else 'special file'}")
        draft = path.with_name(path.name + ".partial")
        with draft.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if not os.path.samestat(os.fstat(file.fileno()), draft.stat()):  # renamed since we opened it
                    raise BlockingIOError
            except (BlockingIOError, FileNotFoundError):
                raise UserError(f"can't write {path}: another process is writing it") from None
            try:
                file.truncate(0)
                yield draft
                os.fsync(file.fileno())
                draft.replace(path)
            except BaseException:
                draft.unlink(missing_ok=True)
                raise
    except OSError as error:
        raise UserError(f"can't write {path}: {error.strerror or error}") from None


class ParallelFile:
    """Lets threads fill different parts of one file at once.

    The kernel serializes `write` calls on a file, so we copy into a mapping instead. A page fault on a full disk
    would end the process, so each range's pages are first requested with madvise. Where that fails, for want of
    room or of support, `pwrite` does the job or tells why it can't be done.
    """

    def __init__(self, descriptor: int, size_bytes: int) -> None:
        os.ftruncate(descriptor, size_bytes)
        self._descriptor = descriptor
        self._madvise = ctypes.CDLL(None).madvise  # unlike mmap.madvise, this releases the GIL
        self._madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
        self._mapped: NDArray[np.uint8] | None = None
        if sys.platform == "linux":
            with suppress(OSError):
                self._mapped = np.frombuffer(mmap.mmap(descriptor, size_bytes), np.uint8)

    def write(self, data: NDArray[np.uint8], offset: int) -> None:
        if self._mapped is not None:
            lead = offset % mmap.PAGESIZE
            pages = (self._mapped.ctypes.data + offset - lead, lead + data.size)
            if self._madvise(*pages, _MADV_POPULATE_WRITE) == 0:
                self._mapped[offset : offset + data.size] = data
                self._madvise(*pages, mmap.MADV_DONTNEED)  # the file keeps them; our resident size stays small
                return
        done = 0
        while done < data.size:
            done += os.pwrite(self._descriptor, data[done:].data, offset + done)
