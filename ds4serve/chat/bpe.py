"""Plain text to token ids, by the `tokenizers` library. No text yields a marker here."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import tokenizers

from ds4serve.errors import UserError
from ds4serve.weights.vocabulary import Vocabulary

_GPT2 = (r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+",)

# Spelt exactly as in DeepSeek's tokenizer.json: tokenizers 1.0 recognises that text, and then needs no regex engine.
_DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    "[!\"#$%&'()*+,\\-./:;<=>?@\\[\\\\\\]^_`{|}~][A-Za-z]+"
    "|[^\r\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
    "| ?[\\p{P}\\p{S}]+[\r\n]*"
    "|\\s*[\r\n]+"
    "|\\s+(?!\\S)"
    "|\\s+",
)

# How each pre-tokenizer cuts text into words; a pattern works inside the pieces of the one before.
# For `refact`, llama.cpp cuts out digits first. Granite's own tokenizer doesn't, and it is the one we match.
_SPLITS = {"gpt-2": _GPT2, "refact": _GPT2, "deepseek-v3": _DEEPSEEK, "joyai-llm": _DEEPSEEK}

# The library takes some fifty times a text's size in memory, so long text is encoded in parts.
_WORD_END = re.compile(r"\S ")  # no pattern above joins these two characters, so a cut there changes nothing
_PART_CHARACTERS = 2**16
_MAX_PART_CHARACTERS = 2**20


def check_pre_tokenizer(vocabulary: Vocabulary) -> None:
    """Refuse a vocabulary whose rules for cutting words are unknown."""
    if vocabulary.pre_tokenizer not in _SPLITS:
        raise UserError(
            f"the model's pre-tokenizer (tokenizer.ggml.pre) is {vocabulary.pre_tokenizer!r:.40}, "
            f"which isn't supported; supported: {', '.join(_SPLITS)}"
        )


class Bpe:
    """Byte-level BPE over `words`, the vocabulary's normal tokens."""

    def __init__(self, vocabulary: Vocabulary, words: Mapping[str, int]) -> None:
        check_pre_tokenizer(vocabulary)
        splits = [
            {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
            for pattern in _SPLITS[vocabulary.pre_tokenizer]
        ]
        to_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        pairs = (merge.partition(" ")[::2] for merge in vocabulary.merges)
        merges = [(left, right) for left, right in pairs if left in words and right in words and left + right in words]
        # The library's classes changed in 1.0, but its file format didn't.
        description = {
            "version": "1.0",
            "added_tokens": [],
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, to_bytes]},
            "model": {"type": "BPE", "vocab": words, "merges": merges},
        }
        try:
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(description))
            self._library = loaded if tokenizers.__version__.startswith("0.") else loaded.compile()
        except Exception as error:  # before 1.0 the library raises plain Exception
            raise UserError(f"the model's vocabulary is damaged: {error}") from None

    def encode(self, text: str) -> Iterator[list[int]]:
        """The tokens of each part of the text. `encode_batch` lets other threads run meanwhile, in every version."""
        start = 0
        while start < len(text):
            word_end = _WORD_END.search(text, start + _PART_CHARACTERS, start + _MAX_PART_CHARACTERS)
            end = word_end.start() + 1 if word_end else start + _MAX_PART_CHARACTERS
            yield self._library.encode_batch([text[start:end]])[0].ids
            start = end
