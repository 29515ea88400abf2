import io
import ipaddress
import json
import re
import shlex
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from ds4serve.cli.main import main
from ds4serve.engine.engine import Engine
from ds4serve.engine.request import Request, Sampling
from ds4serve.settings import EngineSettings
from tests.e2e.servers import eventually, reply_of, serving

FLAGS = ("--device", "cpu", "--threads", "1", "--expert-cache", "50%", "--batched-session", "4", "--kv-cache", "128M")


@pytest.fixture(scope="module")
def server(long_model, tmp_path_factory):
    with serving(tmp_path_factory.mktemp("server"), long_model, *FLAGS, "--served-model-name", "tiny") as server:
        yield server


def test_the_printed_curl_line_works(server):
    _, url, _, header, _, body = shlex.split(re.search(r"curl .*", server.output)[0])
    reply = httpx.post(url, content=body, headers=dict([header.split(": ")]), timeout=60).json()
    assert reply["model"] == "tiny"
    assert reply["usage"]["completion_tokens"] > 0
    assert "Device: CPU" in server.output
    assert "24 of 48 experts" in server.output
    assert server.status("/health") == server.status("/ready") == 200


def test_concurrent_streams_get_exactly_what_an_engine_gives_alone(server, long_model):
    prompts = [tuple(range(first, first + 3 * first)) for first in range(1, 7)]  # more than run at once

    def through_server(prompt):
        chunks = server.complete(prompt, 100, seed=5, logprobs=0, stream=True)
        scores = [choice.logprobs for chunk in chunks for choice in chunk.choices if choice.logprobs]
        return [pair for score in scores for pair in zip(score.tokens, score.token_logprobs, strict=True)]

    with ThreadPoolExecutor(len(prompts)) as clients:
        served = list(clients.map(through_server, prompts))
    with Engine(long_model, EngineSettings(device="cpu", threads=1, ctx=256)) as engine:
        for prompt, pairs in zip(prompts, served, strict=True):
            (alone,) = engine.generate([Request("r", prompt, 100, Sampling(seed=5), top_logprobs=0)])
            assert pairs == [(f"token_id:{t}", p.value) for t, p in zip(alone.tokens, alone.logprobs, strict=True)]


def test_metrics_count_a_request(server):
    def counts():
        names = ["prompt_tokens_total", "generation_tokens_total"]
        names += ["time_to_first_token_seconds_count", "inter_token_latency_seconds_count"]
        lookups = (
            server.metric(f"expert_cache_{kind}_total", phase="decode", tier="ram") for kind in ("hits", "misses")
        )
        return [*map(server.metric, names), sum(lookups)]

    before = counts()
    server.complete([9, 8, 7, 6, 5], 11)
    grown = [after - earlier for earlier, after in zip(before, counts(), strict=True)]
    assert grown == [5, 11, 1, 10, 10 * 3 * 4]  # ten decode steps, each with three layers of four experts
    assert all(sample.labels.get("replica", sample.labels.get("gateway")) == "0" for sample in server.samples())


def test_a_client_that_leaves_frees_its_work(server):
    before = server.metric("generation_tokens_total")
    with server.complete([1, 2, 3], 60000, stream=True) as stream:
        next(stream)
        assert server.metric("requests_running") == 1
        assert server.metric("kv_pages_used") > 0
    eventually(lambda: server.metric("requests_running") == server.metric("kv_pages_used") == 0)
    assert server.metric("generation_tokens_total") - before < 60000


def test_every_socket_is_on_loopback(server):
    sockets = [each for process in server.processes() for each in process.net_connections()]
    hosts = {end.ip.removeprefix("::ffff:") for each in sockets for end in (each.laddr, each.raddr) if end}
    assert hosts
    assert [host for host in hosts if not ipaddress.ip_address(host).is_loopback] == []
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in server.processes())


def test_chat_keeps_the_conversation_until_it_is_cleared(server, monkeypatch, capsys):
    def prompt_tokens_of(lines):
        before = server.metric("prompt_tokens_total")
        monkeypatch.setattr("sys.stdin", io.StringIO(lines))
        assert main(["chat", "--url", server.url, "--max-tokens", "8", "--temperature", "0"]) == 0
        return server.metric("prompt_tokens_total") - before

    once = prompt_tokens_of("Hello\n")
    assert capsys.readouterr().out.strip()
    assert prompt_tokens_of("Hello\n/clear\nHello\n") == 2 * once
    assert prompt_tokens_of("Hello\nHello\n") > 2 * once


def test_a_long_prompts_scores_arrive_whole(server):
    prompt = [token % 200 for token in range(4500)]
    scores = server.complete(prompt, 0, echo=True, logprobs=1).choices[0].logprobs
    assert scores.tokens == [f"token_id:{token}" for token in prompt]
    assert (
        scores.token_logprobs[:100]
        == server.complete(prompt[:100], 0, echo=True, logprobs=1).choices[0].logprobs.token_logprobs
    )
    assert len(scores.token_logprobs) == len(prompt)


def test_a_stream_waits_for_the_replacement_of_its_only_replica(server):
    expected = reply_of(server.stream([1, 2, 3], 3000, seed=1))
    replica = server.replica()
    with server.stream([1, 2, 3], 3000, seed=1) as stream:
        first = next(stream)
        replica.send_signal(signal.SIGKILL)

        eventually(lambda: server.status("/ready") == 503)
        refused = httpx.post(f"{server.url}/v1/completions", content=json.dumps({"prompt": [1]}))
        assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
        assert server.metric("replica_up") == 0
        assert server.status("/health") == 200

        assert reply_of([first, *stream]) == expected
    assert server.metric("replica_up", replica="0") == 1
    assert server.metric("failovers_total", reason="died") == 1
