"""DeepSeek V4's chat format. It is built in, as DeepSeek publishes no template and those in model files differ."""

from itertools import groupby, takewhile

from ds4serve.chat.conversation import Conversation, Effort, Message, Prompt, recent_turn_ends
from ds4serve.chat.tokenizer import Piece, Tokenizer

_MARKERS = ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>", "<think>", "</think>")

# DeepSeek's own words. The model was trained on them, so they must not change.
_ABSOLUTE_EFFORT = (
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to resolve the root cause, "
    "rigorously stress-testing your logic against all potential paths, edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, considered "
    "alternative, and rejected hypothesis to ensure absolutely no assumption is left unchecked.\n\n"
)
_BEYOND_EFFORT = (
    "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: exhaustively decompose "
    "the problem into its most fundamental components, trace every causal chain to its root, and resolve the "
    "underlying cause rather than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from multiple angles and are certain "
    "that no assumption remains unchecked and no error remains undiscovered.\n\n"
)


class DeepSeek4Renderer:
    """BOS, the system text, then turns of `<｜User｜>text<｜Assistant｜></think>answer EOS`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._bos, self._eos, self._user, self._assistant, self._think, self._end_think = (
            tokenizer.markers[marker] for marker in _MARKERS
        )
        # The 0731 release moved the first release's paragraph down a level. Only a file's template tells them apart.
        is_0731 = "Beyond maximum" in (tokenizer.vocabulary.chat_template or "")
        self._efforts: dict[Effort, str] = (
            {"high": _ABSOLUTE_EFFORT, "max": _BEYOND_EFFORT} if is_0731 else {"max": _ABSOLUTE_EFFORT}
        )

    @staticmethod
    def fits(tokenizer: Tokenizer) -> bool:
        """Whether the vocabulary has the format's markers."""
        return all(marker in tokenizer.markers for marker in _MARKERS)

    def render(self, conversation: Conversation) -> Prompt:
        thinking, encode = conversation.thinking, self._tokenizer.encode_pieces
        system = [message.content for message in takewhile(lambda m: m.role == "system", conversation.messages)]
        effort = self._efforts.get(conversation.effort, "") if thinking else ""
        head = encode([self._bos, effort, "\n\n".join(system)])
        history = encode(self._turns(conversation.messages[len(system) :], thinking))
        tokens = (*head, *history, self._assistant, self._think if thinking else self._end_think)

        # The next turn drops this reply's reasoning, so it differs from this sequence right after <｜Assistant｜>.
        positions = {len(head), *recent_turn_ends(tokens, frozenset([self._eos])), len(tokens) - 1} - {1}
        return Prompt(tokens, tuple(sorted(positions)), reasoning_end=self._end_think if thinking else None)

    def _turns(self, messages: tuple[Message, ...], thinking: bool) -> list[Piece]:
        """All that stands between two replies is one user turn.

        That includes a late system message: moving it to the top would change the prefix on every turn.
        """
        last_question = max((i for i, message in enumerate(messages) if message.role != "assistant"), default=-1)
        uses_tools = any(message.role == "tool" for message in messages)
        pieces: list[Piece] = []
        for are_replies, run in groupby(enumerate(messages), key=lambda item: item[1].role == "assistant"):
            if not are_replies:
                pieces += [self._user, "\n\n".join(_user_text(message) for _, message in run)]
                continue
            for index, reply in run:
                keeps_reasoning = thinking and (uses_tools or index > last_question)
                reasoning: list[Piece] = [self._think, reply.reasoning] if keeps_reasoning else []
                pieces += [self._assistant, *reasoning, self._end_think, reply.content, self._eos]
        return pieces


def _user_text(message: Message) -> str:
    return f"<tool_result>{message.content}</tool_result>" if message.role == "tool" else message.content
