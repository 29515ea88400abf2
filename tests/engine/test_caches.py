"""The expert cache and the prefix cache, at work in an engine."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from ds4serve.engine.request import Sampling
from ds4serve.weights.tensor import QuantType
from tests import tiny_models
from tests.engine.requests import ask, bits, lookups, tokens


@pytest.fixture(scope="module")
def two_layouts(tmp_path_factory):
    types = [(QuantType.IQ2_XXS, QuantType.Q2_K), QuantType.Q4_K, (QuantType.IQ2_XXS, QuantType.Q2_K)]
    path = tmp_path_factory.mktemp("mixed") / "model.gguf"
    return tiny_models.write_granite(path, expert_types=types, expert_width=256)


def residents(engine):
    """The slot table, read on the engine's thread just before its next step."""
    tables = []

    def read():
        del engine.spy.before["write"]
        tables.append(engine.spy.read(engine.runner.hints.cache.table.slot_of))

    engine.spy.before["write"] = read
    engine.generate([ask((1,), 0)])
    return tables[0]


def before_each_step(engine, act):
    launch = engine.runner.launch

    def hooked(*arguments):
        act()
        return launch(*arguments)

    engine.runner.launch = hooked


def fill_with_nan(engine, slots):
    """Those slots of the only pool, and on CUDA all the staging slots too."""
    cache, staging = engine.runner.hints.cache, None
    if hasattr(cache, "places"):
        pool, staging = cache.places[0].pool, cache.places[0].staging
    else:
        (pool,) = cache.pools
    for memory in [pool[slot : slot + 1] for slot in slots] + ([staging] if staging else []):
        if isinstance(memory, np.ndarray):
            memory[:] = np.nan
        else:
            engine.spy.write(memory, np.full(memory.shape, 0xFF, np.uint8))  # a NaN scale in every block


def test_freed_slots_full_of_nan_and_steps_that_need_more_experts_than_slots_change_nothing(start, tiny_granite):
    """A rehearsal shows which slots each step will take from their experts. Those are spoilt just before it."""
    requests = [ask(tokens(3, seed), 4 + 4 * seed) for seed in range(5)]
    rehearsal, engine = (start(tiny_granite, expert_cache="27%") for _ in range(2))
    assert engine.plan.expert_slots == (12,)  # one token needs 4 experts in each of 3 layers

    tables = []
    before_each_step(rehearsal, lambda: tables.append(rehearsal.spy.read(rehearsal.runner.hints.cache.table.slot_of)))
    rehearsal.generate(requests)
    freed = [before[(before >= 0) & (before != after)].tolist() for before, after in pairwise(tables)]
    assert sum(map(len, freed)) >= 12

    before_each_step(engine, lambda: fill_with_nan(engine, freed.pop(0) if freed else []))
    assert bits(engine.generate(requests)) == bits(start(tiny_granite).generate(requests))
    prefill = lookups(engine, "prefill")
    assert engine.stats().prefill_steps == 1 and prefill.hits + prefill.misses > 3 * 12

    before_each_step(engine, lambda: fill_with_nan(engine, range(12)))  # a spoilt slot that is read does show
    assert engine.generate([ask(tokens(20, 9))])[0].finish == "error"


def test_misses_fall_as_the_budget_grows(start, tiny_granite):
    replies, misses = [], []
    for budget in ("0", "10%", "50%", "100%"):
        engine = start(tiny_granite, expert_cache=budget)
        replies += bits(engine.generate([ask((1, 2), 33)]))
        misses.append(lookups(engine, "decode").misses)
    assert misses[0] == 32 * 3 * 4 and misses[0] > misses[1] > misses[2] > misses[3] == 0
    assert replies == replies[:1] * 4


def test_a_steps_prefetches_are_counted_once(start, tiny_granite):
    engine = start(tiny_granite)
    hints, write_hints = engine.runner.hints, engine.runner.hints.write_hints

    def count_as_a_gpu_would(may_evict):
        hints.write_hints = write_hints
        write_hints(may_evict)
        engine.spy.write(hints.cache.table.prefetches, np.array([5, 3], np.int32))

    hints.write_hints = count_as_a_gpu_would
    engine.generate([ask(tokens(5, 0), 6)])
    counts = [(each.prefetches, each.prefetches_used) for each in engine.stats().experts]
    assert counts == [(5, 3), (0, 0)] and lookups(engine, "decode").hits


def test_slots_start_filled_evenly_over_the_layers(start, tiny_granite):
    assert (residents(start(tiny_granite, expert_cache="50%")) >= 0).sum(axis=1).tolist() == [8, 8, 8]


def test_a_prefill_leaves_the_working_set_of_every_pool_in_place(start, two_layouts):
    engine = start(two_layouts, expert_cache="50%")
    assert engine.plan.expert_slots == (16, 8)
    repeating = ask((7,), 10, sampling=Sampling(logit_bias=((7, 1000.0),)))
    engine.generate([repeating])
    warm, table = lookups(engine, "decode"), residents(engine)
    assert (table[::2, 8:] >= 0).any() and (table[1, 8:] >= 0).any()  # both pools have taken in new experts

    for length in (100, 1, 9):
        engine.generate([ask(tokens(length, length), 1)])
    assert np.array_equal(residents(engine), table) and lookups(engine, "prefill").evictions == 0
    engine.generate([repeating])
    assert lookups(engine, "decode").misses - warm.misses < warm.misses


def test_the_largest_chunk_beside_the_largest_batch_allocates_nothing(start, model):
    engine = start(model, expert_cache="1TiB", batched_session=3, prefill_chunk=40)
    allocations = ("buffer", "operand", "constant", "matrix", "expert_cache", "record")
    before = [engine.spy.calls[name] for name in allocations]
    bits(engine.generate([ask((1,), 5), ask((2,), 5), ask(tokens(80, 0), 2, score_prompt=True)]))
    assert [engine.spy.calls[name] for name in allocations] == before


def test_granite_reuses_whole_pages_and_marked_lengths_of_the_same_salt(start, tiny_granite):
    engine, cold, first = start(tiny_granite), start(tiny_granite, prefix_cache=False), tokens(140, 0)
    engine.generate([ask(first, 1, snapshot_positions=(70,))])
    requests = [ask((*first[:shared], 3, 4)) for shared in (1, 63, 65, 75, 139)] + [ask(first, cache_salt="other")]
    replies = engine.generate(requests)
    assert [reply.cached_tokens for reply in replies] == [0, 32, 64, 70, 139, 0]
    assert bits(replies) == bits(cold.generate(requests))


@pytest.mark.parametrize("lengths", [(19, 20, 127, 128), (21, 129, 130, 132)])
def test_a_model_with_state_resumes_exactly_and_only_from_snapshots(start, stateful_model, lengths):
    engine, cold = start(stateful_model), start(stateful_model, prefix_cache=False)
    first = tokens(140, 0)
    engine.generate([ask(first, 1, snapshot_positions=lengths)])
    engine.generate([ask(tokens(20, 1), 2)])  # overwrites the running sequence's slot
    requests = [ask((*first[:shared], 3, 4), 3) for shared in (*lengths, 18, 100)]
    replies = engine.generate(requests)
    assert [reply.cached_tokens for reply in replies] == [*lengths, 0, max(n for n in lengths if n <= 100)]
    assert bits(replies) == bits(cold.generate(requests))


@pytest.mark.parametrize("ending", ["length", "stop"])
def test_a_chat_recomputes_only_a_short_tail_each_turn(start, stateful_model, ending):
    engine, cold = start(stateful_model), start(stateful_model, prefix_cache=False)
    question = ask(tokens(50, 0), 6, snapshot_positions=(48,))  # as before the marker that opens the reasoning
    if ending == "stop":
        question = replace(question, stop_tokens=frozenset(cold.generate([question])[0].tokens[3:4]))
    (reply,) = engine.generate([question])
    assert reply.finish == ending

    with_reply = ask(question.prompt + reply.tokens + tokens(5, 1))
    without_reasoning = ask(question.prompt[:48] + tokens(9, 2))
    turns = [with_reply, without_reasoning, question]
    replies = [engine.generate([turn])[0] for turn in turns]
    assert replies[0].cached_tokens >= 50 + len(reply.tokens) - 1
    assert [later.cached_tokens for later in replies[1:]] == [48, 49]
    assert bits(replies) == bits(cold.generate(turns))
