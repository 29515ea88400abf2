"""What an engine reports: its fixed facts, its counters and its load."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from ds4serve.kv.archive import DiskCounts

Phase = Literal["prefill", "decode"]
Tier = Literal["vram", "ram"]


@dataclass(frozen=True)
class EngineInfo:
    """What is settled at start-up."""

    device: Literal["cuda", "cpu", "reference"]
    device_note: str  # what was chosen, and why
    context: int
    vocab_size: int
    batched_session: int
    plan_lines: tuple[str, ...]


@dataclass(frozen=True)
class ExpertCounts:
    """Look-ups in one tier of the expert cache. A distinct expert counts once per step."""

    tier: Tier
    phase: Phase
    hits: int = 0
    misses: int = 0
    evictions: int = 0
    missed_bytes: int = 0  # misses times the mean size of an expert that can miss
    read_bytes: int = 0  # from the tier below; where the device doesn't count them, `missed_bytes`
    stalled_seconds: float = 0.0  # in which a step could only wait for the disk
    prefetches: int = 0  # experts whose copy began on a guess, a layer ahead
    prefetches_used: int = 0  # those that the layer then chose; they count as misses too


@dataclass(frozen=True)
class ExpertSlots:
    tier: Tier
    used: int
    total: int


@dataclass(frozen=True)
class ExpertMap:
    places: NDArray[np.uint8]  # [layers, experts]: the fastest tier that holds it; 0 is the disk, 1 RAM and 2 VRAM
    uses: NDArray[np.int64]  # [layers, experts]: tokens routed to it since the start


@dataclass(frozen=True)
class Stats:
    """Totals since warm-up ended, and the load at this moment."""

    prompt_tokens: int = 0  # of requests that have started, cached or not
    cached_tokens: int = 0  # those that the prefix cache supplied
    generation_tokens: int = 0
    prefill_steps: int = 0
    decode_steps: int = 0
    preemptions: int = 0
    non_finite: int = 0  # requests that failed on non-finite logits
    draft_tokens: int = 0  # that steps have verified
    draft_accepted_tokens: int = 0
    experts: tuple[ExpertCounts, ...] = ()  # one for each tier and phase

    running: int = 0
    waiting: int = 0
    kv_pages_used: int = 0  # by running sequences; pages that only the prefix cache keeps count as free
    kv_pages_total: int = 0
    kv_disk: DiskCounts = DiskCounts()
    expert_slots: tuple[ExpertSlots, ...] = ()  # one for each tier
