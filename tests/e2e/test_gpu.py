import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.servers import serving


@pytest.mark.gpu
def test_a_cuda_replica_gives_the_same_bits_alone_and_in_a_batch(tiny_granite, tmp_path):
    flags = ("--device", "cuda", "--expert-cache", "50%", "--kv-cache", "64M")
    with serving(tmp_path, tiny_granite, *flags) as server:

        def reply(first):
            scores = server.complete(list(range(first, 3 * first)), 64, seed=first, logprobs=0).choices[0].logprobs
            return scores.tokens, scores.token_logprobs

        alone = [reply(first) for first in range(1, 9)]
        with ThreadPoolExecutor(8) as clients:
            assert list(clients.map(reply, range(1, 9))) == alone
        assert all(len(tokens) == 64 for tokens, _ in alone)
        assert "Device: CUDA" in server.output
        assert server.metric("expert_cache_hits_total", tier="vram", phase="decode") > 0
        assert server.metric("expert_cache_misses_total", tier="vram", phase="decode") > 0

        server.signal(signal.SIGTERM)
        assert server.wait() == 0
        assert server.processes() == []
