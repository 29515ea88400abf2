"""`ds4serve bench --ladder`."""

import argparse

from ds4serve.bench.benchmark import Peer
from ds4serve.bench.ladder import climb
from ds4serve.cli.modes import Findings, heading, tell, wanted
from ds4serve.cli.table import table
from ds4serve.errors import UserError
from ds4serve.settings import EngineSettings
from ds4serve.weights.file import ModelFile


def run(arguments: argparse.Namespace, file: ModelFile, settings: EngineSettings, peer: Peer | None) -> Findings:
    if len(arguments.depth) > 1:
        raise UserError("--ladder takes one --depth")
    streams = wanted(arguments.streams)
    ladder = climb(file, settings, arguments.depth[0], streams, arguments.tokens, arguments.rounds, tell)
    speeds = [rung.tokens_per_second for rung in ladder.rungs]
    rows = [
        [
            rung.name,
            f"{speed:,.1f}",
            f"{speed / below:.2f}",
            f"{speed / speeds[0]:.2f}",
            f"{rung.hit_rate:.1%}",
            "same" if rung.same_logprobs else "DIFFERENT",
        ]
        for rung, speed, below in zip(ladder.rungs, speeds, [speeds[0], *speeds], strict=False)
    ]
    header = ["rung", "tok/s", "gain", "in all", "hit rate", f"{ladder.checked_tokens} log-probabilities"]
    different = ", ".join(rung.name for rung in ladder.rungs if not rung.same_logprobs)
    failure = f"the log-probabilities differ from the first rung's on: {different}" if different else None
    return Findings(ladder, f"{heading(file, ladder.device, ladder.plan)}\n\n{table(header, rows)}", failure)
