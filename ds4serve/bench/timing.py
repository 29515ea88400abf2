"""One way of timing, for any engine: note when each token arrives."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Protocol

from ds4serve.engine.stats import Stats
from ds4serve.errors import UserError

TEMPERATURE = 1.0
TOP_K = 40

Prompt = tuple[int, ...]


class Arrivals:
    """The times of one stream's tokens. Its methods are called on the contender's thread."""

    def __init__(self, on_news: Callable[[], None]) -> None:
        self.times: list[float] = []
        self.ended = False
        self.error: str | None = None
        self._on_news = on_news

    def token(self) -> None:
        self.times.append(time.perf_counter())
        self._on_news()

    def end(self, error: str | None = None) -> None:
        self.error = error
        self.ended = True
        self._on_news()


class Contender(Protocol):
    def stream(self, prompt: Prompt, max_tokens: int, arrivals: Arrivals) -> AbstractContextManager[None]:
        """Samples a reply that no token ends. Leaving the block cancels it."""

    def wait_until_idle(self) -> None: ...

    def stats(self) -> Stats | None:
        """None if it doesn't count its experts."""


class Streams:
    """Replies that run side by side."""

    def __init__(self, count: int) -> None:
        self.arrivals = [Arrivals(self._check) for _ in range(count)]
        self._wanted = 1
        self._reached = threading.Event()

    def _check(self) -> None:
        # Waking the waiting thread for every token would take the GIL from an engine in this process.
        if any(each.ended for each in self.arrivals) or all(len(each.times) >= self._wanted for each in self.arrivals):
            self._reached.set()

    def wait_for(self, tokens: int) -> None:
        """Until every stream has that many tokens, or one has ended."""
        self._wanted = tokens
        self._reached.clear()
        self._check()
        self._reached.wait()
        if error := next((each.error for each in self.arrivals if each.error), None):
            raise UserError(f"a request failed: {error}")


@contextmanager
def running(contender: Contender, prompts: Sequence[Prompt], max_tokens: int) -> Iterator[Streams]:
    streams = Streams(len(prompts))
    with ExitStack() as stack:
        for prompt, arrivals in zip(prompts, streams.arrivals, strict=True):
            stack.enter_context(contender.stream(prompt, max_tokens, arrivals))
        yield streams
    contender.wait_until_idle()


def joint_rate(times: Sequence[Sequence[float]]) -> float | None:
    """Tokens a second of all streams, in the span in which all were decoding. None if there was no such span."""
    if not all(times):
        return None
    start, end = max(each[0] for each in times), min(each[-1] for each in times)
    spans = [[moment for moment in each if start <= moment <= end] for each in times]
    if any(len(span) < 2 for span in spans):
        return None
    return sum((len(span) - 1) / (span[-1] - span[0]) for span in spans)
