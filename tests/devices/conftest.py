"""Every test that asks for `device` or `rig` runs on each back end."""

import pytest

from ds4serve.devices.device import Workload
from tests.devices.backends import BACKENDS, open_backend
from tests.devices.rig import CONTEXT, PLAIN, ROW_COUNTS, Rig


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def model():
    """The dimensions that the device is opened for. Override or parametrize it."""
    return PLAIN


@pytest.fixture
def device(backend, model):
    device = open_backend(backend, Workload(model, max(ROW_COUNTS), decode_rows=16, logit_rows=33, context=CONTEXT))
    yield device
    device.close()


@pytest.fixture
def rig(device, backend, tmp_path):
    return Rig(device, backend, tmp_path)
