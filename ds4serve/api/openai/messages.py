"""The fields of a request that make up a conversation."""

from typing import Any, Literal

from pydantic import Field, field_validator

from ds4serve.api.body import Fields, Text
from ds4serve.chat.conversation import Conversation, Effort, Message

_NO_TOOLS = "tool calls aren't supported"
_EFFORTS: dict[str | None, Effort] = {"high": "high", "xhigh": "max", "max": "max"}


class MessageFields(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ""
    reasoning_content: Text = ""
    tool_calls: Any = None
    function_call: Any = None

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content

    @field_validator("tool_calls", "function_call")
    @classmethod
    def _refuse_calls(cls, calls: object) -> None:
        if calls:
            raise ValueError(_NO_TOOLS)

    def message(self) -> Message:
        return Message("system" if self.role == "developer" else self.role, self.content, self.reasoning_content)


class ThinkingSwitch(Fields):
    type: Literal["enabled", "disabled"]


class TemplateOptions(Fields):
    thinking: bool | None = None
    enable_thinking: bool | None = None


class ConversationFields(Fields):
    messages: list[MessageFields] = Field(min_length=1, fail_fast=True)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    thinking: ThinkingSwitch | None = None  # DeepSeek's switch
    chat_template_kwargs: TemplateOptions = TemplateOptions()  # vLLM's and llama.cpp's
    continue_final_message: bool = False
    tools: Any = None
    functions: Any = None
    tool_choice: Any = None

    @field_validator("tools", "functions")
    @classmethod
    def _refuse_tools(cls, tools: object) -> None:
        if tools:
            raise ValueError(_NO_TOOLS)

    @field_validator("tool_choice")
    @classmethod
    def _refuse_forced_call(cls, choice: object) -> None:
        if choice not in ("none", "auto"):
            raise ValueError(_NO_TOOLS)

    @field_validator("continue_final_message")
    @classmethod
    def _refuse_continuing(cls, wanted: bool) -> bool:
        if wanted:
            raise ValueError("continuing a message isn't supported; use /v1/completions")
        return wanted

    def conversation(self) -> Conversation:
        switches = (
            self.thinking and self.thinking.type == "enabled",
            self.chat_template_kwargs.thinking,
            self.chat_template_kwargs.enable_thinking,
            self.reasoning_effort not in (None, "none"),
        )
        return Conversation(
            messages=tuple(fields.message() for fields in self.messages),
            thinking=next(switch for switch in switches if isinstance(switch, bool)),
            effort=_EFFORTS.get(self.reasoning_effort, "normal"),
        )


def _text_of(part: object) -> str:
    match part:
        case {"type": "text", "text": str(text)} | {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if kind != "text":
            raise ValueError(f"parts of type {kind[:40]!a} aren't supported; only text is")
    raise ValueError('a part must be like {"type": "text", "text": "..."}')
