"""The replicas' reports, in the Prometheus text format. docs/metrics.md describes each metric."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ds4serve.cluster.meters import BUCKETS_SECONDS, Histogram
from ds4serve.cluster.report import Report
from ds4serve.engine.stats import ExpertCounts, ExpertSlots

PREFIX = "ds4serve_"

# A name that ends in _total is a counter; the others are gauges.
_PER_REPLICA: dict[str, tuple[str, Callable[[Report], float]]] = {
    "prompt_tokens_total": ("Prompt tokens, cached or not.", lambda r: r.stats.prompt_tokens),
    "cached_tokens_total": ("Prompt tokens that the prefix cache supplied.", lambda r: r.stats.cached_tokens),
    "generation_tokens_total": ("Tokens generated.", lambda r: r.stats.generation_tokens),
    "generation_tokens_per_second": ("Tokens generated a second, lately.", lambda r: r.tokens_per_second),
    "requests_running": ("Sequences in the batch.", lambda r: r.stats.running),
    "requests_waiting": ("Sequences waiting for a place in the batch.", lambda r: r.stats.waiting),
    "kv_pages_used": ("KV pages that running sequences hold.", lambda r: r.stats.kv_pages_used),
    "kv_pages": ("KV pages in all.", lambda r: r.stats.kv_pages_total),
    "preemptions_total": ("Sequences put back in the queue for lack of KV pages.", lambda r: r.stats.preemptions),
    "non_finite_logits_total": ("Requests that failed on non-finite logits.", lambda r: r.stats.non_finite),
}

_PER_TIER_AND_PHASE: dict[str, tuple[str, Callable[[ExpertCounts], float]]] = {
    "expert_cache_hits_total": ("Experts that a step found resident.", lambda c: c.hits),
    "expert_cache_misses_total": ("Experts that a step had to fetch.", lambda c: c.misses),
    "expert_cache_evictions_total": ("Experts that lost their slot.", lambda c: c.evictions),
    "expert_cache_hit_ratio": ("Hits over look-ups, since the start.", lambda c: c.hits / max(c.hits + c.misses, 1)),
    "expert_read_bytes_total": ("Bytes of experts read from the tier below.", lambda c: c.read_bytes),
    "expert_stalled_seconds_total": ("Time in which steps could only wait for the disk.", lambda c: c.stalled_seconds),
}

_PER_TIER: dict[str, tuple[str, Callable[[ExpertSlots], float]]] = {
    "expert_cache_slots_used": ("Slots that hold an expert.", lambda s: s.used),
    "expert_cache_slots": ("Slots in all.", lambda s: s.total),
}

_HISTOGRAMS: dict[str, tuple[str, Callable[[Report], Histogram]]] = {
    "time_to_first_token_seconds": ("From reaching the replica to the first token.", lambda r: r.latencies.first_token),
    "inter_token_latency_seconds": ("Between two tokens of a sequence.", lambda r: r.latencies.between_tokens),
}


def render(reports: Sequence[Report], replicas: Collection[str]) -> str:
    """`replicas` names all that should have reported."""
    # A failed replica and its replacement can overlap; then the healthy one speaks for the rank.
    by_name = {report.replica: report for report in sorted(reports, key=lambda report: report.failure is None)}
    return generate_latest(_Service(list(by_name.values()), sorted(replicas))).decode()


@dataclass(frozen=True)
class _Service(Collector):
    reports: Sequence[Report]
    replicas: Sequence[str]

    def collect(self) -> Iterator[Metric]:
        healthy = {report.replica for report in self.reports if report.failure is None}
        family = _family("replica_up", "Whether the replica answered, and is healthy.", "replica")
        for replica in self.replicas:
            family.add_metric([replica], replica in healthy)
        yield family

        for name, (text, of_report) in _PER_REPLICA.items():
            family = _family(name, text, "replica")
            for report in self.reports:
                family.add_metric([report.replica], of_report(report))
            yield family

        for name, (text, of_counts) in _PER_TIER_AND_PHASE.items():
            family = _family(name, text, "replica", "tier", "phase")
            for report in self.reports:
                for counts in report.stats.experts:
                    family.add_metric([report.replica, counts.tier, counts.phase], of_counts(counts))
            yield family

        for name, (text, of_slots) in _PER_TIER.items():
            family = _family(name, text, "replica", "tier")
            for report in self.reports:
                for slots in report.stats.expert_slots:
                    family.add_metric([report.replica, slots.tier], of_slots(slots))
            yield family

        bounds = [*map(str, BUCKETS_SECONDS), "+Inf"]
        for name, (text, histogram_of) in _HISTOGRAMS.items():
            histograms = HistogramMetricFamily(PREFIX + name, text, labels=["replica"])
            for report in self.reports:
                histogram = histogram_of(report)
                buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
                histograms.add_metric([report.replica], buckets, histogram.sum_seconds)
            yield histograms


def _family(name: str, text: str, *labels: str) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(PREFIX + name, text, labels=labels)
