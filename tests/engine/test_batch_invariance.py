"""A reply's log-probabilities don't depend on how it was computed."""

from dataclasses import replace

import numpy as np
import pytest

from ds4serve.engine.plan import planner
from ds4serve.engine.request import Sampling
from tests.engine.requests import ask, bits, lookups, tokens

PENALIZED = Sampling(seed=5, top_k=40, top_p=0.9, frequency_penalty=0.7, repetition_penalty=1.4, logit_bias=((7, 6.0),))

# The first decodes across the end of a page and of a 128-token block. They end at different steps.
REQUESTS = [
    ask(tokens(126, 1), 5),
    ask(tokens(1, 2), 3),
    ask(tokens(9, 3), 6, sampling=PENALIZED),
    ask(tokens(18, 4), 2, score_prompt=True),
    ask(tokens(3, 5), 4, sampling=Sampling(temperature=0)),
]


@pytest.fixture(scope="session")
def alone(open_engine, model):
    """Each request by itself: eager, in one chunk, with every expert resident and nothing reused."""
    with open_engine(model, batched_session=1, graph=False, prefix_cache=False, prefill_chunk=128) as engine:
        return bits(engine.generate(REQUESTS))


def test_batch_mates_padding_and_stale_memory_change_nothing(start, model, alone):
    engine = start(model)
    runner = engine.runner

    def poison():
        del engine.spy.before["write"]
        for arena in runner._arenas.values():
            engine.spy.write(arena, np.full(arena.shape, 0xFF, np.uint8))  # NaN in every float type
        model = runner._program.model
        for buffer in (model._residual.state(96), model._residual.block_output(96), model.exact(96), model.logits):
            engine.spy.write(buffer, np.full(buffer.shape, np.nan, np.float32))
        for buffer in (model._layers._blocks[0][1]._projected(96), model.x(96)):
            engine.spy.write(buffer, np.full(buffer.shape, np.nan, np.float32))

    engine.spy.before["write"] = poison
    assert bits(engine.generate(REQUESTS)) == alone


def test_padding_rows_look_up_no_experts(start, tiny_granite):
    padded, exact = start(tiny_granite, batched_session=8), start(tiny_granite, batched_session=5)
    requests = [ask(tokens(2, seed), 3) for seed in range(5)]
    assert bits(padded.generate(requests)) == bits(exact.generate(requests))
    assert lookups(padded, "decode") == lookups(exact, "decode")


@pytest.mark.parametrize(
    "settings",
    [
        {"expert_cache": "0", "graph": False},
        {"expert_cache": "12%", "prefill_chunk": 37},  # hardly more slots than one token needs in one layer
        {"threads": 3, "batched_session": 3, "prefill_chunk": 5},
    ],
    ids=["no cache, eager", "small cache, odd chunks", "threads, short chunks"],
)
def test_settings_change_nothing(start, backend, model, alone, settings):
    if backend == "reference" and "threads" in settings:
        settings = settings | {"prefill_chunk": 50}  # it has no threads, and each of its steps is slow
    assert bits(start(model, **settings).generate(REQUESTS)) == alone


def test_short_prefill_steps_are_replayed_and_change_nothing(start, model, alone, monkeypatch):
    for kind, defaults in planner.DEFAULTS.items():
        monkeypatch.setitem(planner.DEFAULTS, kind, replace(defaults, recorded_chunks=(8, 32)))
    engine = start(model)
    before, per_step = engine.spy.calls["route"], len(engine.runner.hints.cache.layers)
    assert bits(engine.generate(REQUESTS[:1])) == alone[:1]  # in chunks of 96 and 30, with a snapshot
    (again,) = engine.generate(REQUESTS[:1])
    assert again.cached_tokens == 125 and bits([again]) == alone[:1]
    assert bits(engine.generate([REQUESTS[1], REQUESTS[2], REQUESTS[4]])) == [alone[1], alone[2], alone[4]]
    assert engine.spy.calls["route"] - before == per_step
    assert bits(engine.generate(REQUESTS[3:4])) == alone[3:4]  # it scores more rows than a recorded step may
    assert engine.spy.calls["route"] - before == 2 * per_step


def test_a_prefix_hit_changes_nothing(start, model, alone):
    engine = start(model)
    (first,), (second,) = engine.generate(REQUESTS[:1]), engine.generate(REQUESTS[:1])
    assert (first.cached_tokens, second.cached_tokens) == (0, 125)
    assert bits([first, second]) == alone[:1] * 2


def test_a_resumed_reply_goes_on_as_it_would_have(start, model, alone):
    reply, logprobs, *_ = alone[2]
    resumed = start(model).generate([replace(REQUESTS[2], id=str(cut), generated=reply[:cut]) for cut in (1, 4, 6)])
    assert bits(resumed) == [(reply[cut:], logprobs[cut:], (), "length") for cut in (1, 4, 6)]


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_preemption_changes_nothing(start, model, prefix_cache):
    roomy = start(model, prefix_cache=False)
    page_tokens, page_bytes = roomy.plan.kv.page_tokens, roomy.plan.measures.page
    requests = [ask(tokens(page_tokens - 2, 1), 6), ask(tokens(page_tokens - 3, 2), 7, sampling=PENALIZED)]
    tight = start(model, ctx=2 * page_tokens, kv_cache=3 * page_bytes, prefix_cache=prefix_cache, prefill_chunk=256)
    assert bits(tight.generate(requests)) == bits(roomy.generate(requests))
    assert tight.stats().preemptions == 1


def test_scoring_a_reply_gives_the_log_probabilities_it_was_drawn_with(start, model, alone):
    reply, logprobs, *_ = alone[0]
    (scored,) = start(model).generate([ask(REQUESTS[0].prompt + reply, 0, score_prompt=True)])
    assert (scored.tokens, scored.finish, len(scored.prompt_logprobs)) == ((), "length", 126 + 5 - 1)
    assert scored.prompt_logprobs[-5:] == logprobs
