"""`ds4serve bench --stall`."""

import argparse

from ds4serve.bench.benchmark import Peer
from ds4serve.bench.stall import Stall, stalls
from ds4serve.cli.modes import Findings, heading, tell, wanted
from ds4serve.cli.table import table
from ds4serve.errors import UserError
from ds4serve.settings import EngineSettings
from ds4serve.weights.file import ModelFile


def run(arguments: argparse.Namespace, file: ModelFile, settings: EngineSettings, peer: Peer | None) -> Findings:
    streams, prompts = wanted(arguments.streams), wanted(arguments.prompt)
    if not streams or not prompts:
        raise UserError("--stall needs both --streams and --prompt above 0")
    found = stalls(file, settings, streams, prompts, arguments.tokens, arguments.rounds, peer, tell)
    top = heading(file, found.device, found.plan) + (f"\nPeer: {found.peer_command}" if peer else "")
    header = ["server", "streams", "prompt", "quiet, ms", "p50", "p99", "longest", "prefill alone, s", "beside", "cost"]
    return Findings(found, f"{top}\n\n{table(header, [_row(stall) for stall in found.results])}")


def _row(stall: Stall) -> list[str]:
    gaps = (stall.quiet_gap_seconds, stall.p50_gap_seconds, stall.p99_gap_seconds, stall.longest_gap_seconds)
    alone, beside = stall.ttft_alone_seconds, stall.ttft_seconds
    row = [stall.contender, str(stall.streams), f"{stall.prompt_tokens:,}", *(f"{1e3 * gap:,.1f}" for gap in gaps)]
    return [*row, f"{alone:,.2f}", f"{beside:,.2f}", f"{beside / alone - 1:+.0%}"]
