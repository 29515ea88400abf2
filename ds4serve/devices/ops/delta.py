"""Linear attention by the gated delta rule, and the short convolution before it."""

from dataclasses import dataclass, replace

from ds4serve.devices.buffers import Buffer
from ds4serve.devices.ops.base import ANY, Dtype, Op, Rows, aligned_rows, expect, require
from ds4serve.devices.ops.dense import RmsNorm

TAPS = 4
DELTA_DIM = 128  # of a head's keys, and of its values
UNIT_EPSILON = 1e-6
CHUNK = 16  # a back end may bring S up to date only at multiples of this position


def recent_floats(per_channel: bool) -> int:
    """A head's room besides S: the convolution's last inputs, and the tokens of an unfinished chunk.

    Each token has a key and a value in fp16, four scalars, and perhaps a decay for each channel.
    """
    return (TAPS - 1) * 3 * DELTA_DIM + (CHUNK - 1) * (DELTA_DIM + 4 + per_channel * DELTA_DIM)


@dataclass(frozen=True)
class Convolution:
    """For each channel, silu(sum_t taps_t * x[position - (3 - t) * dilation]). Before the start, x is 0."""

    taps: Buffer  # [channels, TAPS]
    ring: Buffer  # [slots, 3 * dilation + 1, channels]: the latest inputs, by position

    @property
    def dilation(self) -> int:
        return self.ring.shape[1] // (TAPS - 1)

    def check(self, channels: int) -> None:
        expect("the taps", self.taps, channels, TAPS)
        expect("the ring", self.ring, ANY, (TAPS - 1) * max(self.dilation, 1) + 1, channels)


@dataclass(frozen=True)
class DeltaLayer:
    taps: Buffer  # [channels, TAPS]
    rates: Buffer  # [heads], negative
    bias: Buffer  # [heads], or [heads * 128] for a decay in each key channel
    norm: RmsNorm  # of one head's result
    sigmoid_gate: bool  # else SiLU
    state: Buffer  # [slots, heads, 128 * 128]: each head's S, in whatever order its back end likes best
    recent: Buffer  # [slots, heads, recent_floats]: what the back end keeps of the latest tokens
    floor: float = 0.0  # of the decay's logarithm, if it has one

    @property
    def convolution(self) -> Convolution:
        """For a back end that goes token by token, and so keeps only a ring in `recent`."""
        return Convolution(self.taps, replace(self.recent, shape=(len(self.recent), TAPS, len(self.taps))))


@dataclass(frozen=True)
class DeltaRule(Op):
    """Advances each head's state S token by token, then carries it on in the slot and the saves.

    1. qkv goes through the convolution. Each query and key head is divided by sqrt(sum of squares + 1e-6), and a
       query by sqrt(128) too. Value head h uses query and key head h % key_heads.
    2. beta = sigmoid(betas), and d = e^(rate * softplus(decays + bias)).
       With a floor, d = e^(floor * sigmoid(-rate * (decays + bias))).
    3. From S = 0 at position 0: S = diag(d) S; S += k (beta (v - S'k))'; o = S'q.
    4. The operand out = norm(o) * gate(gates), head by head.

    A back end may take several tokens at once, if its rounding depends only on their positions.
    """

    layer: DeltaLayer
    qkv: Buffer  # [rows, (2 * key_heads + heads) * 128]
    gates: Buffer  # [rows, heads * 128]
    betas: Buffer  # [rows, heads]
    decays: Buffer  # [rows, len(bias)]
    out: Buffer
    rows: Rows

    def check(self, cache_dtype: Dtype) -> None:
        layer, (n, channels) = self.layer, aligned_rows("qkv", self.qkv, self.rows.check(), ANY)
        (heads,), (decays,) = expect("rates", layer.rates, ANY), expect("bias", layer.bias, ANY)
        key_heads, rest = divmod(channels - heads * DELTA_DIM, 2 * DELTA_DIM)
        require(key_heads > 0 and rest == 0 and heads % key_heads == 0, "qkv must hold queries, keys and values")
        require(decays in (heads, heads * DELTA_DIM), "there must be a decay for each head or each key channel")
        expect("the taps", layer.taps, channels, TAPS)
        layer.norm.check(n, DELTA_DIM)
        expect("the state", layer.state, ANY, heads, DELTA_DIM * DELTA_DIM)
        expect("the recent tokens", layer.recent, len(layer.state), heads, recent_floats(decays > heads))
        aligned_rows("gates", self.gates, n, heads * DELTA_DIM)
        expect("betas", self.betas, n, heads)
        expect("decays", self.decays, n, decays)
        expect("out", self.out, n, heads * DELTA_DIM, operand=True)

    def state_bytes(self, tokens: int) -> int:
        return self.layer.state.row_bytes + self.layer.recent.row_bytes

    def temporary_bytes(self) -> int:
        return len(self.qkv) * (self.qkv.row_bytes + self.gates.row_bytes)
