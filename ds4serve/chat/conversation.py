"""A chat, and the prompt that it becomes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

Role = Literal["system", "user", "assistant", "tool"]
Effort = Literal["normal", "high", "max"]

# A snapshot takes megabytes, and clients seldom edit a turn far back.
_SNAPSHOT_TURNS = 3


@dataclass(frozen=True)
class Message:
    role: Role
    content: str
    reasoning: str = ""


@dataclass(frozen=True)
class Conversation:
    """Messages that await a reply. A model that can't think ignores `thinking` and `effort`."""

    messages: tuple[Message, ...]
    thinking: bool = False
    effort: Effort = "normal"


@dataclass(frozen=True)
class Prompt:
    """Tokens to continue."""

    tokens: tuple[int, ...]
    snapshot_positions: tuple[int, ...] = ()  # lengths at which later prompts are likely to differ, ascending
    reasoning_end: int | None = None  # when set, the reply is reasoning until this token


class Renderer(Protocol):
    """A chat format. Only the format yields markers; the text of a message is always plain text."""

    def render(self, conversation: Conversation) -> Prompt:
        """The prompt for the next reply. Raises UserError if the format can't hold this conversation."""


def recent_turn_ends(tokens: Sequence[int], stop_tokens: frozenset[int]) -> list[int]:
    """The lengths at which the last few turns end."""
    return [length for length, token in enumerate(tokens, 1) if token in stop_tokens][-_SNAPSHOT_TURNS:]
