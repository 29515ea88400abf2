"""The back ends under test.

DS4SERVE_TEST_BACKENDS replaces the list. It takes comma-separated kinds, "half" for the reference that rounds as CUDA
does, or `module:function` for a function that makes a device from a `Workload` and rounds as CUDA does.
"""

import os
import pkgutil

import pytest

from ds4serve.devices.backends import open_device
from ds4serve.devices.checked import CheckedDevice
from ds4serve.devices.reference.device import ReferenceDevice

NAMES = (os.environ.get("DS4SERVE_TEST_BACKENDS") or "reference,half,cpu,cuda").split(",")
BACKENDS = [pytest.param(name, marks=[pytest.mark.gpu] if name == "cuda" else []) for name in NAMES]


def open_backend(name, workload):
    if name == "half":
        return CheckedDevice(ReferenceDevice(half=True))
    if ":" in name:
        device = pkgutil.resolve_name(name)(workload)
        return device if isinstance(device, CheckedDevice) else CheckedDevice(device)
    return open_device(name, workload, threads=2)
