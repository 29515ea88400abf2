"""Times the cases for DeepSeek V4 Flash in docs/performance.md. It needs an 80 GB card and 125 GiB of RAM.

Prefetching is off throughout, as a synthetic model's routing is too easy to guess.
"""

import argparse
import json
import random
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

import httpx

DS4SERVE = f"{shlex.quote(sys.executable)} -m ds4serve"
VOCABULARY = 129_280
REPLY_TOKENS, WARM_TOKENS, PROMPT_TOKENS, ROUNDS = 160, 1200, 4096, 3

SERVED = {  # for each share of the experts in VRAM, the flags and the streams
    "53.5%": ("--expert-cache 53.5%", (1, 4, 8)),
    "25%": ("--expert-cache 25%", (1, 8)),
    "all": ("--batched-session 32", (1, 4, 8, 32)),
}
PEER_SHARE = "53.5%"
PEER_FLAGS = (
    "-np 8 -c 40960 -t 16 -ngl 99 -fit off --cache-ram 0 -ctxcp 0 -b 4096 -ub 4096 -lzm off -bs -cmoe -lm none"
    " --moe-cache-mib 39771"
)
MODES = {
    "profile": "--profile --streams 1 8 --prompt 4096 --tokens 100",
    "deep": "--deep --depth 4 32000 --prompt 4096 --streams 1 8 64 --tokens 48",
    "stall": "--stall --expert-cache 53.5% --streams 4 --prompt 16000",
}
PARTS = (*SERVED, *MODES)


def ask_server(port: int, prompts: list[list[int]], reply: int) -> int:
    def complete(prompt: list[int]) -> int:
        body = {"model": "m", "temperature": 1, "top_k": 40, "ignore_eos": True, "max_tokens": reply, "prompt": prompt}
        connection = HTTPConnection("127.0.0.1", port, timeout=600)  # httpx takes tens of milliseconds to set up
        with closing(connection):
            connection.request("POST", "/v1/completions", json.dumps(body), {"content-type": "application/json"})
            answer = json.load(connection.getresponse())
        if "usage" not in answer:
            raise SystemExit(f"a request failed: {answer}")
        return int(answer["usage"]["completion_tokens"])

    with ThreadPoolExecutor(len(prompts)) as pool:
        return sum(pool.map(complete, prompts))


def tokens_per_second(port: int, streams: int, prompt: int, reply: int) -> float:
    """Of whole requests, with prompts that no cache has seen. A reply of one token times the prompt."""
    prompts = [random.choices(range(300, VOCABULARY), k=prompt) for _ in range(streams)]
    start = time.perf_counter()
    tokens = ask_server(port, prompts, reply)
    return round((streams * prompt if reply == 1 else tokens) / (time.perf_counter() - start), 1)


def figures(port: int, streams: tuple[int, ...]) -> str:
    tokens_per_second(port, 1, PROMPT_TOKENS, 1)
    tokens_per_second(port, 8, 4, WARM_TOKENS // 8)
    cases = {f"decode x{count}": (count, 4, REPLY_TOKENS) for count in streams}
    cases[f"prefill {PROMPT_TOKENS}"] = (1, PROMPT_TOKENS, 1)
    return json.dumps(
        {name: median(tokens_per_second(port, *case) for _ in range(ROUNDS)) for name, case in cases.items()}
    )


@contextmanager
def serving(command: str, probe: str) -> Iterator[int]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    arguments = [*shlex.split(command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(arguments, stdout=sys.stderr) as server:
        try:
            while not _answers(f"http://127.0.0.1:{port}{probe}"):
                if server.poll() is not None:
                    raise SystemExit(f"this didn't start: {command}")
                time.sleep(0.3)
            yield port
        finally:
            server.terminate()


def _answers(url: str) -> bool:
    with suppress(httpx.HTTPError):
        return httpx.get(url, trust_env=False).is_success
    return False


def ds4serve(arguments: str) -> None:
    print(f"\nds4serve {arguments}", flush=True)
    subprocess.run(shlex.split(f"{DS4SERVE} {arguments}"), check=True)


def served(share: str, model: str, peer: str | None) -> None:
    flags, streams = SERVED[share]
    flags += " --hot-list none --draft none --no-prefetch --no-request-log"
    with serving(f"{DS4SERVE} serve {model} {flags}", "/ready") as port:
        print(share, "ds4serve", figures(port, streams), flush=True)
    if peer and share == PEER_SHARE:
        with serving(f"{peer} -m {model} {PEER_FLAGS}", "/health") as port:
            print(share, "llama.cpp", figures(port, streams), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="A synthetic Flash; it is written if it doesn't exist.")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS, metavar="PART", help="Default: all.")
    parser.add_argument("--peer", type=shlex.quote, help="A llama-server. It pins a second copy of the experts.")
    arguments = parser.parse_args()
    print("Synthetic weights, without drafts or prefetching", flush=True)
    model, peer = shlex.quote(str(arguments.model)), arguments.peer
    if not arguments.model.exists():
        ds4serve(f"synthesize deepseek-v4-flash -o {model}")
    for part in arguments.parts:
        if part in SERVED:
            served(part, model, peer)
        else:
            ds4serve(f"bench {model} {MODES[part]} --hot-list none --rounds 1")


if __name__ == "__main__":
    main()
