"""Requests for the tiny models, and what to compare in their replies."""

import random
from itertools import count

from ds4serve.engine.request import Request, Sampling

_ids = count()


def tokens(length, seed):
    return tuple(random.Random(seed).choices(range(10, 300), k=length))


def ask(prompt, max_tokens=4, **options):
    """Samples at temperature 1, so that replies vary, and asks for log-probabilities, so that every bit shows."""
    defaults = {"sampling": Sampling(seed=len(prompt)), "top_logprobs": 3}
    return Request(f"request-{next(_ids)}", tuple(prompt), max_tokens, **defaults | options)


def bits(updates):
    assert all(update.finish in ("stop", "length") for update in updates), [update.error for update in updates]
    return [(update.tokens, update.logprobs, update.prompt_logprobs, update.finish) for update in updates]


def lookups(engine, phase):
    return next(counts for counts in engine.stats().experts if counts.phase == phase)
