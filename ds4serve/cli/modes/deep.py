"""`ds4serve bench --deep`."""

import argparse

from ds4serve.bench.benchmark import Peer
from ds4serve.bench.depth import Level, at_depths
from ds4serve.cli.modes import Findings, heading, tell, wanted
from ds4serve.cli.table import table
from ds4serve.settings import EngineSettings
from ds4serve.weights.file import ModelFile


def run(arguments: argparse.Namespace, file: ModelFile, settings: EngineSettings, peer: Peer | None) -> Findings:
    streams, prompts = wanted(arguments.streams), wanted(arguments.prompt)
    found = at_depths(file, settings, arguments.depth, prompts, streams, arguments.tokens, arguments.rounds, tell)
    rows = [
        [case, f"{level.depth:,}", f"{speed:,.1f}", f"{speed / first:.0%}", f"{level.prefix_seconds:,.2f}"]
        for level in found.levels
        for (case, speed), (_, first) in zip(_speeds(level), _speeds(found.levels[0]), strict=True)
    ]
    header = ["case", "depth", "tok/s", "of first depth", "prefix, s"]
    return Findings(found, f"{heading(file, found.device, found.plan)}\n\n{table(header, rows)}")


def _speeds(level: Level) -> list[tuple[str, float]]:
    prefills = [(f"prefill {turn.new_tokens:,}", turn.tokens_per_second) for turn in level.turns]
    return prefills + [(f"decode x{decode.streams}", decode.tokens_per_second) for decode in level.decodes]
