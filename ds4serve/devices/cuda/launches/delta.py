"""The launches of the gated delta rule."""

import numpy as np

from ds4serve.devices.cuda.launches.base import Launches
from ds4serve.devices.cuda.launches.launcher import instance
from ds4serve.devices.ops.delta import CHUNK, DELTA_DIM, DeltaRule

PREPARED_ROWS = 49  # from here on, a kernel of its own prepares the whole chunks
SCAN_BLOCKS = 32  # for each head, so that several sequences can run side by side

# The sizes of the kernels' structs: with a decay for each head, and for each channel.
CHUNK_BYTES = (14_464, 23_680)
SHARED_BYTES = {"delta_step": (56_448, 73_344), "delta_prepare": (48_000, 64_896), "delta_scan": (84_864, 81_792)}


class DeltaLaunches(Launches):
    def delta_rule(self, op: DeltaRule) -> None:
        layer, rows, (count, channels), heads = op.layer, op.rows, op.qkv.shape, len(op.layer.rates)
        per_channel, prepared = len(layer.bias) > heads, count >= PREPARED_ROWS and not rows.one_each
        shape = instance("Delta", (channels // DELTA_DIM - heads) // 2, heads, per_channel, layer.sigmoid_gate)
        chunks = self._scratch.take(prepared * count // CHUNK * heads, CHUNK_BYTES[per_channel], dtype=np.uint8)
        inputs = (op.qkv, op.gates, op.betas, op.decays, layer.taps, layer.rates, layer.bias, layer.norm.weight)
        scalars = (float(layer.norm.epsilon), float(layer.floor), count, len(rows.saves))
        p = (*inputs, layer.state, layer.recent, op.out, chunks, rows, rows.saves, *scalars)
        blocks = {"delta_prepare": count // CHUNK, "delta_scan": SCAN_BLOCKS} if prepared else {"delta_step": count}
        for kernel, of_head in blocks.items():
            shared, alone = SHARED_BYTES[kernel][per_channel], kernel == "delta_prepare"
            self._launch("delta", instance(kernel, shape), (heads, of_head), 256, p, shared_bytes=shared, alone=alone)
