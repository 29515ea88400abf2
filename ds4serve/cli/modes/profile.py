"""`ds4serve bench --profile`."""

import argparse

from ds4serve.bench.benchmark import Peer
from ds4serve.bench.profile import OpTime, StepProfile, profile
from ds4serve.cli.modes import Findings, heading, tell, wanted
from ds4serve.cli.table import table
from ds4serve.settings import EngineSettings
from ds4serve.weights.file import ModelFile


def run(arguments: argparse.Namespace, file: ModelFile, settings: EngineSettings, peer: Peer | None) -> Findings:
    streams, prompts = wanted(arguments.streams), wanted(arguments.prompt)
    found = profile(file, settings, arguments.depth, streams, prompts, arguments.tokens, arguments.rounds, tell)
    memory, link = found.bandwidths.memory / 1e9, found.bandwidths.link / 1e9
    top = f"{heading(file, found.device, found.plan)}\nBandwidth: memory {memory:,.1f} GB/s, misses {link:,.1f} GB/s"
    return Findings(found, "\n\n".join([top, *map(_table, found.steps)]))


def _table(step: StepProfile) -> str:
    total = sum(op.seconds for op in step.ops)

    def row(op: OpTime) -> list[str]:
        times = [f"{1e3 * seconds:,.3f}" for seconds in (op.seconds, op.limit_seconds, op.seconds - op.limit_seconds)]
        sizes = [f"{nbytes / 1e6:,.1f}" if nbytes else "" for nbytes in (op.memory_bytes, op.missed_bytes)]
        rates = [f"{op.limit_seconds / op.seconds:.0%}", f"{op.flops / op.seconds / 1e12:,.2f}" if op.flops else ""]
        return [op.op, str(op.calls), *times, f"{1e6 * op.seconds / op.calls:,.1f}", *sizes, *rates]

    header = ["op", "calls", "ms", "limit", "gap", "us/call", "MB", "missed MB", "of limit", "TFLOP/s"]
    title = (
        f"{step.phase.capitalize()}, rows {step.rows:,}, depth {step.depth:,}: the ops add up to {1e3 * total:,.3f} ms"
    )
    return f"{title}\n{table(header, [row(op) for op in (*step.ops, step.whole)])}"
