"""Times a trained drafter against `--draft none` on random weights, for docs/drafts.md.

A random drafter is never right. So it runs for its cost, and then its guesses are overwritten with the reply that the
other side has recorded, with errors at the rate that gives `--length` tokens a step. The engine still chooses how many
to verify. Both sides run the core in this process, one after the other, with the same memory for experts.
Prefetching is off, as a synthetic model's routing is too easy to guess.
"""

import argparse
import random
import time
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

from ds4serve.devices.backends import choose
from ds4serve.devices.ops.sampling import SAMPLED
from ds4serve.engine.core import Core
from ds4serve.engine.drafts.files import architecture_for
from ds4serve.engine.loading import load
from ds4serve.engine.plan.machine import WHOLE
from ds4serve.engine.program import MOST_PROPOSING
from ds4serve.engine.request import Request, Sampling
from ds4serve.engine.sequence import Piece, Sequence
from ds4serve.kv.space import KvSpace
from ds4serve.settings import EngineSettings
from ds4serve.weights.file import ModelFile

PROMPT_TOKENS = 16


def open_core(file: ModelFile, opened: ExitStack, **flags: object) -> Core:
    flags |= {"ctx": 4096, "prefill_chunk": 128, "hot_list": "none", "prefetch": False}
    settings = EngineSettings.model_validate(flags)
    runner, _ = load(choose(settings.device)[0], file, architecture_for(file, settings), settings, WHOLE, opened)
    return Core(runner, KvSpace(runner.plan.kv))


def run(core: Core, seed: int, tokens: int) -> tuple[list[int], float]:
    """All of a sequence's tokens, sampled at temperature 1, and its tok/s after the first."""
    plan, times = core.runner.plan, []
    prompt = tuple(random.Random(seed).choices(range(plan.vocabulary), k=PROMPT_TOKENS))
    request = Request(str(seed), prompt, tokens, Sampling(seed=seed))
    sequence = Sequence(request, lambda _: times.append(time.perf_counter()), plan.context, plan.kv.page_tokens)
    core.scheduler.add(sequence)
    while not sequence.ended:
        core.step()
    core.finish()
    return sequence.tokens, (tokens - 1) / (times[-1] - times[0])


def plant(core: Core, replies: list[list[int]], length: float) -> None:
    proposing, draws = core.runner.proposing, random.Random(0)
    if not proposing.proposals:
        raise SystemExit("the model has no trained drafter: give --draft FILE")
    stages, launch, vocabulary = proposing.proposals[0].stages, proposing.launch, core.runner.plan.vocabulary
    rate = next(n / 1000 for n in count() if sum((n / 1000) ** depth for depth in range(stages + 1)) >= length)
    records = np.zeros(len(proposing.proposed), SAMPLED)

    def launch_and_overwrite(pieces: list[Piece], slot_params: NDArray[np.void]) -> None:
        launch(pieces, slot_params)
        (piece,) = pieces
        for stage, token in enumerate(replies[int(piece.sequence.request.id)][piece.start + 1 : piece.stop]):
            records["token"][stage * MOST_PROPOSING] = token if draws.random() < rate else draws.randrange(vocabulary)
        core.runner.device.write(proposing.proposed, records)

    proposing.launch = launch_and_overwrite  # type: ignore[method-assign]


def compare(file: ModelFile, cache: str, arguments: argparse.Namespace) -> str:
    seeds, flags = range(1 + arguments.rounds), {"device": arguments.device, "batched_session": 1}  # seed 0 warms up
    with ExitStack() as opened:
        core = open_core(file, opened, draft="none", expert_cache=None if cache == "all" else cache, **flags)
        replies, plain = zip(*(run(core, seed, arguments.tokens) for seed in seeds), strict=True)
        budget = None if cache == "all" else f"{core.runner.plan.expert_bytes}B"
    with ExitStack() as opened:
        core = open_core(file, opened, draft=arguments.draft, expert_cache=budget, **flags)
        plant(core, list(replies), arguments.length)
        drafted, drafting = zip(*(run(core, seed, arguments.tokens) for seed in seeds), strict=True)
    if drafted != replies:
        raise SystemExit("the replies differ")
    gains, totals = [b / a for a, b in zip(plain[1:], drafting[1:], strict=True)], core.scheduler.totals
    steps = f"{totals.draft_tokens / totals.decode_steps:.1f} | {totals.generation_tokens / totals.decode_steps:.2f}"
    speeds = f"{median(plain[1:]):,.1f} | {median(drafting[1:]):,.1f}"
    return f"| {cache} | {steps} | {speeds} | {median(gains):.2f}x ({min(gains):.2f} to {max(gains):.2f}) |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--draft", default="auto", help="As for `serve`.")
    parser.add_argument("--length", type=float, required=True, help="Tokens a step, if all drafts are verified.")
    parser.add_argument("--caches", nargs="+", default=["all"], metavar="BUDGET", help="Of experts, or `all` that fit.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=200)
    arguments = parser.parse_args()
    print("Assumed acceptance, without prefetching\n")
    print("| Experts resident | Drafts a step | Tokens a step | none, tok/s | Drafting, tok/s | Gain |")
    print("| --- " * 6 + "|")
    for cache in arguments.caches:
        print(compare(ModelFile.open(arguments.model), cache, arguments), flush=True)


if __name__ == "__main__":
    main()
