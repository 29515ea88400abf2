"""The launches of the gated delta rule."""

from ds4serve.devices.cuda.launches.base import Launches
from ds4serve.devices.cuda.launches.launcher import divide_up, instance
from ds4serve.devices.ops.delta import DELTA_DIM, DeltaRule

SCAN_BYTES = 2 * 16 * 4 * (292 + 4 * 92)  # two tiles of 16 rows, and their results' shares


class DeltaLaunches(Launches):
    def delta_rule(self, op: DeltaRule) -> None:
        layer, rows, (count, channels), heads = op.layer, op.rows, op.qkv.shape, len(op.layer.rates)
        parts, per_channel = channels // DELTA_DIM, len(layer.bias) > heads
        shape = instance("Delta", (parts - heads) // 2, heads, per_channel, layer.sigmoid_gate)
        held = 0 if rows.one_each else count
        prepared = self._scratch.take(held, channels + 4 * heads + per_channel * len(layer.bias))
        inputs = (op.qkv, op.gates, op.betas, op.decays, layer.convolution.taps, layer.convolution.ring)
        own = (layer.rates, layer.bias, layer.norm.weight, layer.state, op.out, prepared)
        results, scalars = (
            self._scratch.take(held, heads * DELTA_DIM),
            (float(layer.norm.epsilon), float(layer.floor), count, len(rows.saves)),
        )
        p = (*inputs, *own, results, rows, rows.saves, *scalars)
        if rows.one_each:
            self._launch("delta", instance("delta_step", shape), (heads, count), 512, p)
            return
        self._launch("delta", instance("delta_prepare", shape), (divide_up(count, 8), divide_up(parts + 1, 4)), 128, p)
        self._launch(
            "delta",
            instance("delta_scan", shape),
            (4, heads),
            256,
            p,
            shared_bytes=SCAN_BYTES + per_channel * 128 * DELTA_DIM,
        )
        self._launch("delta", instance("delta_gate", shape), (count, divide_up(heads, 8)), 256, p)
        self._remember(op.qkv, layer.convolution.ring, rows)
