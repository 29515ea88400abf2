"""Here `device` and `rig` run on each instruction set that this processor has."""

import pytest

from ds4serve.devices.checked import CheckedDevice
from ds4serve.devices.cpu.device import CpuDevice
from ds4serve.devices.cpu.library import instruction_sets
from ds4serve.devices.device import Workload
from tests.devices.rig import CONTEXT, ROW_COUNTS


@pytest.fixture(params=["avx2", "portable"])
def backend(request):
    if request.param not in instruction_sets():
        pytest.skip(f"this processor lacks {request.param}")
    return request.param


@pytest.fixture
def workload(model):
    return Workload(model, max(ROW_COUNTS), decode_rows=16, logit_rows=33, context=CONTEXT)


@pytest.fixture
def device(backend, workload):
    device = CheckedDevice(CpuDevice(workload, 2, backend))
    yield device
    device.close()
