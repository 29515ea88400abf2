"""Prompts of ordinary text. Random tokens choose experts more evenly than text does, and so understate a cache."""

import itertools

from ds4serve.bench.timing import Prompt
from ds4serve.chat.conversation import Conversation, Message
from ds4serve.chat.formats import renderer_for
from ds4serve.chat.tokenizer import Tokenizer
from ds4serve.errors import UserError
from ds4serve.weights.file import ModelFile

SYSTEM = Message("system", "You are a helpful assistant.")
TASKS = (
    "Explain {} to a newcomer, in detail.",
    "Write a long story in which {} matters.",
    "Write a Python program that simulates {}, with tests.",
    "Make up three arithmetic problems about {}, and solve them step by step.",
    "List ten common mistakes about {}, and correct each.",
    "Write a long letter in French about {}.",
    "Design an SQL schema for records of {}, with five example queries.",
    "Write a debate between two people who disagree about {}.",
)
SUBJECTS = (
    "ocean tides",
    "compound interest",
    "baking bread",
    "a railway timetable",
    "the immune system",
    "a chess tournament",
    "the Silk Road",
    "solar panels",
    "a public library",
    "bird migration",
    "an election",
    "tuning a piano",
    "an airport",
)


class Questions:
    """Each has another task and subject than the last, and 104 pass before one comes again."""

    def __init__(self, file: ModelFile) -> None:
        self._tokenizer = Tokenizer.of(file)
        self._renderer = renderer_for(file.architecture, self._tokenizer)
        self.restart()

    def restart(self) -> None:
        self._texts = map(str.format, itertools.cycle(TASKS), itertools.cycle(SUBJECTS))

    def chat(self, most_tokens: int) -> Prompt:
        """The next question in the model's chat format, without its start if it is too long."""
        text = next(self._texts)
        try:
            tokens = self._renderer.render(Conversation((SYSTEM, Message("user", text)))).tokens
        except UserError:  # it has no chat format
            tokens = tuple(self._tokenizer.encode(text))
        return tokens[-most_tokens:]

    def text(self, tokens: int) -> Prompt:
        """The next questions, run together."""
        found: list[int] = []
        while len(found) < tokens:
            found += self._tokenizer.encode(" " + next(self._texts), add_bos=not found)
        return tuple(found[:tokens])
