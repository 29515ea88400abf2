"""A reply's text, made from its tokens as they arrive."""

import codecs

from ds4serve.chat.stops import StopStrings
from ds4serve.chat.tokenizer import Tokenizer

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class Reply:
    """Takes tokens, and gives reasoning and answer text once no later token can change it.

    Reasoning ends at the token `reasoning_end`, not at text that spells it. Stop strings apply to the answer alone.
    """

    def __init__(self, tokenizer: Tokenizer, stops: StopStrings, reasoning_end: int | None = None) -> None:
        self.stopped = False  # a stop string has appeared; push no more
        self._visible = tokenizer.visible
        self._stops = stops
        self._reasoning_end = reasoning_end  # None once the answer has begun
        self._decoder = _Utf8Decoder(errors="replace")
        self._reasoning = ""
        self._answer = ""
        self._held = ""  # may be the beginning of a stop string

    def push(self, token: int) -> None:
        if token == self._reasoning_end:
            self._add(self._decoder.decode(b"", final=True))
            self._reasoning_end = None
        else:
            self._add(self._decoder.decode(self._visible(token)))

    def close(self) -> None:
        """No more tokens will come: release what was held back."""
        if not self.stopped:
            self._add(self._decoder.decode(b"", final=True))
            self._answer += self._held
            self._held = ""

    def take(self) -> tuple[str, str]:
        """The reasoning and the answer that are new since the last call."""
        new = self._reasoning, self._answer
        self._reasoning = self._answer = ""
        return new

    def _add(self, text: str) -> None:
        if self._reasoning_end is not None:
            self._reasoning += text
            return
        safe, held = self._stops.cut(self._held + text)
        self._answer += safe
        self._held = held or ""
        self.stopped = held is None
