"""delta_rule, over slots that hold NaN wherever nothing was written."""

from collections import defaultdict

import numpy as np
import pytest

from ds4serve.devices.ops.delta import DeltaLayer, DeltaRule, recent_floats
from tests.devices import equations
from tests.devices.rig import EPSILON, SEQUENCES, SLOTS, Run, assert_close, assert_same, inputs_of

DIM, LONGEST = 128, 150
both_decays = pytest.mark.parametrize("per_channel", [False, True], ids=["head", "channel"])


class Delta:
    """One layer, with random inputs for every position of every sequence."""

    def __init__(self, rig, key_heads=2, heads=4, per_channel=False, sigmoid_gate=False, floor=0.0):
        self.rig, self.key_heads, self.heads, self.sigmoid_gate = rig, key_heads, heads, sigmoid_gate
        self.widths = ((2 * key_heads + heads) * DIM, heads * DIM, heads * (DIM if per_channel else 1), heads)
        self.taps, self.rates = rig.normal(self.widths[0], 4, std=0.5), -np.exp(rig.normal(heads) - 2)
        (norm, self.weight), self.bias = rig.norm(DIM), rig.normal(self.widths[2])
        state = rig.arena(SLOTS, *(((heads, size), np.float32) for size in (DIM * DIM, recent_floats(per_channel))))
        self.layer = DeltaLayer(*map(rig.put, (self.taps, self.rates, self.bias)), norm, sigmoid_gate, *state, floor)
        self.x = defaultdict(lambda: rig.normal(LONGEST, sum(self.widths)))

    def op(self, x, rows):
        qkv, gates, decays, betas = x.split(*self.widths)
        return DeltaRule(self.layer, qkv, gates, betas, decays, self.rig.device.operand(*gates.shape), rows)

    def step(self, *runs, padding=0, **options):
        op = self.op(
            self.rig.strided(inputs_of(runs, self.x, padding)), self.rig.rows(runs, padding=padding, **options)
        )
        self.rig.run(op)
        return self.rig.read(op.out)[: op.rows.count - padding]

    def expected(self, run):
        """The paper's form: S = (I - beta k k') diag(decay) S + beta k v'."""
        qkv, gates, decays, betas = np.split(
            np.float64(self.x[run.slot][: run.span.stop]), np.cumsum(self.widths)[:-1], 1
        )
        parts = equations.convolve(qkv, self.taps).reshape(len(qkv), -1, DIM)
        unit, results = (
            parts / np.sqrt((parts**2).sum(-1, keepdims=True) + EPSILON),
            np.empty((len(qkv), self.heads, DIM)),
        )
        x, rates, floor = (decays + self.bias).reshape(len(qkv), self.heads, -1), self.rates[:, None], self.layer.floor
        decays = np.exp(floor / (1 + np.exp(rates * x)) if floor else rates * np.logaddexp(0, x))
        for head in range(self.heads):
            s, shared = np.zeros((DIM, DIM)), head % self.key_heads
            for t, beta in enumerate(equations.sigmoid(betas[:, head])):
                q, k, v = unit[t, shared], unit[t, self.key_heads + shared], parts[t, 2 * self.key_heads + head]
                s = decays[t, head][:, None] * s
                s = s - beta * np.outer(k, k @ s) + beta * np.outer(k, v)
                results[t, head] = q @ s / DIM**0.5
        gates = equations.sigmoid(gates) * (1 if self.sigmoid_gate else gates)
        return ((self.weight * equations.rms(results)).reshape(gates.shape) * gates)[run.span]


@pytest.fixture
def delta(rig):
    return Delta(rig)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"key_heads": 1, "heads": 3, "per_channel": True, "sigmoid_gate": True},
        {"heads": 2, "per_channel": True, "floor": -0.7},
    ],
    ids=["head", "channel", "channel and a floor"],
)
def test_the_state_follows_the_delta_rule_with_a_decay_for_each(rig, options):
    delta = Delta(rig, **options)
    for runs, decode in (([Run(2, 0, 50), Run(0, 0, 2)], False), ([Run(0, 2), Run(4, 0), Run(2, 50)], True)):
        expected = np.concatenate([delta.expected(run) for run in runs])
        assert_close(delta.step(*runs, padding=2, decode=decode), expected, rig.rounded)


@both_decays
def test_chunks_batch_mates_and_decode_give_the_same_bits(rig, per_channel):
    delta = Delta(rig, 1, 2, per_channel)
    delta.x[1], delta.x[2] = delta.x[0], np.full_like(delta.x[0], np.nan)
    whole, pieces, done = delta.step(Run(0, 0, LONGEST)), [], 0
    for length in (1, 2, 1, 1, 36, 1, 5, 1, 1, 17, 14, 70):
        mate = Run(2, done, 1)
        pieces.append(delta.step(mate, Run(1, done, length), padding=done % 3, decode=length == 1)[1:])
        done += length
    assert_same(np.concatenate(pieces), whole)


@pytest.mark.parametrize("length", [1, 21, 37])
def test_a_snapshot_goes_on_as_its_sequence_did(delta, length):
    delta.x[SEQUENCES] = delta.x[0]
    delta.step(Run(0, 0, 3))
    whole = delta.step(Run(0, 3, 50), saves=[(-1, SEQUENCES + 1), (length - 1, SEQUENCES)])
    assert_same(delta.step(Run(SEQUENCES, 3 + length, 5)), whole[length : length + 5])
    assert np.isnan(delta.rig.read(delta.layer.state)[SEQUENCES + 1]).all()


@both_decays
def test_a_long_step_of_several_sequences_gives_the_same_bits_and_snapshots(rig, per_channel):
    delta = Delta(rig, 1, 2, per_channel)
    delta.x.update(dict.fromkeys(range(SLOTS), delta.x[0]))
    whole = delta.step(Run(0, 0, LONGEST))
    delta.step(Run(1, 0, 15), Run(2, 0, 32), Run(3, 0, 20))
    runs = (Run(1, 15, 90), Run(3, 20, 7), Run(2, 32, 48))
    outputs = delta.step(*runs, padding=3, saves=[(32, 5), (53, 6), (93, 7)])
    assert_same(outputs, np.concatenate([whole[run.span] for run in runs]))
    later = [Run(slot, start, 2) for slot, start in ((1, 105), (2, 80), (3, 27), (5, 48), (6, 69), (7, 24))]
    assert_same(delta.step(*later), np.concatenate([whole[run.span] for run in later]))


@both_decays
@pytest.mark.parametrize("start", [0, 17, 28, 30])
def test_a_sequence_can_go_on_from_a_save_before_any_draft(rig, per_channel, start):
    delta = Delta(rig, 1, 2, per_channel)
    delta.x.update(dict.fromkeys(range(SLOTS), delta.x[0]))
    whole = delta.step(Run(0, 0, 40), Run(1, 0, start))[:40]
    saves = [(1 + i, 2 + i) for i in range(3)]
    assert_same(delta.step(Run(0, 40), Run(1, start, 4), padding=1, saves=saves)[1:], whole[start : start + 4])
    later = [Run(slot, start + 1 + i) for i, slot in enumerate((2, 3, 4, 1))]
    assert_same(delta.step(*later, decode=True), whole[start + 1 : start + 5])


def test_decays_that_underflow_and_keys_that_repeat_stay_accurate(rig):
    delta = Delta(rig, 1, 2, per_channel=True)
    x, channels = delta.x[0], delta.widths[0]
    x[:, :channels] = 30 * x[0, :channels] + x[:, :channels] * np.repeat([1, 1, 30, 30], DIM)
    x[20:40, -2 - 2 * DIM : -2], x[:, -2:] = 3000, 6
    assert_close(delta.step(run := Run(0, 0, 60)), delta.expected(run), rig.rounded)


def test_a_replay_follows_the_positions_and_the_slots(rig, delta):
    delta.step(Run(3, 0, 7))
    x, rows = rig.nans(2, sum(delta.widths)), rig.rows([Run(0, 0)], padding=1, decode=True)
    replay = rig.device.record([op := delta.op(x, rows)])
    for runs in ([Run(0, 0)], [Run(3, 7), Run(0, 1)], [Run(0, 2)], [Run(3, 0)]):
        rig.rewrite(rows, runs)
        rig.device.write(x, inputs_of(runs, delta.x, 2 - len(runs)))
        replay()
        assert_close(rig.read(op.out)[: len(runs)], np.concatenate([delta.expected(run) for run in runs]), rig.rounded)
