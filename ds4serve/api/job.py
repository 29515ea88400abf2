"""The one request that every dialect translates to, and the one stream of events that answers it."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from ds4serve.chat.conversation import Prompt
from ds4serve.chat.stops import StopStrings
from ds4serve.engine.request import Logprob, Sampling

Finish = Literal["stop", "length"]


@dataclass(frozen=True)
class Job:
    """`n` replies to each prompt, already checked against the model. Reply `i` answers prompt `i // n`."""

    id: str
    prompts: tuple[Prompt, ...]
    n: int
    max_tokens: int | None  # cut to the room that each prompt leaves; None is all of it
    sampling: Sampling
    stops: StopStrings
    stop_tokens: frozenset[int]
    top_logprobs: int | None = None
    score_prompt: bool = False
    cache_salt: str = ""
    session: str = ""

    @property
    def replies(self) -> int:
        return len(self.prompts) * self.n


@dataclass(frozen=True, slots=True)
class Event:
    """What is new in one reply. Its last event has `finish` set. Text may lag behind the tokens that spell it."""

    index: int
    text: str = ""
    reasoning: str = ""
    tokens: tuple[int, ...] = ()
    logprobs: tuple[Logprob, ...] = ()  # one per token, if asked for
    prompt_logprobs: tuple[Logprob, ...] = ()  # in the first event that has tokens or finishes, if asked for
    cached_tokens: int = 0
    finish: Finish | None = None

    @classmethod
    def join(cls, events: Sequence["Event"]) -> "Event":
        """One reply's events as a single one."""
        return cls(
            index=events[-1].index,
            text="".join(event.text for event in events),
            reasoning="".join(event.reasoning for event in events),
            tokens=tuple(chain.from_iterable(event.tokens for event in events)),
            logprobs=tuple(chain.from_iterable(event.logprobs for event in events)),
            prompt_logprobs=tuple(chain.from_iterable(event.prompt_logprobs for event in events)),
            cached_tokens=events[-1].cached_tokens,
            finish=events[-1].finish,
        )


@dataclass
class Usage:
    """A job's tokens so far. A prompt counts once, however many replies it has."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def add(self, job: Job, event: Event) -> None:
        self.completion_tokens += len(event.tokens)
        if event.finish and event.index % job.n == 0:
            self.prompt_tokens += len(job.prompts[event.index // job.n].tokens)
            self.cached_tokens += event.cached_tokens
