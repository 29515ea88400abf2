"""What the launches of all ops share."""

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cuda.launches.launcher import Launcher, divide_up, instance
from ds4serve.devices.cuda.launches.scratch import Scratch
from ds4serve.devices.ops.base import Rows


class Launches:
    def __init__(self, launch: Launcher, scratch: Scratch) -> None:
        self._launch, self._scratch = launch, scratch

    def _remember(self, x: Buffer, rings: Buffer, rows: Rows) -> None:
        """Stores x in the sequences' rings, and in those of the step's saves."""
        length, arguments = rings.shape[1], (x, rings, rows.saves, rows, rows.count, len(rows.saves))
        grid = (divide_up(x.row_bytes, 2048), length)
        self._launch("rows", instance("remember", length, x.row_bytes), grid, 256, *arguments)
