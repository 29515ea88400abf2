"""Counting the ops that a device is given, which shows that a long step is advancing."""

from typing import Any, cast

from ds4serve.devices.device import Device
from ds4serve.devices.ops import Ops


class CountingOps:
    def __init__(self, inner: Ops) -> None:
        self._inner = inner
        self.count = 0

    def __getattr__(self, name: str) -> Any:
        self.count += 1
        return getattr(self._inner, name)


class CountingDevice:
    def __init__(self, inner: Device) -> None:
        self._inner = inner
        self.ops = CountingOps(inner.ops)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)


def counting(device: Device) -> tuple[Device, CountingOps]:
    """A device that does all that the given one does, and its counter."""
    wrapper = CountingDevice(device)
    return cast(Device, wrapper), wrapper.ops
