"""The scheduler and the KV bookkeeping."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds4serve.engine.drafts.speculator import Speculator
from ds4serve.engine.sequence import Outcome
from tests.engine.drafts.erratic import draft_at_random
from tests.engine.make_believe import CONTEXT, PAGE, POISON, SPARE_SLOTS, Rig, expected_reply


def test_an_outcome_of_several_tokens_ends_at_the_first_stop():
    rig = Rig()
    sequence = rig.add([1, 2], 9, stop_tokens=frozenset({7}))
    ((_, update),) = rig.scheduler.complete(rig.scheduler.schedule(), [Outcome((5, 7, 6))])
    assert (update.tokens, update.finish, sequence.tokens) == ((5, 7), "stop", [1, 2, 5, 7])


@st.composite
def arrivals(draw):
    """Prompts that share prefixes of every length."""
    stem = [draw(st.integers(0, 1))] * draw(st.integers(0, 45))
    tail = draw(st.lists(st.sampled_from([0, 1, 2, 3] * 5 + [POISON]), min_size=1, max_size=12))
    options = {
        "stop_tokens": draw(st.sampled_from([frozenset(), frozenset({3})])),
        "score_prompt": draw(st.sampled_from([False, False, False, True])),
        "cache_salt": draw(st.sampled_from(["", "", "", "other"])),
        "key": draw(st.sampled_from("aabc")),
        "job": draw(st.sampled_from(["", "", "one"])),
        "snapshot_positions": tuple(draw(st.lists(st.integers(-1, 70), max_size=3))),
    }
    return stem + tail, draw(st.integers(0, 40)), options


@settings(max_examples=200, deadline=None, derandomize=True)
@given(
    st.builds(
        Rig,
        pages=st.integers(CONTEXT // PAGE, 20),
        sequences=st.integers(1, 5),
        snapshots=st.sampled_from([None, None, 1, 2, 6]),
        prefix_cache=st.sampled_from([True, True, True, False]),
        chunk=st.integers(8, 70),
        shared_chunk=st.integers(1, 8),
        every=st.integers(1, 40),
    ),
    st.lists(st.tuples(arrivals(), st.integers(0, 12), st.none() | st.integers(0, 30), st.booleans()), max_size=14),
    st.booleans(),
    st.sampled_from([0, 0, 1, 9]),
)
def test_every_reply_is_right_and_nothing_leaks(rig, events, drafts, pauses):
    rig.pauses = pauses
    if drafts:
        rig.scheduler.speculator = Speculator(None, (2, 4, 8), SPARE_SLOTS, None)
        draft_at_random(rig.scheduler.speculator, expected_reply, vocabulary=4)
    cancelled = set()
    for (prompt, max_tokens, options), turns, victim, continues in events:
        if continues and rig.updates:  # the next turn of an earlier chat
            prompt = (list(rig.updates)[len(prompt) % len(rig.updates)].tokens + prompt[-2:])[: CONTEXT - 1]
        rig.add(prompt, max_tokens, **options)
        for _ in range(turns):
            rig.turn()
        if victim is not None and victim < len(rig.updates):
            cancelled.add(sequence := list(rig.updates)[victim])
            rig.scheduler.cancel(sequence)
    rig.finish()

    for sequence, updates in rig.updates.items():
        request, reply, finishes = sequence.request, rig.reply(sequence), [update.finish for update in updates]
        assert not any(finishes[:-1]) and len({update.cached_tokens for update in updates}) <= 1
        if sequence in cancelled:
            assert reply == expected_reply(request)[: len(reply)]
        elif POISON in request.prompt:
            assert finishes == ["error"]
        else:
            assert reply == expected_reply(request)
            assert finishes[-1] == ("stop" if request.stop_tokens & set(reply) else "length")
            scored = list(range(len(request.prompt) - 1)) if request.score_prompt else []
            assert [score.value for score in updates[0].prompt_logprobs] == scored


def test_short_prompts_are_prefilled_together_and_no_step_is_wasted():
    rig = Rig()
    for first in range(4):
        rig.add([first, 1, 2, 3], 3)
    rig.finish()
    assert rig.steps == [("prefill", 4, 4, 4, 4), ("decode", 1, 1, 1, 1), ("decode", 1, 1, 1, 1)]


def test_a_decode_step_is_launched_before_the_last_is_read():
    rig = Rig()
    sequence = rig.add([1], 10)
    for _ in range(3):
        rig.turn()
    assert (len(rig.steps), len(rig.reply(sequence))) == (3, 2)


def test_a_long_prompt_takes_turns_with_running_streams_in_shorter_chunks():
    rig = Rig()
    rig.add([1], 4)
    rig.turn()
    rig.add([2] * 60, 1)
    rig.finish()
    assert rig.steps[1:] == [("prefill", 8), ("decode", 1)] * 3 + [("prefill", 16), ("prefill", 16), ("prefill", 4)]


def test_running_streams_get_a_step_for_every_so_many_prompt_tokens():
    rig = Rig(every=4)
    rig.add([1], 5)
    rig.turn()
    rig.add([2] * 17, 1)
    rig.finish()
    assert rig.steps[1:] == [("prefill", 8), ("decode", 1), ("decode", 1)] * 2 + [("prefill", 1)]


def test_a_flow_of_tiny_prompts_does_not_starve_running_streams():
    rig = Rig(every=128)
    rig.add([1], 5)
    for token in range(2, 22):
        rig.turn()
        rig.turn()
        rig.add([token], 1)
    kinds = "".join(kind[0] for kind, *_ in rig.steps)
    assert "d" + 8 * "p" + "d" in kinds and 9 * "p" not in kinds


def test_a_short_prompt_does_not_wait_for_a_long_one():
    rig = Rig()
    rig.add([2] * 60, 1)
    rig.add([1] * 3, 1)
    rig.turn()
    assert rig.steps == [("prefill", 13, 3)]


def test_requests_that_arrive_together_compute_their_shared_prefix_once():
    for snapshots in (None, 4):
        rig = Rig(snapshots=snapshots)
        sequences = [rig.add([1] * 40 + [2, 2], 1) for _ in range(3)]
        rig.finish()
        assert [sequence.cached_tokens for sequence in sequences] == [0, 41, 41]


@pytest.mark.parametrize("snapshots", [None, 4])
def test_a_turn_that_follows_a_reply_at_once_reuses_it(snapshots):
    """The step that ran ahead of the stop token is still in flight."""
    rig = Rig(snapshots=snapshots, chunk=32)
    first = rig.add([1] * 20, 30, stop_tokens=frozenset({3}))
    while not first.ended:
        rig.turn()
    assert rig.in_flight and len(first.tokens) > 21
    second = rig.add([*first.tokens, 2], 1)
    rig.finish()
    assert second.cached_tokens == len(first.tokens)


def test_the_youngest_is_preempted_and_comes_back_before_newcomers():
    rig = Rig(pages=8, sequences=2)
    oldest, youngest, newcomer = (rig.add([first] * 10, 50) for first in range(3))
    while not rig.scheduler.totals.preemptions:
        rig.turn()
    assert (list(rig.scheduler.running), list(rig.scheduler.waiting)) == ([oldest], [youngest, newcomer])
    rig.finish()


def test_a_cancelled_prefill_stops_within_a_chunk_and_its_retry_goes_on_from_there():
    for snapshots in (None, 1):
        rig = Rig(snapshots=snapshots, chunk=21)
        first = rig.add([1] * 60, 1)
        rig.turn()
        rig.scheduler.cancel(first)
        rig.finish()
        retry = rig.add([1] * 60, 1)
        rig.finish()
        assert (retry.cached_tokens, rig.steps) == (21, [("prefill", 21), ("prefill", 21), ("prefill", 18)])
