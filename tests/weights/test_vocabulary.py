import pytest
from gguf.vocab import bytes_to_unicode

from ds4serve.weights.file import ModelFile
from ds4serve.weights.vocabulary import TokenType, Vocabulary, byte_tokens
from tests.tiny_models import write_granite


def test_reads_what_the_file_holds(tiny_deepseek4):
    vocabulary = Vocabulary.of(ModelFile.open(tiny_deepseek4))
    assert (vocabulary.bos_id, vocabulary.eos_id, vocabulary.add_bos) == (0, 1, False)
    assert vocabulary.pre_tokenizer == "joyai-llm"
    assert vocabulary.tokens[1] == "<｜end▁of▁sentence｜>"
    assert vocabulary.types[1] is TokenType.CONTROL
    assert vocabulary.types[vocabulary.tokens.index("</think>")] is TokenType.USER_DEFINED
    assert vocabulary.merges[0] == "Ġ a"
    assert "<｜User｜>" in vocabulary.chat_template


def test_bytes_are_spelt_as_in_gpt2():
    assert dict(enumerate(byte_tokens())) == bytes_to_unicode()
    assert [byte_tokens()[byte] for byte in b"\0\n a\x7f\xad\xff"] == list("ĀĊĠaġŃÿ")


@pytest.mark.parametrize(
    ("key", "value", "reason"),
    [
        ("tokens", None, "has no vocabulary"),
        ("tokens", [1, 2], "should be an array of str"),
        ("model", "llama", "only byte-level BPE"),
        ("token_type", [1, 1], "each token a known type"),
        ("token_type", [9] * 323, "each token a known type"),
        ("eos_token_id", None, "no end-of-sequence token"),
        ("eos_token_id", 323, "is 323, but there are 323 tokens"),
        ("bos_token_id", -1, "is -1"),
        ("pre", 5, "should be of type str"),
    ],
)
def test_a_bad_vocabulary_is_refused(key, value, reason, tmp_path, refusal):
    path = write_granite(tmp_path / "bad.gguf", layers=1, metadata={f"tokenizer.ggml.{key}": value})
    message = refusal(Vocabulary.of, ModelFile.open(path))
    assert message.startswith(str(path))
    assert reason in message
