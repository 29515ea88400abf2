"""`ds4serve bench --turns`."""

import argparse

from ds4serve.bench.benchmark import Peer
from ds4serve.bench.depth import at_depths
from ds4serve.cli.modes import Findings, heading, tell
from ds4serve.cli.table import table
from ds4serve.settings import EngineSettings
from ds4serve.weights.file import ModelFile

NEW_TOKENS = (50, 500, 2000)


def run(arguments: argparse.Namespace, file: ModelFile, settings: EngineSettings, peer: Peer | None) -> Findings:
    found = at_depths(file, settings, arguments.depth, NEW_TOKENS, [], arguments.tokens, arguments.rounds, tell)
    rows = [
        [
            f"{level.depth:,}",
            f"{turn.cached_tokens:,}",
            f"{turn.new_tokens:,}",
            f"{1e3 * turn.ttft_seconds:,.1f}",
            f"{turn.tokens_per_second:,.1f}",
        ]
        for level in found.levels
        for turn in level.turns
    ]
    header = ["depth", "cached", "new", "first token, ms", "tok/s"]
    return Findings(found, f"{heading(file, found.device, found.plan)}\n\n{table(header, rows)}")
