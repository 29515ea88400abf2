"""How fast a machine moves bytes and multiplies, as far as that can be known without loading a model."""

import re
from contextlib import closing
from dataclasses import dataclass

from ds4serve.devices.backends import open_device
from ds4serve.devices.cuda.driver.card import find_card
from ds4serve.engine.plan.planner import Plan
from ds4serve.engine.plan.sizes import GIB

DISK_BYTES_PER_SECOND = 3e9  # an ordinary NVMe drive


@dataclass(frozen=True)
class Hardware:
    """Rates are for each second, and are what our kernels reach."""

    name: str
    memory_bytes: float
    matmul_flops: float
    attention_flops: float
    link_bytes: float | None = None  # None without a GPU
    disk_bytes: float = DISK_BYTES_PER_SECOND
    layer_seconds: float = 0.0  # in any step, however small: on a GPU a layer is a chain of a dozen kernels


@dataclass(frozen=True)
class CardModel:
    """The maker's figures."""

    name: str
    vram_gib: float
    gigabytes_per_second: int
    teraflops: int  # of dense fp16 with fp32 sums
    pcie: int | None  # None if it shares RAM; `vram_gib` is then what an idle machine has free
    alias: str | None = None  # in the driver's name for it

    @property
    def shares_ram(self) -> bool:
        return self.pcie is None

    @property
    def hardware(self) -> Hardware:
        """Every card is assumed to reach the shares of these figures that an H100 does (docs/performance.md)."""
        flops, memory = self.teraflops * 1e12, 0.78 * self.gigabytes_per_second * 1e9
        link = {5: 48e9, 4: 24e9, None: memory / 2}[self.pcie]  # within one memory, a fetch reads and writes it
        return Hardware(self.name, memory, 0.33 * flops, 0.25 * flops, link, layer_seconds=27e-6)


# An unlisted card is matched by size. If two here have the same size, the first is used.
CARDS = (
    CardModel("RTX 3060", 12, 360, 25, 4),
    CardModel("RTX 4080", 16, 717, 97, 4),
    CardModel("RTX 4090", 24, 1008, 165, 4),
    CardModel("RTX 3090", 24, 936, 71, 4),
    CardModel("RTX 5090", 32, 1792, 209, 5),
    CardModel("L40S", 45, 864, 362, 4),
    CardModel("H100", 79.6, 3350, 989, 5),
    CardModel("A100", 79.6, 2039, 312, 4),
    CardModel("RTX PRO 6000", 96, 1792, 500, 5),
    CardModel("H200", 140, 4800, 989, 5),
    CardModel("DGX Spark", 113, 273, 100, None, "GB10"),
)

# What one thread's matmuls reach on Zen 3 and Zen 4. The portable kernels' figure is a guess.
_THREAD_FLOPS = {"avx2": 105e9, "avx512": 145e9, "portable": 20e9}


def card_named(name: str) -> CardModel | None:
    """Takes `4090` and `rtx-4090` as well as the driver's `NVIDIA GeForce RTX 4090`."""
    models = {re.sub("RTX|DGX| ", "", own.upper()): card for card in CARDS for own in (card.name, card.alias) if own}
    text = re.sub("RTX|[ _-]", "", name.upper())
    return next((card for model, card in models.items() if model in text), None)


def hardware_of(plan: Plan, card: CardModel | None = None, vram_bytes: int | None = None) -> Hardware:
    """The speeds of the machine that `plan` is for. An unlisted card gets those of the listed one nearest in size."""
    if not plan.machine.backend.discrete:
        return _this_cpu(plan)
    if card is None and vram_bytes is None:
        card, vram_bytes = card_named(find_card().name), find_card().total_bytes
    alike = [card for card in CARDS if card.shares_ram == plan.machine.card.shares_ram]
    return (card or min(alike, key=lambda card: abs(card.vram_gib * GIB - (vram_bytes or 0)))).hardware


def cpu_hardware(instruction_set: str, threads: int, memory_bytes: float) -> Hardware:
    flops = threads * _THREAD_FLOPS[instruction_set]
    return Hardware(f"{threads} thread{'s' * (threads > 1)} of {instruction_set}", memory_bytes, flops, 0.4 * flops)


def _this_cpu(plan: Plan) -> Hardware:
    """Measures the memory's speed, which takes a fraction of a second."""
    from ds4serve.devices.cpu.library import chosen_instruction_set

    with closing(open_device("cpu", plan.workload, plan.machine.threads)) as device:
        memory_bytes = device.bandwidths().memory
    return cpu_hardware(chosen_instruction_set(plan.workload.instruction_set), plan.machine.threads, memory_bytes)
