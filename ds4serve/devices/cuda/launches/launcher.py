"""The one way to launch a kernel: Python values become the parameters that `views.cuh` declares."""

import struct
from functools import cache

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cuda.driver.interface import Driver, Launch
from ds4serve.devices.ops.base import Rows

# A Buffer or None is a View, an int is an int and a float a float. A tuple is a struct, with its scalars last.
Argument = Buffer | Rows | int | float | None | tuple["Argument", ...]

_view, _int, _float = (struct.Struct(layout).pack for layout in ("Qq", "i", "f"))


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


@cache
def instance(template: str, *constants: int | str) -> str:
    """A template's name with its constants, as C++ writes it."""
    return f"{template}<{','.join([c if isinstance(c, str) else str(int(c)) for c in constants])}>"


def threads_for_row(width: int, most: int = 1024) -> int:
    """A power of two, and enough for four numbers each."""
    return min(max(1 << (divide_up(width, 4) - 1).bit_length(), 32), most)


class Launcher:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.recording = False

    def __call__(
        self,
        file: str,
        kernel: str,
        grid: tuple[int, ...],
        threads: int,
        *arguments: Argument,
        shared_bytes: int = 0,
        alone: bool = False,
    ) -> None:
        if 0 not in grid:
            self.driver.launch(file, kernel, Launch(grid, threads, shared_bytes, _pack_each(arguments), alone))

    def row_blocks(self, rows: int, others: int) -> int:
        """A block of `dots.cuh` loads its weights once and loops over rows, so a few for each SM are best."""
        return min(divide_up(rows, 8), divide_up(8 * self.driver.sms, others))


def _pack_each(arguments: tuple[Argument, ...]) -> list[bytes]:
    """An eager step spends much of its time here, so the commonest kinds need no further call."""
    return [
        _view(each.address, each.stride) if type(each) is Buffer else _int(each) if type(each) is int else _pack(each)
        for each in arguments
    ]


def _pack(argument: Argument) -> bytes:
    if argument is None:
        return _view(0, 0)
    if isinstance(argument, float):
        return _float(argument)
    if isinstance(argument, Rows):
        argument = (argument.tokens, argument.positions, argument.slots, argument.firsts, argument.page_table)
    if isinstance(argument, tuple):
        fields = b"".join(_pack_each(argument))
        return fields + bytes(-len(fields) % 8)
    return _int(argument)
