"""Which kernels a full-size model launches, found without a GPU or weights."""

from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import count

import numpy as np

from ds4serve.bench.synthetic import synthetic_drafter, synthetic_headers
from ds4serve.devices.checked import CheckedDevice
from ds4serve.devices.cuda.device import FOOTPRINT, CudaDevice
from ds4serve.engine.plan.host_ram import HostRam
from ds4serve.engine.plan.planner import Machine, plan_memory
from ds4serve.engine.runner.runner import Runner
from ds4serve.engine.runner.warmup import warm_up
from ds4serve.models.architectures import Architecture
from ds4serve.settings import EngineSettings
from ds4serve.weights.file import ModelFile
from ds4serve.weights.writer import unwritten


class DryDriver:
    sms = 132

    def __init__(self, hopper=True):
        self.hopper = hopper
        self.launches = {}
        self.addresses = count(1 << 40, 1 << 40)

    def allocate(self, nbytes):
        return next(self.addresses)

    def register(self, memory, read_only=False):
        return memory.ctypes.data

    def download(self, buffer):
        return lambda: np.zeros(len(buffer) * buffer.row_bytes, np.uint8)

    def launch(self, file, instance, launch):
        self.launches[file, instance] = launch

    def record(self, step):
        step()
        return lambda: None

    def branch(self, work, link=False):
        work()
        return lambda: None

    def upload(self, *_):
        pass

    bandwidths = copy = synchronize = unregister = close = upload


@contextmanager
def dry_runner(folder, shape, layers, experts=None, hopper=True, ram=None, drafts=False, **flags):
    """A runner, and its driver's {(file, instance): launch}."""
    headers, path = synthetic_headers(shape, layers, experts), folder / "zeros"
    tensors = {name: replace(tensor, path=path, offset=0) for name, tensor in headers.tensors.items()}
    with path.open("wb") as zeros:
        zeros.truncate(max(tensor.nbytes for tensor in tensors.values()))
    draft = unwritten(path, *synthetic_drafter(shape, layers, experts)) if drafts else None
    draft = draft and replace(draft, tensors={name: replace(each, offset=0) for name, each in draft.tensors.items()})
    architecture = Architecture(ModelFile((path,), headers.metadata, tensors), draft)
    settings = EngineSettings(expert_cache="50%", **flags)
    plan = plan_memory(architecture, settings, FOOTPRINT, Machine("cuda", 80 << 30, ram=ram or HostRam()))
    driver = DryDriver(hopper)
    with closing(CheckedDevice(CudaDevice(plan.workload, driver))) as device:
        yield Runner(device, architecture, plan, kv_rounding=True), driver.launches


def launches_of(*model, decode_only=False, **options):
    """Those for loading the model and warming it up, or for its decode steps."""
    with dry_runner(*model, **options) as (runner, launches):
        if decode_only:
            launches.clear()
            runner.plan = replace(runner.plan, recorded_chunks=())
            runner.record()
        else:
            warm_up(runner)
    return launches
