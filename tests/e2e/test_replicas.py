import json
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import islice

import httpx
import openai
import pytest

from ds4serve.engine.request import Update
from tests import tiny_models
from tests.api.scripted import serve
from tests.e2e.scripted_fleet import HANG
from tests.e2e.servers import PATIENCE_SECONDS, eventually, replica_of, reply_of, serving

FLAGS = ("--device", "cpu", "--threads", "1", "--kv-cache", "128M", "--batched-session", "1")
ENDLESS = 60000


@pytest.fixture(scope="module")
def pair(long_model, tmp_path_factory):
    flags = ("--replicas", 2, "--max-queued", 1, "--stall-timeout", 10)
    with serving(tmp_path_factory.mktemp("pair"), long_model, *FLAGS, *flags) as server:
        yield server


@pytest.fixture
def server(pair):
    eventually(lambda: pair.states() == ["ready", "ready"])
    eventually(lambda: pair.total("requests_running") == pair.total("requests_waiting") == 0)
    return pair


def test_conversations_spread_and_each_stays_with_its_cache(server):
    def turn(prompt):
        with server.stream(prompt, 200, seed=1) as stream:
            chunks = list(stream)
        tokens = [int(name.removeprefix("token_id:")) for name, _ in reply_of(chunks)[1]]
        return replica_of(stream), prompt + tokens, chunks[-1].usage.prompt_tokens_details.cached_tokens

    with server.stream([9], ENDLESS) as busy:
        first = turn([10, 11])
        assert first[0] != replica_of(busy)
    for _ in range(3):
        second = turn([*first[1], 12])
        assert (second[0], second[2]) == (first[0], len(first[1]) - 1)
        first = second
    assert server.total("routing_decisions_total", reason="prefix") >= 3


def test_turns_that_alternate_between_gateways_prefill_the_last_reply_again_at_most(server, long_model):
    """Ray's proxy would pick a gateway at random. So the second runs here, and has the first carry its tokens."""

    def relay(request):
        chunks = list(server.stream(list(request.prompt), request.max_tokens, seed=1))
        tokens = tuple(int(name.removeprefix("token_id:")) for name, _ in reply_of(chunks)[1])
        cached_tokens = chunks[-1].usage.prompt_tokens_details.cached_tokens
        return [Update(tokens=tokens, cached_tokens=cached_tokens, finish="length")]

    with serve(long_model) as second:
        second.generator.script, second.generator.context = relay, 2**16
        messages, last_prompt_tokens = [], 0
        for client in [server.client, second.sdk] * 5:
            messages.append({"role": "user", "content": "Whose turn is it now, yours or the other's?"})
            reply = client.chat.completions.create(model="any", messages=messages, max_tokens=20, seed=1)
            assert reply.usage.prompt_tokens_details.cached_tokens >= last_prompt_tokens
            messages.append(reply.choices[0].message)
            last_prompt_tokens = reply.usage.prompt_tokens


def test_beyond_the_queue_requests_are_refused_before_any_stream(server):
    """Pitfall 21."""
    with ThreadPoolExecutor(1) as clients, ExitStack() as streams:
        for _ in range(2):
            streams.enter_context(server.stream([1], ENDLESS))
        queued = clients.submit(server.complete, [1], 2)
        eventually(lambda: server.total("requests_waiting") == 1)
        for stream in (False, True):
            with pytest.raises(openai.RateLimitError) as raised:
                server.complete([1], 2, stream=stream)
            assert raised.value.response.headers["retry-after"] == "1"
        assert server.total("rejections_total", reason="queue_full") == 2
        streams.close()
        assert queued.result().usage.completion_tokens == 2


def test_a_retry_resumes_an_abandoned_prefill_on_the_same_replica(server):
    """Pitfall 20."""
    prompt, before = [token % 251 for token in range(3, 9000)], server.total("kv_pages_used")
    body = json.dumps({"prompt": prompt, "max_tokens": 1})
    lookups = lambda: server.total("expert_cache_hits_total", phase="prefill")  # noqa: E731
    start = lookups()
    with server.connect() as connection:
        connection.request("POST", "/v1/completions", body)
        eventually(lambda: lookups() > start)
    eventually(lambda: server.total("kv_pages_used") == before)
    usage = httpx.post(f"{server.url}/v1/completions", content=body, timeout=PATIENCE_SECONDS).json()["usage"]
    assert 0 < usage["prompt_tokens_details"]["cached_tokens"] < len(prompt) - 1


@pytest.mark.parametrize(
    ("number", "reason", "cause", "temperature"),
    [
        (signal.SIGKILL, "died", "was killed", 1),
        (signal.SIGSTOP, "stalled", "no answer|health checks", 0),
        pytest.param(signal.SIGSEGV, "died", "crashed.*Segmentation fault", 0, marks=pytest.mark.slow),
    ],
)
def test_a_stream_outlives_its_replica_unchanged(server, number, reason, cause, temperature):
    options = {"seed": 3, "temperature": temperature, "frequency_penalty": 0.5}
    expected = reply_of(server.stream([1, 2, 3], 3000, **options))
    before = server.total("failovers_total", reason=reason)
    processes = {replica: server.process_of(replica) for replica in "01"}
    with server.stream([1, 2, 3], 3000, **options) as stream:
        first, victim = next(stream), replica_of(stream)
        processes[victim].send_signal(number)
        eventually(lambda: server.metric("replica_up", replica=victim) == 0)
        assert server.status("/ready") == 200
        assert reply_of([first, *stream]) == expected
    assert server.total("failovers_total", reason=reason) == before + 1

    eventually(lambda: server.states() == ["ready", "ready"])
    eventually(lambda: processes[victim] not in server.processes())
    assert re.search(cause, server.replicas()[int(victim)]["last_failure"])
    assert re.search(f"replica {victim} .pid {processes[victim].pid} .*({cause})", server.output)
    assert {sample.labels.get("replica") for sample in server.samples()} == {"0", "1", None}


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek4", "qwen35", "flash_next", "gpt_oss", "glm"])
def test_a_stream_of_a_model_with_state_outlives_its_replica_unchanged(family, tmp_path):
    """The other replica rebuilds by prefill the state that the lost one had reached by decode."""
    drafter = {"mtp": True} if family in ("qwen35", "glm") else {}
    model = getattr(tiny_models, f"write_{family}")(tmp_path / "model.gguf", context=4096, **drafter)
    with serving(tmp_path, model, *FLAGS, "--replicas", 2) as server:
        eventually(lambda: server.states() == ["ready", "ready"])
        processes = {replica: server.process_of(replica) for replica in "01"}
        with server.stream([1, 2, 3], 2000, seed=3) as stream:
            before = list(islice(stream, 30))
            processes[replica_of(stream)].kill()
            resumed = reply_of([*before, *stream])
        assert server.total("failovers_total") == 1 and resumed[-1] == 2000
        assert resumed == reply_of(server.stream([1, 2, 3], 2000, seed=3))
        assert not drafter or server.total("draft_tokens_total") > 0


def test_structured_output_outlives_its_replica_unchanged(server):
    schema = {"type": "array", "items": {"enum": ["ab", "cd"]}, "minItems": 400, "maxItems": 400}
    form = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    options = {"model": "any", "messages": [{"role": "user", "content": "Hi"}], "response_format": form, "seed": 3}
    expected = server.client.chat.completions.create(**options).choices[0].message.content
    before = server.total("failovers_total")
    processes = {replica: server.process_of(replica) for replica in "01"}
    with server.client.chat.completions.create(**options, stream=True) as stream:
        texts = (chunk.choices[0].delta.content or "" for chunk in stream)
        first = next(filter(None, texts))
        processes[replica_of(stream)].kill()
        text = first + "".join(texts)
    assert server.total("failovers_total") == before + 1
    assert text == expected and len(json.loads(text)) == 400 and set(json.loads(text)) == {"ab", "cd"}


@pytest.mark.slow
def test_a_long_prefill_is_healthy_and_a_blocked_engine_is_not(long_model, tmp_path):
    """Pitfall 22."""
    flags = (*FLAGS, "--stall-timeout", 5, "--prefill-chunk", 8192)
    with serving(tmp_path, long_model, *flags, program="tests.e2e.scripted_fleet") as server:
        replica, prompts = server.replica(), [[first, *[7] * 16000] for first in range(3)]
        with ThreadPoolExecutor(len(prompts)) as clients:
            list(clients.map(server.complete, prompts, [1] * len(prompts)))
        assert server.total("failovers_total") == 0 and server.replica() == replica

        with pytest.raises(openai.InternalServerError, match="3 replicas in a row.*no progress for 5 s"):
            server.complete([HANG, 0], 5)
        eventually(lambda: server.states() in (["ready"], ["probation"]))
        assert replica not in server.processes()
        assert server.complete([1], 5).usage.completion_tokens == 5
