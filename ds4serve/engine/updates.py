"""Joining a request's updates."""

from collections.abc import Sequence
from dataclasses import replace

from ds4serve.engine.request import Update


def merge(updates: Sequence[Update]) -> Update:
    """One update that says all that these consecutive ones do."""
    if len(updates) == 1:
        return updates[0]
    return replace(
        updates[-1],
        tokens=tuple(token for update in updates for token in update.tokens),
        logprobs=tuple(logprob for update in updates for logprob in update.logprobs),
        prompt_logprobs=updates[0].prompt_logprobs,
    )
