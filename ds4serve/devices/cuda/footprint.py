"""What things cost in VRAM."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import cast

import numpy as np

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.cuda.driver.interface import Driver
from ds4serve.devices.cuda.launches.experts import CudaExpertCache, LayerSlots, Lookahead
from ds4serve.devices.cuda.launches.fusion import fuse
from ds4serve.devices.cuda.launches.launcher import Launcher
from ds4serve.devices.cuda.launches.ops import OpLaunches
from ds4serve.devices.cuda.launches.prefetch import Prefetcher
from ds4serve.devices.cuda.launches.scratch import Scratch
from ds4serve.devices.cuda.layouts import packed_bytes, padded
from ds4serve.devices.cuda.weights.fetch import ExpertSource
from ds4serve.devices.device import Workload
from ds4serve.devices.expert_cache import ExpertTensors
from ds4serve.devices.ops.base import Op
from ds4serve.devices.ops.moe import Experts
from ds4serve.weights.tensor import Tensor

_NOWHERE = Buffer.contiguous(0, (1,), np.uint8)


class CudaFootprint:
    cache_dtype = np.dtype(np.float16)

    def operand_bytes(self, rows: int, columns: int) -> int:
        return 2 * rows * padded(columns)

    def matrix_bytes(self, tensors: Sequence[Tensor]) -> int:
        return packed_bytes(tensors)

    def slot_bytes(self, layer: ExpertTensors) -> int:
        return packed_bytes(layer.parts)

    def staging_bytes(self, layers: Sequence[ExpertTensors], workload: Workload) -> int:
        return self.staging_slots_bytes(layers, workload) + self.prefetch_bytes(layers, workload)

    def prefetch_bytes(self, layers: Sequence[ExpertTensors], workload: Workload) -> int:
        return Prefetcher.nbytes(layers) if workload.prefetch else 0

    def staging_slots_bytes(self, layers: Sequence[ExpertTensors], workload: Workload) -> int:
        """Room for all the experts that one step can choose in one layer."""
        pairs = max(workload.rows, workload.decode_rows) * workload.experts_used
        return min(layers[0].count, pairs) * max(map(self.slot_bytes, layers))

    def scratch_bytes(self, ops: Iterable[Op]) -> int:
        """A dry run of the launches, as on Hopper, where they take the most."""
        driver = SimpleNamespace(sms=1, hopper=True, branch=lambda work, link=False: work())
        launch, scratch = _NoLauncher(cast(Driver, driver)), Scratch(range(1 << 62))
        launches = OpLaunches(launch, scratch, _NOWHERE, _NOWHERE)
        launches.run(fuse(_on_resident_experts(op, launch) if isinstance(op, Experts) else op for op in ops))
        return scratch.most_bytes


class _NoLauncher(Launcher):
    def __call__(self, *arguments: object, **options: object) -> None:
        pass


def _on_resident_experts(op: Experts, launch: Launcher) -> Experts:
    """The op, on a cache of its layer alone. Misses take no scratch of their own."""
    layer = op.cache.layers[op.layer]
    places = [LayerSlots.of(ExpertSource(launch, layer, None, 0), layer, 0, _NOWHERE, None)]
    lookahead = Lookahead(_NOWHERE, _NOWHERE)
    cache = CudaExpertCache((layer,), (0,), op.cache.table, places, {0}, lookahead, lambda: None, None)
    return replace(op, cache=cache, layer=0)
