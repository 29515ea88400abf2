"""The expert policy, without a device."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ds4serve.experts.policy import Policy

layer_pools = st.lists(st.integers(0, 1), max_size=5).map(lambda rest: [0, 1, *rest])


def one_use(layers, experts):
    uses = np.zeros((layers, experts), np.int32)
    uses[0, 1] = 1
    return uses


@pytest.mark.parametrize(("experts", "used", "steps"), [(32, 8, 32), (256, 8, 256)])
def test_a_use_counts_half_after_an_average_expert_was_used_eight_times(experts, used, steps):
    policy = Policy([0], experts, used)
    policy.count_decode(one_use(1, experts))
    for _ in range(steps):
        policy.count_decode(np.zeros((1, experts), np.int32))
    assert policy.scores[0, 1] == pytest.approx(0.5, rel=1e-4)


def test_scores_never_decay_into_denormals():
    policy = Policy([0], 2, 2)
    for _ in range(1200):
        policy.count_decode(np.zeros((1, 2), np.int32))
    assert policy.scores.min() >= np.finfo(np.float32).smallest_normal


@pytest.mark.parametrize(("chunks", "weight"), [([3], 3), ([4000], 8), ([1000, 1000, 50], 8)])
def test_a_whole_prompt_weighs_at_most_eight_steps(chunks, weight):
    policy = Policy([0], 4, 1)
    for rows in chunks:
        policy.count_prefill(rows * one_use(1, 4), [(rows, sum(chunks))])
    assert policy.scores[0, 1] == pytest.approx(weight)


@pytest.mark.parametrize(
    ("streams", "new_tokens", "tokens", "kept"),
    [(1, 50, 50, 1 / 8), (3, 50, 50, 1 / 2), (1, 100, 300, 1 / 2), (1, 1, 1, 8 ** (-1 / 8))],
)
def test_the_past_fades_as_far_as_a_prompt_changes_the_subject(streams, new_tokens, tokens, kept):
    policy = Policy([0], 4, 1)
    policy.count_decode(streams * one_use(1, 4))
    policy.expect_prompt(new_tokens, tokens)
    assert policy.scores[0, 1] == pytest.approx(streams * kept)


def test_a_burst_of_prompts_fades_the_past_no_more_than_one_does():
    policy = Policy([0], 4, 1)
    policy.count_decode(one_use(1, 4))
    for _ in range(8):
        policy.expect_prompt(100, 100, together=8)
    assert policy.scores[0, 1] == pytest.approx(1 / 8)


@settings(deadline=None, derandomize=True)
@given(layer_pools, st.integers(0, 2**32), st.integers(1, 30))
def test_victims_are_the_pools_lowest_scoring_residents(pools, seed, most):
    random, policy = np.random.default_rng(seed), Policy(pools, 8, 2)
    for _ in range(3):
        policy.count_decode(random.poisson(0.4, (len(pools), 8)).astype(np.int32))
    slot_of = random.integers(-1, 2, (len(pools), 8), np.int32)
    for pool in (0, 1):
        residents = [n for n in range(slot_of.size) if pools[n // 8] == pool and slot_of.flat[n] >= 0]
        expected = sorted(residents, key=lambda number: policy.scores.flat[number])[:most]
        assert policy.victims(pool, policy.scores, slot_of >= 0, most).tolist() == expected


def test_unused_experts_leave_all_layers_alike():
    policy = Policy([0, 0, 0], 8, 2)
    victims = policy.victims(0, policy.scores, np.ones((3, 8), bool), 6)
    assert np.bincount(victims // 8).tolist() == [2, 2, 2]


@settings(deadline=None, derandomize=True)
@given(layer_pools, st.tuples(st.integers(0, 50), st.integers(0, 50)))
def test_slots_are_spread_evenly_over_each_pools_layers(pools, slots):
    slots = [min(count, 8 * pools.count(pool)) for pool, count in enumerate(slots)]
    policy = Policy(pools, 8, 2)
    shares = policy.favourites(policy.scores, slots).sum(axis=1)
    for pool in (0, 1):
        own = [share for share, of in zip(shares, pools, strict=True) if of == pool]
        assert sum(own) == slots[pool] and max(own) - min(own) <= 1


@settings(deadline=None, derandomize=True)
@given(layer_pools, st.integers(0, 2**32), st.tuples(st.integers(0, 8), st.integers(0, 8)))
def test_recalled_scores_fill_each_pool_with_its_best(pools, seed, slots):
    scores, policy = np.random.default_rng(seed).poisson(1, (len(pools), 8)).astype(np.float32), Policy(pools, 8, 2)
    policy.recall(scores)
    chosen = policy.favourites(policy.scores, slots)
    for pool in (0, 1):
        layers = [layer for layer, of in enumerate(pools) if of == pool]
        taken = sorted(scores[layers][chosen[layers]], reverse=True)
        assert taken == sorted(scores[layers].ravel(), reverse=True)[: slots[pool]]


def test_a_lower_tier_first_gives_up_what_the_tier_above_is_surest_to_keep():
    policy = Policy([0], 5, 1)
    policy.recall(np.array([[5, 1e9, 0, 2, 1]], np.float32))
    scores = policy.scores_below(np.array([[True, True, False, False, False]]))
    assert policy.victims(0, scores, np.ones((1, 5), bool), 5).tolist() == [1, 0, 2, 4, 3]
    assert policy.favourites(scores, [4]).tolist() == [[True, False, True, True, True]]
