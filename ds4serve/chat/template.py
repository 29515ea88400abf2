"""The chat format that a model file carries as a Jinja template."""

import json
from datetime import datetime
from typing import NoReturn

from jinja2 import Template
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ds4serve.chat.conversation import Conversation, Message, Prompt, recent_turn_ends
from ds4serve.chat.tokenizer import Tokenizer, well_formed
from ds4serve.errors import UserError


class TemplateRenderer:
    """Runs the template in a sandbox, with the options and functions that transformers gives it.

    While the template runs, each character of a message that could begin a marker is swapped for a lone surrogate,
    which well-formed text never holds. So the markers in its output are its own, however it cuts or joins messages.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        initials = sorted({marker[0] for marker in tokenizer.markers})
        self._disguises = {initial: chr(0xD800 + index) for index, initial in enumerate(initials)}
        self._template: Template | None = None
        self._problem = "this model has no chat template"
        if source := tokenizer.vocabulary.chat_template:
            try:
                self._template = _compile(source)
            except Exception as error:  # the model still serves raw prompts
                self._problem = f"this model's chat template is broken ({_one_line(error)})"

    def render(self, conversation: Conversation) -> Prompt:
        tokenizer = self._tokenizer
        pieces = tokenizer.split(self._run(conversation))
        tokens = tokenizer.encode_pieces(self._reveal(piece) if isinstance(piece, str) else piece for piece in pieces)
        system_end = next((length for length, token in enumerate(tokens, 1) if token in tokenizer.stop_tokens), 0)
        positions = {system_end, *recent_turn_ends(tokens, tokenizer.stop_tokens)} - {0, 1}
        return Prompt(tuple(tokens), tuple(sorted(positions)))

    def _run(self, conversation: Conversation) -> str:
        if self._template is None:
            raise UserError(f"{self._problem}; use /v1/completions")
        vocabulary = self._tokenizer.vocabulary
        try:
            return self._template.render(
                messages=[self._fields(message) for message in conversation.messages],
                add_generation_prompt=True,
                enable_thinking=conversation.thinking,
                tools=None,
                documents=None,
                bos_token="" if vocabulary.bos_id is None else vocabulary.tokens[vocabulary.bos_id],
                eos_token=vocabulary.tokens[vocabulary.eos_id],
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise UserError(f"the model's chat template refused these messages: {_one_line(error)}") from None

    def _fields(self, message: Message) -> dict[str, str]:
        fields = {"role": message.role, "content": self._disguise(message.content)}
        if message.reasoning:
            fields["reasoning_content"] = self._disguise(message.reasoning)
        return fields

    def _disguise(self, text: str) -> str:
        text = well_formed(text)
        for initial, disguise in self._disguises.items():
            text = text.replace(initial, disguise)
        return text

    def _reveal(self, text: str) -> str:
        for initial, disguise in self._disguises.items():
            text = text.replace(disguise, initial)
        return text


def _compile(source: str) -> Template:
    environment = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda layout: datetime.now().strftime(layout)
    return environment.from_string(source)


def _to_json(
    value: object, indent: int | None = None, separators: tuple[str, str] | None = None, sort_keys: bool = False
) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=False, indent=indent, separators=separators, sort_keys=sort_keys)


def _refuse(reason: str) -> NoReturn:
    raise UserError(reason)


def _one_line(error: Exception) -> str:
    return " ".join(well_formed(str(error)).split())[:300] or type(error).__name__
