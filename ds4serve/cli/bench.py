"""`ds4serve bench`."""

import argparse
import json
import shlex
import shutil
from dataclasses import asdict
from pathlib import Path

from ds4serve.bench.benchmark import Comparison, Peer, Result, benchmark
from ds4serve.bench.cases import Case
from ds4serve.bench.synthetic import is_synthetic
from ds4serve.cli.flags import add_settings, at_least, read_settings
from ds4serve.cli.model import add_model, open_model
from ds4serve.cli.modes import add_modes, run_mode, tell
from ds4serve.cli.sessions import add_sessions, bench_url
from ds4serve.cli.table import table
from ds4serve.engine.drafts.files import architecture_for, with_local_draft
from ds4serve.errors import UserError
from ds4serve.settings import MAX_BATCHED_SESSION, EngineSettings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def counts(flag: str, minimum: int, default: int | list[int], text: str) -> None:
        shown = " ".join(map(str, default)) if isinstance(default, list) else default
        parser.add_argument(
            flag,
            type=at_least(minimum),
            nargs="+" if isinstance(default, list) else None,
            default=default,
            metavar="N",
            help=f"{text} Default: {shown}.",
        )

    add_model(parser)
    counts("--prompt", 0, [512], "Prompt lengths to time prefill at; 0 skips prefill.")
    counts("--streams", 0, [1, 4, 8], "Numbers of streams to time decode at; 0 skips decode.")
    counts("--depth", 1, [4], "Prompt lengths that decode starts from.")
    counts("--tokens", 4, 64, "Decode steps to time.")
    counts("--rounds", 1, 3, "Runs of each case; the median counts.")
    parser.add_argument("--text", type=Path, metavar="FILE", help="A text to cut prompts from. Default: random tokens.")
    parser.add_argument("--peer", metavar="PATH", help="A llama-server to time on the same file, in turns.")
    parser.add_argument(
        "--peer-flags", type=shlex.split, default=[], metavar="TEXT", help="More flags for it: --peer-flags='-cmoe'."
    )
    parser.add_argument("--json", action="store_true", help="Print JSON instead of a table.")
    add_modes(parser)
    add_sessions(parser)
    add_settings(parser, EngineSettings, without=["prefix_cache"])


def run(arguments: argparse.Namespace) -> None:
    if arguments.url:
        if arguments.mode or arguments.peer or arguments.text:
            raise UserError("--url takes no mode and no --peer or --text")
        bench_url(arguments)
        return
    if arguments.text and arguments.mode:
        raise UserError("--text takes no mode")
    settings, cases, peer = read_settings(EngineSettings, arguments), _cases(arguments), _peer(arguments)
    if "draft" not in settings.model_fields_set:  # replies to random prompts loop, which drafts would flatter
        settings = settings.model_copy(update={"draft": "none"})
    file = open_model(arguments)
    if is_synthetic(file) and "prefetch" not in settings.model_fields_set:
        settings = settings.model_copy(update={"prefetch": False})
        tell("Prefetching is off, as a synthetic model's routing is too easy to guess")
    if arguments.mode:
        if architecture_for(file, settings).proposer:
            raise UserError(f"--{arguments.mode} takes no trained drafter: give --draft ngram or none")
        run_mode(arguments, file, settings, peer)
        return
    settings = with_local_draft(file, settings)
    outcome = benchmark(file, settings, cases, arguments.rounds, peer, tell, arguments.text)
    print(json.dumps(asdict(outcome), indent=2) if arguments.json else _text(outcome))


def _cases(arguments: argparse.Namespace) -> list[Case]:
    if max(arguments.streams) > MAX_BATCHED_SESSION:
        raise UserError(f"--streams goes up to {MAX_BATCHED_SESSION}")
    cases = [Case("prefill", 1, tokens) for tokens in arguments.prompt if tokens]
    for depth in arguments.depth:
        cases += [Case("decode", streams, depth, arguments.tokens) for streams in arguments.streams if streams]
    if not cases:
        raise UserError("--prompt 0 and --streams 0 leave nothing to time")
    return cases


def _peer(arguments: argparse.Namespace) -> Peer | None:
    if arguments.peer is None:
        return None
    if (program := shutil.which(arguments.peer)) is None:
        raise UserError(f"--peer {arguments.peer} is not a program")
    return Peer(Path(program).absolute(), arguments.peer_flags)


def _text(outcome: Comparison) -> str:
    memory, link = outcome.memory_bytes_per_second / 1e9, outcome.link_bytes_per_second / 1e9
    lines = [f"Model: {outcome.model}", f"Device: {outcome.device}", *outcome.plan]
    lines.append(f"Bandwidth: memory {memory:,.1f} GB/s, missed experts {link:,.1f} GB/s")
    header = ["phase", "streams", "prompt", "tok/s", "hit rate", "limit", "of limit"]
    if outcome.peer_command:
        lines.append(f"Peer: {outcome.peer_command}")
        header += ["peer", "ratio"]
    return "\n".join([*lines, "", table(header, [_row(result) for result in outcome.results])])


def _row(result: Result) -> list[str]:
    case, speed, limit = result.case, result.tokens_per_second, result.limit_tokens_per_second
    row = [case.phase, str(case.streams), f"{case.prompt_tokens:,}", f"{speed:,.1f}", f"{result.hit_rate:.1%}"]
    row += [f"{limit:,.0f}", f"{speed / limit:.0%}"]
    if peer := result.peer_tokens_per_second:
        row += [f"{peer:,.1f}", f"{speed / peer:.2f}"]
    return row
