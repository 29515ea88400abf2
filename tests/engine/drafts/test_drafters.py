"""MTP and DSpark inside the engine: against llama.cpp, and with everything that moves their state."""

from dataclasses import replace

import numpy as np
import pytest

from ds4serve.devices.reference import sampler
from ds4serve.engine.request import Request, Sampling
from ds4serve.engine.runner.sampling import params_of
from tests import tiny_models
from tests.devices.backends import BACKENDS
from tests.engine.drafts.erratic import always_propose, propose_at_random, watch_proposals
from tests.engine.drafts.test_exactness import REQUESTS
from tests.engine.requests import ask, bits, tokens
from tests.models.cases import checksum
from tests.models.drafters.cases import CASES, COLUMNS, EXPECTED, prompts_of, write_case

slow_on_the_reference = pytest.mark.parametrize(
    "backend",
    [
        pytest.param(*each.values, marks=[*each.marks, *[pytest.mark.slow] * (each.values == ("reference",))])
        for each in BACKENDS
        if each.values != ("half",)
    ],
    indirect=True,
)


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    """Its name, its model, and its `--draft`."""
    model, draft = write_case(request.param, tmp_path_factory.mktemp("drafter"))
    assert checksum(draft) == np.load(EXPECTED)[f"{request.param} file"], "it has changed: run make_expected.py"
    return request.param, model, "auto" if draft == model else str(draft)


def first_proposals(engine, prompts):
    """The logits of each prompt's first drafts, as [prompts, drafts, vocabulary]."""
    always_propose(engine._core.scheduler.speculator)
    seen, logits = watch_proposals(engine), []
    for prompt in prompts:
        seen.clear()
        engine.generate([Request("first", prompt, 7, Sampling(temperature=0))])
        logits.append(seen["first", len(prompt)])
    return np.array(logits)


def test_logits_match_llama_cpp(start, backend, case):
    (name, model, draft), expected = case, np.load(EXPECTED)
    logits = first_proposals(start(model, draft=draft, kv_rounding="none", graph=False), prompts_of(name))
    errors = np.abs(logits[..., COLUMNS] - expected[name])  # the logits' deviation is 2
    largest, mean = (1e-3, 1e-4) if backend == "reference" else (0.05, 5e-3)
    assert errors.max() < largest and errors.mean() < mean
    assert np.array_equal(logits.argmax(-1), expected[f"{name} best"])


@slow_on_the_reference
def test_every_dialect_of_dspark_gives_the_same_logits(start, small_deepseek4, tmp_path):
    small = {"layers": 3, "expert_width": 32, "expert_types": ((tiny_models.QuantType.Q8_0,) * 2,)}
    dialects = ("llama.cpp", "ds4", "fork")
    drafts = (tiny_models.write_dspark(tmp_path / f"{each}.gguf", dialect=each, **small) for each in dialects)
    engines = (start(small_deepseek4, draft=str(path), graph=False) for path in drafts)
    first, *others = (first_proposals(engine, [tokens(5, 1)]) for engine in engines)
    assert all(np.array_equal(first, other) for other in others)


@slow_on_the_reference
def test_glms_block_is_read_in_ds4s_dialect_too(start, tmp_path):
    models = (tiny_models.write_glm(tmp_path / f"{each}.gguf", dialect=each, mtp=True) for each in ("llama.cpp", "ds4"))
    first, other = (first_proposals(start(model, graph=False), [tokens(5, 1)]) for model in models)
    assert np.abs(first - other).max() < 0.02  # the decays differ in their last bits, as ds4 stores logarithms


@slow_on_the_reference
def test_right_and_wrong_proposals_change_nothing_with_misses_and_preemption(start, case):
    (_, model, draft), requests = case, [*(ask(tokens(length, length), 200) for length in (118, 121)), *REQUESTS[1:]]
    plain = start(model, draft="none", ctx=140)
    replies = dict(zip((request.id for request in requests), plain.generate(requests), strict=True))
    room = start(model, draft=draft, ctx=140).plan.kv_bytes_for(2 * 128 + 1)
    drafting = start(model, draft=draft, ctx=140, expert_cache="30%", kv_cache=room)
    propose_at_random(drafting, lambda request: replies[request.id].tokens)
    assert bits(drafting.generate(requests)) == bits(replies.values())
    stats = drafting.stats()
    assert stats.preemptions and 5 < stats.draft_accepted_tokens < stats.draft_tokens - 5
    assert drafting.expert_map().uses[-1].any() and len(drafting.expert_map().uses) > len(plain.expert_map().uses)


@slow_on_the_reference
def test_a_proposal_depends_only_on_the_tokens_before_it(start, case):
    """Not on rejected drafts, earlier proposals, the batch or a prefix hit."""
    (_, model, draft), requests = case, [ask(tokens(122, 1), 48), ask(tokens(3, 2), 20)]
    plain = start(model, draft="none").generate(requests)
    replies = {request.id: reply.tokens for request, reply in zip(requests, plain, strict=True)}
    busy, fresh = start(model, draft=draft, graph=False), start(model, draft=draft, graph=False)
    propose_at_random(busy, lambda request: replies[request.id])
    always_propose(fresh._core.scheduler.speculator)
    seen, expected = watch_proposals(busy), watch_proposals(fresh)
    busy.generate(requests)
    positions = [position for name, position in seen if name == requests[0].id]
    for position in positions[-3:]:
        known = replies[requests[0].id][: position - 122]
        (resumed,) = fresh.generate([replace(requests[0], generated=known, max_tokens=len(known) + 7)])
        logits = seen[requests[0].id, position]
        assert np.array_equal(logits, expected[requests[0].id, position][: len(logits)])
    assert len(positions) >= 3 and resumed.cached_tokens > 100


@slow_on_the_reference
def test_a_draft_is_sampled_with_the_settings_and_the_noise_of_its_position(start, case):
    (_, model, draft), request = case, ask(tokens(5, 1), 7, sampling=Sampling(3.0, top_k=200, seed=9))
    engine, params = start(model, draft=draft, graph=False), params_of(request, 0)[0]
    always_propose(engine._core.scheduler.speculator)
    seen, verified = watch_proposals(engine), []
    engine.spy.before["route"] = lambda: verified.append(engine.spy.inner.read(engine.runner._program._tokens[:5]))
    engine.generate([request])
    picks = []
    for position, logits in enumerate(seen[request.id, 5][:4], start=6):
        params["position"] = position
        picks.append(sampler.choose(logits, params))
    assert picks in [row[1:].tolist() for row in verified] and picks != seen[request.id, 5][:4].argmax(1).tolist()


@slow_on_the_reference
def test_kv_on_disk_is_kept_apart_for_each_drafter(start, case, tmp_path):
    (_, model, draft), hits = case, []
    for flag in (draft, "ngram", draft):
        engine = start(model, draft=flag, kv_disk_dir=tmp_path)
        hits.append(engine.generate([ask(tokens(300, 1), 2)])[0].cached_tokens > 0)
        engine.close()
    assert hits == [False, False, True]
