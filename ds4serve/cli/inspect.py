"""`ds4serve inspect`."""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ds4serve.bench.synthetic import EXPERT_CHOICES, SHAPES, synthetic_headers
from ds4serve.chat.tokenizer import check_tokenizer
from ds4serve.cli.flags import add_settings, read_settings, size
from ds4serve.cli.model import add_model, model_of
from ds4serve.cli.table import table
from ds4serve.devices.cuda.driver.card import Abilities
from ds4serve.engine.drafts.files import architecture_for
from ds4serve.engine.plan.hardware import CARDS, CardModel, card_named, hardware_of
from ds4serve.engine.plan.machine import preview
from ds4serve.engine.plan.sizes import GIB
from ds4serve.engine.plan.speed import SpeedEstimate
from ds4serve.errors import UserError
from ds4serve.settings import Budget, EngineSettings
from ds4serve.weights.file import ModelFile
from ds4serve.weights.progress import size_text
from ds4serve.weights.sources import headers_of
from ds4serve.weights.tensor import Tensor

_CARD_NAMES = ", ".join(card.name for card in CARDS)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"It fetches only headers. MODEL may also be a synthetic shape: {', '.join(SHAPES)}."
    add_model(parser)
    parser.add_argument("--experts", type=str.lower, choices=EXPERT_CHOICES, help="A synthetic shape's expert type.")
    add = parser.add_argument_group("another machine", "Without these, it plans for this one.").add_argument
    add("--gpu", type=_card, metavar="NAME", help=f"Plan for this card: {_CARD_NAMES}.")
    add("--vram", type=size, metavar="SIZE", help="Plan for a card of this size, such as 24GiB.")
    add("--ram", type=size, metavar="SIZE", help="Plan for a machine with this much free RAM.")
    add(
        "--shared-ram",
        type=size,
        metavar="SIZE",
        help="Plan for a GPU that shares this much free RAM, as a Jetson does.",
    )
    add = parser.add_argument_group("assumptions", "The estimate of speed prints those that it uses.").add_argument
    add("--hit-rate", type=_share, metavar="SHARE", help="The share of decode's experts that are resident, like 90%%.")
    for part, example in (("memory", "900GB/s"), ("link", "12GB/s"), ("disk", "7GB/s")):
        add(f"--{part}-speed", type=_speed, metavar="RATE", help=f"What the {part} really reaches, like {example}.")
    add_settings(parser, EngineSettings)


def run(arguments: argparse.Namespace) -> None:
    settings = read_settings(EngineSettings, arguments)
    if (arguments.gpu or arguments.vram is not None) and settings.device not in ("auto", "cuda"):
        raise UserError(f"--gpu and --vram can't take effect with --device {settings.device}")
    file = _headers(arguments)
    shards = f" in {len(file.paths)} shards" if len(file.paths) > 1 else ""
    print(f"{file.name} ({file.architecture}, {size_text(file.size_bytes)}{shards}): {file.path}\n")
    print(_tensor_table(file.tensors.values()), end="\n\n")

    architecture = architecture_for(file, settings)  # after the table, which helps with an unsupported file too
    check_tokenizer(file)
    print(
        f"{architecture.layers} layers, {architecture.experts_used} of {architecture.experts[0].count} experts "
        f"per token, vocabulary {architecture.vocabulary:,}, context {architecture.context:,}\n"
    )
    card, (vram_bytes, abilities) = arguments.gpu, _other_card(arguments)
    plan = preview(file, settings, vram_bytes, arguments.ram, card=abilities)
    print(*plan.lines(), *architecture.notes, sep="\n")
    if plan.machine.kind != "reference":
        hardware = hardware_of(plan, card, vram_bytes)
        hardware = replace(
            hardware,
            memory_bytes=arguments.memory_speed or hardware.memory_bytes,
            link_bytes=hardware.link_bytes and (arguments.link_speed or hardware.link_bytes),
            disk_bytes=arguments.disk_speed or hardware.disk_bytes,
        )
        print("", *SpeedEstimate(file, plan, hardware, arguments.hit_rate).lines(), sep="\n")


def _other_card(arguments: argparse.Namespace) -> tuple[int | None, Abilities]:
    """Its memory, or None for this machine's card."""
    card = arguments.gpu
    listed_bytes = int(card.vram_gib * GIB) if card else None
    if arguments.shared_ram is None and not (card and card.shares_ram):
        return listed_bytes if arguments.vram is None else arguments.vram, Abilities()
    given = [nbytes for nbytes in (arguments.shared_ram, arguments.vram, arguments.ram) if nbytes is not None]
    if len(given) > 1 or (card and not card.shares_ram):
        raise UserError(
            "a GPU that shares RAM has one memory: give --shared-ram without --vram, --ram or another --gpu"
        )
    return given[0] if given else listed_bytes, Abilities(shares_ram=True)


def _headers(arguments: argparse.Namespace) -> ModelFile:
    model = model_of(arguments)
    if model and model.lower() in SHAPES and not Path(model).exists():
        return synthetic_headers(model.lower(), experts=arguments.experts)
    if arguments.experts:
        raise UserError(f"--experts is for a synthetic shape: {', '.join(SHAPES)}")
    return headers_of(model)


def _card(text: str) -> CardModel:
    if card := card_named(text):
        return card
    raise argparse.ArgumentTypeError(f"expected one of {_CARD_NAMES}; for another card, give --vram and --memory-speed")


def _speed(text: str) -> int:
    if rate := size(text.strip().removesuffix("/s")):
        return rate
    raise argparse.ArgumentTypeError("expected a rate like 7GB/s")


def _share(text: str) -> float:
    with suppress(ValueError):
        share = Budget.parse(text).share if "%" in text else float(text)
        if share is not None and 0 <= share <= 1:
            return share
    raise argparse.ArgumentTypeError("expected a share like 90% or 0.9")


def _tensor_table(tensors: Iterable[Tensor]) -> str:
    groups: defaultdict[str, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        groups[tensor.type.name].append(tensor)
    rows = [_row(name, group) for name, group in sorted(groups.items())]
    total = _row("all", [tensor for group in groups.values() for tensor in group])
    return table(["type", "tensors", "weights", "MiB"], [*rows, total])


def _row(name: str, tensors: Sequence[Tensor]) -> list[str]:
    weights = sum(math.prod(tensor.shape) for tensor in tensors)
    return [name, f"{len(tensors):,}", f"{weights:,}", f"{sum(tensor.nbytes for tensor in tensors) / 2**20:,.1f}"]
