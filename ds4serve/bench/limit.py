"""How fast the steps of a run could have been, given only the bytes of weights that they had to move."""

from dataclasses import dataclass

from ds4serve.devices.device import Bandwidths
from ds4serve.engine.stats import Phase, Stats
from ds4serve.models.model import Architecture
from ds4serve.weights.file import ModelFile


@dataclass(frozen=True)
class Traffic:
    """What one phase did between two readings of an engine's counters."""

    steps: int
    hits: int
    misses: int
    missed_bytes: int

    @classmethod
    def between(cls, before: Stats, after: Stats, phase: Phase) -> "Traffic":
        def totals(stats: Stats) -> tuple[int, ...]:
            fastest_tier = next(counts for counts in stats.experts if counts.phase == phase)
            steps = stats.decode_steps if phase == "decode" else stats.prefill_steps
            return steps, fastest_tier.hits, fastest_tier.misses, fastest_tier.missed_bytes

        return cls(*(late - early for early, late in zip(totals(before), totals(after), strict=True)))

    @property
    def hit_rate(self) -> float:
        return self.hits / max(self.hits + self.misses, 1)


@dataclass(frozen=True)
class Limit:
    bandwidths: Bandwidths
    dense_bytes: int  # read by every step
    expert_bytes: float  # the mean

    @classmethod
    def of(cls, file: ModelFile, architecture: Architecture, bandwidths: Bandwidths) -> "Limit":
        layers = architecture.experts
        unread = {part.name for layer in layers for part in layer.parts}
        # A step reads only a row of each table, unless the embedding is the output matrix too.
        unread |= {name for name in file.tensors if "tid2eid" in name}
        if "output.weight" in file.tensors:
            unread.add("token_embd.weight")
        dense_bytes = sum(tensor.nbytes for name, tensor in file.tensors.items() if name not in unread)
        return cls(bandwidths, dense_bytes, sum(layer.expert_bytes for layer in layers) / len(layers))

    def seconds(self, traffic: Traffic) -> float:
        """Reading the weights, or fetching the missed ones: whichever takes longer."""
        read_bytes = traffic.steps * self.dense_bytes + (traffic.hits + traffic.misses) * self.expert_bytes
        return max(read_bytes / self.bandwidths.memory, traffic.missed_bytes / self.bandwidths.link)
