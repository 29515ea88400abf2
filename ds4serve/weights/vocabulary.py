"""The tokenizer's data, as a GGUF file holds it."""

from dataclasses import dataclass, field
from typing import Any, TypeVar

from gguf import TokenType

from ds4serve.errors import UserError
from ds4serve.weights.file import ModelFile

__all__ = ["TokenType", "Vocabulary", "byte_tokens"]

T = TypeVar("T")


@dataclass(frozen=True)
class Vocabulary:
    """A byte-level BPE vocabulary. Normal tokens are spelt as in `byte_tokens`, all others as plain text."""

    tokens: tuple[str, ...] = field(repr=False)
    types: tuple[TokenType, ...] = field(repr=False)
    merges: tuple[str, ...] = field(repr=False)  # "left right", the first to apply first
    pre_tokenizer: str
    bos_id: int | None
    eos_id: int
    add_bos: bool
    chat_template: str | None = field(repr=False)
    eot_id: int | None = None  # ends a turn, in models where that isn't `eos_id`

    @classmethod
    def of(cls, file: ModelFile) -> "Vocabulary":
        tokens = _list(file, "tokenizer.ggml.tokens", str)
        if not tokens:
            raise UserError(f"{file.path} has no vocabulary: tokenizer.ggml.tokens is missing")
        model = _scalar(file, "tokenizer.ggml.model", str)
        if model != "gpt2":
            raise UserError(f"{file.path}: its tokenizer is {model!r:.40}; only byte-level BPE ('gpt2') is supported")

        types = _list(file, "tokenizer.ggml.token_type", int) or [TokenType.NORMAL] * len(tokens)
        known_types = {int(kind): kind for kind in TokenType}
        if len(types) != len(tokens) or not known_types.keys() >= set(types):
            raise UserError(f"{file.path} is damaged: tokenizer.ggml.token_type doesn't give each token a known type")

        def token_id(role: str) -> int | None:
            key = f"tokenizer.ggml.{role}_token_id"
            value = _scalar(file, key, int)
            if value is not None and not 0 <= value < len(tokens):
                raise UserError(f"{file.path} is damaged: {key} is {value}, but there are {len(tokens)} tokens")
            return value

        bos_id, eos_id = token_id("bos"), token_id("eos")
        if eos_id is None:
            raise UserError(f"{file.path} has no end-of-sequence token: tokenizer.ggml.eos_token_id is missing")
        return cls(
            tokens=tuple(tokens),
            types=tuple(known_types[kind] for kind in types),
            merges=tuple(_list(file, "tokenizer.ggml.merges", str)),
            pre_tokenizer=_scalar(file, "tokenizer.ggml.pre", str) or "default",
            bos_id=bos_id,
            eos_id=eos_id,
            add_bos=bos_id is not None and bool(_scalar(file, "tokenizer.ggml.add_bos_token", bool)),
            chat_template=_scalar(file, "tokenizer.chat_template", str) or None,
            eot_id=token_id("eot"),
        )

    def metadata(self) -> dict[str, Any]:
        """The GGUF keys from which `of` reads this vocabulary back."""
        keys = {
            "tokenizer.ggml.model": "gpt2",
            "tokenizer.ggml.pre": self.pre_tokenizer,
            "tokenizer.ggml.tokens": list(self.tokens),
            "tokenizer.ggml.token_type": [int(kind) for kind in self.types],
            "tokenizer.ggml.merges": list(self.merges) or None,
            "tokenizer.ggml.bos_token_id": self.bos_id,
            "tokenizer.ggml.eos_token_id": self.eos_id,
            "tokenizer.ggml.eot_token_id": self.eot_id,
            "tokenizer.ggml.add_bos_token": self.add_bos,
            "tokenizer.chat_template": self.chat_template,
        }
        return {key: value for key, value in keys.items() if value is not None}


def byte_tokens() -> list[str]:
    """The character that spells each byte. Visible Latin-1 stands for itself; the rest take U+0100 and up."""
    spare = map(chr, range(256, 512))
    return [char if char.isprintable() and char != " " else next(spare) for char in map(chr, range(256))]


def _scalar(file: ModelFile, key: str, kind: type[T]) -> T | None:
    value = file.metadata.get(key)
    if value is not None and not isinstance(value, kind):
        raise UserError(f"{file.path} is damaged: {key} should be of type {kind.__name__}")
    return value


def _list(file: ModelFile, key: str, kind: type[T]) -> list[T]:
    values = file.metadata.get(key, [])
    if not isinstance(values, list) or (values and not isinstance(values[0], kind)):  # an array has one type
        raise UserError(f"{file.path} is damaged: {key} should be an array of {kind.__name__}")
    return values
