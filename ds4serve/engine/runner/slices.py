"""Running a prefill chunk a few layers at a time, so that streams can decode in the pauses."""

from collections.abc import Iterator
from dataclasses import replace

from ds4serve.devices.checked import CheckedDevice
from ds4serve.devices.ops.base import Op
from ds4serve.devices.ops.moe import Experts
from ds4serve.devices.ops.sampling import Sample
from ds4serve.engine.program import Program
from ds4serve.engine.runner.inputs import Inputs


class SlicedChunk:
    """Each slice ends after a layer's experts. It counts as a step for the expert cache and the disk."""

    def __init__(self, device: CheckedDevice, program: Program, inputs: Inputs, ops: Iterator[Op]) -> None:
        self._device, self._set_aside, self._inputs, self._ops = device, program.set_aside, inputs, ops
        self.is_paused = False

    def run(self, layers: int) -> None:
        """Launches the next layers or, if fewer are left, all the rest."""
        if self.is_paused:
            self._device.write(self._inputs.target, self._inputs.bytes)
            for live, aside in self._set_aside:
                self._device.copy(aside, live)
        self.is_paused = False
        self._device.run(self._next_ops(layers))
        if self.is_paused:
            for live, aside in self._set_aside:
                self._device.copy(live, aside)

    def _next_ops(self, layers: int) -> Iterator[Op]:
        for op in self._ops:
            if isinstance(op, Experts) and not (layers := layers - 1):
                self.is_paused = True
                yield replace(op, reads_ahead=False)  # other steps run before the next layer does
                return
            yield op
            if isinstance(op, Sample):  # a decode step would overwrite its results
                yield from self._ops
