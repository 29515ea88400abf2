"""Several arrays side by side in one buffer, so that a single write uploads them all."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ds4serve.devices.buffers import Buffer

ALIGNMENT = 64

Arrays = Mapping[str, NDArray[Any]]


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def packed_bytes(arrays: Arrays) -> int:
    return sum(aligned(array.nbytes) for array in arrays.values())


def packed_buffers(room: Buffer, arrays: Arrays) -> dict[str, Buffer]:
    """Where each array lies on the device. The first is at the start of `room`."""
    addresses = accumulate((aligned(array.nbytes) for array in arrays.values()), initial=room.address)
    return {
        name: Buffer.contiguous(address, array.shape, array.dtype)
        for (name, array), address in zip(arrays.items(), addresses, strict=False)
    }


class PackedInputs:
    """The host's copy: fill `arrays`, which are views of `bytes`, and write those to `target`."""

    def __init__(self, room: Buffer, blanks: Arrays) -> None:
        self.bytes = np.zeros(packed_bytes(blanks), np.uint8)
        self.target, self.arrays = room[: len(self.bytes)], dict[str, NDArray[Any]]()
        for name, buffer in packed_buffers(room, blanks).items():
            self.arrays[name] = np.ndarray(buffer.shape, buffer.dtype, self.bytes, buffer.address - room.address)
            self.arrays[name][...] = blanks[name]
        self._blank = self.bytes.copy()

    def clear(self) -> None:
        self.bytes[:] = self._blank
