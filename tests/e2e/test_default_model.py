import signal

import pytest

from ds4serve.weights.sources import resolve
from tests.e2e.servers import serving


@pytest.mark.download
def test_the_default_model_answers_the_openai_sdk(tmp_path):
    resolve(None)  # a first download may outlast our patience with a server
    question = [{"role": "user", "content": "What is the capital of France? Answer in one short sentence."}]
    options = {"model": "any", "messages": question, "temperature": 0, "max_tokens": 40}
    with serving(tmp_path) as server:
        whole = server.client.chat.completions.create(**options)
        chunks = list(
            server.client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True})
        )

        assert "Paris" in whole.choices[0].message.content
        assert whole.choices[0].finish_reason == "stop"
        streamed = "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        assert streamed == whole.choices[0].message.content
        assert chunks[-1].usage.prompt_tokens_details.cached_tokens > 0
        assert "granite" in server.client.models.list().data[0].id.lower()

        server.signal(signal.SIGINT)
        assert server.wait() == 0
        assert server.processes() == []
