"""POST /v1/chat/completions."""

from pydantic import Field

from ds4serve.api.body import parse_body
from ds4serve.api.errors import ApiError
from ds4serve.api.exchange import Translation
from ds4serve.api.job import Event, Job
from ds4serve.api.openai.fields import GenerationFields
from ds4serve.api.openai.messages import ConversationFields
from ds4serve.api.openai.wire import Json, OpenAiWriter, choice_json, finite, json_array
from ds4serve.api.served import ServedModel
from ds4serve.engine.request import MAX_TOP_LOGPROBS


class ChatFields(ConversationFields, GenerationFields):
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)


def translate_chat(body: bytes, model: ServedModel) -> Translation:
    fields = parse_body(body, ChatFields)
    if fields.top_logprobs and not fields.logprobs:
        raise ApiError("top_logprobs: needs logprobs to be true", param="top_logprobs")
    prompt = model.renderer.render(fields.conversation())
    model.check_prompt(prompt, "messages", wants_reply=True)
    job = fields.job(
        model,
        "chatcmpl",
        (prompt,),
        max_tokens=fields.max_completion_tokens or fields.max_tokens,
        top_logprobs=min(fields.top_logprobs, model.vocab_size) if fields.logprobs else None,
    )
    return Translation(job, ChatWriter(job, fields, model), fields.stream)


class ChatWriter(OpenAiWriter):
    def __init__(self, job: Job, fields: ChatFields, model: ServedModel) -> None:
        super().__init__(job, fields, model, "chat.completion", "chat.completion.chunk")
        self._begun: set[int] = set()

    def whole_choice(self, reply: Event) -> str:
        message = {"role": "assistant", "content": reply.text, "refusal": None}
        if self.job.prompts[0].reasoning_end is not None:
            message["reasoning_content"] = reply.reasoning
        return choice_json(reply.index, "message", message, self._logprobs(reply), reply.finish)

    def chunk_choices(self, event: Event) -> list[str]:
        """The role and the finish each get a chunk of their own, as clients are used to from OpenAI."""
        choices = []
        if event.index not in self._begun:
            self._begun.add(event.index)
            choices.append(choice_json(event.index, "delta", {"role": "assistant", "content": ""}))
        if event.text or event.reasoning or event.logprobs:
            delta = {"reasoning_content": event.reasoning} if event.reasoning else {}
            if event.text or not delta:
                delta["content"] = event.text
            choices.append(choice_json(event.index, "delta", delta, self._logprobs(event)))
        if event.finish:
            choices.append(choice_json(event.index, "delta", {}, finish=event.finish))
        return choices

    def _logprobs(self, event: Event) -> str:
        if self.job.top_logprobs is None:
            return "null"
        content = json_array(
            self._entry(token, logprob.value) | {"top_logprobs": [self._entry(*other) for other in logprob.top]}
            for token, logprob in zip(event.tokens, event.logprobs, strict=True)
        )
        return f'{{"content":{content},"refusal":null}}'

    def _entry(self, token: int, logprob: float) -> Json:
        return {"token": self.token_name(token), "logprob": finite(logprob), "bytes": [*self.tokenizer.spelling(token)]}
