"""Linear attention: "Gated Delta Networks" (Yang et al., 2024).

Each head keeps one matrix for a sequence of any length, instead of a key and a value for each token.
"""

from collections.abc import Iterator

from ds4serve.devices.ops.base import Op
from ds4serve.devices.ops.delta import DELTA_DIM, TAPS, DeltaLayer, DeltaRule, recent_floats
from ds4serve.devices.ops.dense import Matmul
from ds4serve.models.builder import Builder, Flow
from ds4serve.weights.tensor import Derived


class GatedDeltaNet:
    needs_exact = False

    def __init__(self, b: Builder, sigmoid_gate: bool = False) -> None:
        """Without `sigmoid_gate`, the output's gate is SiLU."""
        keys = b.keys
        heads, key_heads = keys.integer("ssm.time_step_rank", most=1024), keys.integer("ssm.group_count", most=1024)
        keys.fixed("ssm.conv_kernel", TAPS)
        keys.fixed("ssm.state_size", DELTA_DIM)
        keys.require(heads % key_heads == 0, "the delta rule's key heads must divide its value heads")
        inner, channels = keys.fixed("ssm.inner_size", heads * DELTA_DIM), (2 * key_heads + heads) * DELTA_DIM

        self._widths = (channels, inner, heads, heads)
        self._input = b.device.matrix(
            *b.tensors(b.width, {"attn_qkv": channels, "attn_gate": inner}, "attn_qkv_gate"),
            *b.tensors(b.width, {"ssm_beta": heads, "ssm_alpha": heads}, "ssm_beta_alpha"),
        )
        taps = b.constant("ssm_conv1d", channels, TAPS)
        decay = b.constant("ssm_a", heads), b.constant("ssm_dt.bias", heads)
        state = b.per_sequence(heads, DELTA_DIM**2), b.per_sequence(heads, recent_floats(per_channel=False))
        self._layer = DeltaLayer(taps, *decay, b.norm("ssm_norm", DELTA_DIM), sigmoid_gate, *state)
        self._output = b.matrix(inner, {"ssm_out": b.width})
        self._projected, self._attended = b.activation("projected", sum(self._widths)), b.operand("attended", inner)

    def ops(self, flow: Flow) -> Iterator[Op]:
        projected, attended = self._projected(flow.rows.count), self._attended(flow.rows.count)
        qkv, gates, betas, decays = projected.split(*self._widths)
        yield Matmul(self._input, flow.x, projected)
        yield DeltaRule(self._layer, qkv, gates, betas, decays, attended, flow.rows)
        yield Matmul(self._output, attended, flow.out, flow.scale, flow.add)


class KimiDeltaAttention:
    """KDA, from "Kimi Linear" (2025): each key channel has its own decay. Decays and gates come through a low rank."""

    needs_exact = False

    def __init__(self, b: Builder) -> None:
        keys, heads = b.keys, b.keys.integer("attention.head_count", most=1024)
        keys.fixed("ssm.conv_kernel", TAPS)
        inner, floor = heads * keys.fixed("kda.head_dim", DELTA_DIM), keys.get("kda.gate_lower_bound")
        valid = isinstance(floor, int | float) and -1e30 < floor < 0
        keys.require(valid or floor is None, "kda.gate_lower_bound must be negative")

        projections = b.tensors(b.width, {f"attn_{part}": inner for part in "qkv"}, "attn_qkv")
        self._input = b.device.matrix(*projections, b.tensor("ssm_beta", heads, b.width))
        self._low_ranks = [
            (b.matrix(b.width, {f"ssm_{name}_a": DELTA_DIM}), b.matrix(DELTA_DIM, {f"ssm_{name}_b": inner}))
            for name in "fg"
        ]
        taps = b.device.constant(Derived.stacked(*(b.taps(f"ssm_conv1d_{part}", inner, TAPS) for part in "qkv")))
        state = b.per_sequence(heads, DELTA_DIM**2), b.per_sequence(heads, recent_floats(per_channel=True))
        decay, norm = (b.constant("ssm_a", heads), b.constant("ssm_dt.bias", inner)), b.norm("ssm_norm", DELTA_DIM)
        self._layer = DeltaLayer(taps, *decay, norm, True, *state, floor if valid else 0.0)
        self._output = b.matrix(inner, {"attn_output": b.width})
        self._projected, self._expanded = (
            b.activation("projected", 3 * inner + heads),
            b.activation("queries", 2 * inner),
        )
        self._narrow, self._attended = b.operand("latent", DELTA_DIM), b.operand("attended", inner)

    def ops(self, flow: Flow) -> Iterator[Op]:
        n = flow.rows.count
        projected, narrow, attended = self._projected(n), self._narrow(n), self._attended(n)
        inner = attended.shape[1]
        (qkv, betas), (decays, gates) = (
            projected.split(3 * inner, len(self._layer.rates)),
            self._expanded(n).split(inner, inner),
        )
        for (down, up), out in zip(self._low_ranks, (decays, gates), strict=True):
            yield Matmul(down, flow.x, narrow)
            yield Matmul(up, narrow, out)
        yield Matmul(self._input, flow.x, projected)
        yield DeltaRule(self._layer, qkv, gates, betas, decays, attended, flow.rows)
        yield Matmul(self._output, attended, flow.out, flow.scale, flow.add)
