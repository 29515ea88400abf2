"""The replicas' reports, in the Prometheus text format. docs/metrics.md describes each metric."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ds4serve.api.http.ticket import Outcome
from ds4serve.cluster.counters import ANONYMOUS, BUCKETS_SECONDS, Histogram, KeyUsage, Rejection, Tally
from ds4serve.cluster.gateway.member import Loss
from ds4serve.cluster.gateway.routing import Reason
from ds4serve.cluster.protocol import Report
from ds4serve.engine.stats import ExpertCounts, ExpertSlots

PREFIX = "ds4serve_"

# A name that ends in _total is a counter; the others are gauges.
_PER_REPLICA: dict[str, tuple[str, Callable[[Report], float]]] = {
    "prompt_tokens_total": ("Prompt tokens, cached or not.", lambda r: r.stats.prompt_tokens),
    "cached_tokens_total": ("Prompt tokens that the prefix cache supplied.", lambda r: r.stats.cached_tokens),
    "prefix_cache_queries_total": ("Tokens looked up in the prefix cache.", lambda r: r.stats.prompt_tokens),
    "prefix_cache_hits_total": ("Tokens found in the prefix cache.", lambda r: r.stats.cached_tokens),
    "generation_tokens_total": ("Tokens generated.", lambda r: r.stats.generation_tokens),
    "generation_tokens_per_second": ("Tokens generated a second, lately.", lambda r: r.tokens_per_second),
    "draft_tokens_total": ("Guessed tokens that steps have verified.", lambda r: r.stats.draft_tokens),
    "draft_accepted_tokens_total": ("Those that were right.", lambda r: r.stats.draft_accepted_tokens),
    "requests_running": ("Sequences in the batch.", lambda r: r.stats.running),
    "requests_waiting": ("Sequences waiting for a place in the batch.", lambda r: r.stats.waiting),
    "kv_pages_used": ("KV pages that running sequences hold.", lambda r: r.stats.kv_pages_used),
    "kv_pages": ("KV pages in all.", lambda r: r.stats.kv_pages_total),
    "kv_disk_restored_tokens_total": ("Tokens whose KV came from disk.", lambda r: r.stats.kv_disk.restored_tokens),
    "kv_disk_read_bytes_total": ("Bytes of KV read from disk.", lambda r: r.stats.kv_disk.read_bytes),
    "kv_disk_written_bytes_total": ("Bytes of KV written to disk.", lambda r: r.stats.kv_disk.written_bytes),
    "kv_disk_errors_total": ("Damaged KV files, and failed reads and writes.", lambda r: r.stats.kv_disk.errors),
    "kv_disk_used_bytes": ("Bytes in the KV folder, which replicas may share.", lambda r: r.stats.kv_disk.used_bytes),
    "preemptions_total": ("Sequences sent back to wait for pages or a fair turn.", lambda r: r.stats.preemptions),
    "non_finite_logits_total": ("Requests that failed on non-finite logits.", lambda r: r.stats.non_finite),
}

_PER_TIER_AND_PHASE: dict[str, tuple[str, Callable[[ExpertCounts], float]]] = {
    "expert_cache_hits_total": ("Experts that a step found resident.", lambda c: c.hits),
    "expert_cache_misses_total": ("Experts that a step had to fetch.", lambda c: c.misses),
    "expert_cache_evictions_total": ("Experts that lost their slot.", lambda c: c.evictions),
    "expert_cache_hit_ratio": ("Hits over look-ups, since the start.", lambda c: c.hits / max(c.hits + c.misses, 1)),
    "expert_prefetches_total": ("Experts whose copy began on a guess, a layer ahead.", lambda c: c.prefetches),
    "expert_prefetches_used_total": ("Those that the layer then chose.", lambda c: c.prefetches_used),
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
    "request_queue_time_seconds": ("From reaching the replica to the first step.", lambda r: r.latencies.queue),
    "request_prefill_time_seconds": ("From the first step to the first token.", lambda r: r.latencies.prefill),
}

_BATCH_BOUNDS = (1, 2, 4, 8, 16, 32, 64)

# Each has the label that tells its reasons apart, and all of those, so that a series exists before it first grows.
_PER_GATEWAY: dict[str, tuple[str, str, Sequence[str], Callable[[Tally], Mapping[str, int]]]] = {
    "routing_decisions_total": ("Sequences sent to a replica.", "reason", get_args(Reason), lambda t: t.routed),
    "failovers_total": ("Sequences that lost their replica.", "reason", get_args(Loss), lambda t: t.failovers),
    "rejections_total": ("Requests turned away.", "reason", get_args(Rejection), lambda t: t.rejections),
    "requests_total": ("Admitted requests that have ended.", "finish_reason", get_args(Outcome), lambda t: t.finished),
}

_PER_KEY: dict[str, tuple[str, Callable[[KeyUsage], int]]] = {
    "key_prompt_tokens_total": ("Prompt tokens of a key's requests, cached or not.", lambda u: u.prompt_tokens),
    "key_cached_tokens_total": ("Those that the prefix cache supplied.", lambda u: u.cached_tokens),
    "key_generation_tokens_total": ("Tokens generated for a key.", lambda u: u.generation_tokens),
}


def render(
    reports: Sequence[Report], up: Mapping[str, bool], tallies: Sequence[Tally], keys: Sequence[str] = (ANONYMOUS,)
) -> str:
    """`up` has every replica that there should be, and `keys` the name of every valid key.

    Of two tallies of one gateway, the one that is ahead counts.
    """
    # A failed replica and its replacement can overlap; then the healthy one speaks for the rank.
    by_name = {report.replica: report for report in sorted(reports, key=lambda report: report.failure is None)}
    by_gateway = {tally.gateway: tally for tally in sorted(tallies, key=lambda tally: tally.events)}
    return generate_latest(_Service(list(by_name.values()), up, list(by_gateway.values()), keys)).decode()


@dataclass(frozen=True)
class _Service(Collector):
    reports: Sequence[Report]
    up: Mapping[str, bool]
    tallies: Sequence[Tally]
    keys: Sequence[str]

    def collect(self) -> Iterator[Metric]:
        yield from self._of_replicas()
        yield from self._of_gateways()
        yield from self._of_keys()

    def _of_keys(self) -> Iterator[Metric]:
        unused = dict.fromkeys(self.keys, KeyUsage())  # a series must exist before it grows, or rate() misses that
        usages = [([t.gateway, key], usage) for t in self.tallies for key, usage in (unused | t.keys).items()]
        family = _family(
            "key_requests_total", "A key's completions that have ended.", "gateway", "key", "finish_reason"
        )
        for labels, usage in usages:
            for reason in (*get_args(Outcome), "refused"):
                family.add_metric([*labels, reason], usage.requests[reason])
        yield family
        for name, (text, of_usage) in _PER_KEY.items():
            family = _family(name, text, "gateway", "key")
            for labels, usage in usages:
                family.add_metric(labels, of_usage(usage))
            yield family

    def _of_gateways(self) -> Iterator[Metric]:
        for name, (text, label, reasons, of_tally) in _PER_GATEWAY.items():
            family = _family(name, text, "gateway", label)
            for tally in self.tallies:
                for reason in reasons:
                    family.add_metric([tally.gateway, reason], of_tally(tally).get(reason, 0))
            yield family
        text = "From a request's arrival to the end of its response."
        yield _durations(
            "e2e_request_latency_seconds", text, "gateway", {t.gateway: t.end_to_end for t in self.tallies}
        )

    def _of_replicas(self) -> Iterator[Metric]:
        family = _family("replica_up", "Whether the replica answers, and is healthy.", "replica")
        for replica, up in self.up.items():
            family.add_metric([replica], up)
        yield family

        family = _family("build_info", "Always 1.", "replica", "version", "device", "instruction_set", "weights")
        for report in self.reports:
            build = report.identity.fingerprint
            family.add_metric([report.replica, build.version, build.device, build.instruction_set, build.weights], 1)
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

        for name, (text, histogram_of) in _HISTOGRAMS.items():
            yield _durations(name, text, "replica", {report.replica: histogram_of(report) for report in self.reports})

        batches = HistogramMetricFamily(PREFIX + "batch_size", "Sequences in a decode step.", labels=["replica"])
        for report in self.reports:
            steps = report.batch_sizes
            buckets = [(str(float(bound)), sum(steps[: bound + 1])) for bound in _BATCH_BOUNDS]
            sequences = sum(size * count for size, count in enumerate(steps))
            batches.add_metric([report.replica], [*buckets, ("+Inf", sum(steps))], sequences)
        yield batches


def _durations(name: str, text: str, label: str, histograms: Mapping[str, Histogram]) -> Metric:
    family, bounds = HistogramMetricFamily(PREFIX + name, text, labels=[label]), [*map(str, BUCKETS_SECONDS), "+Inf"]
    for value, histogram in histograms.items():
        family.add_metric([value], list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.sum_seconds)
    return family


def _family(name: str, text: str, *labels: str) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(PREFIX + name, text, labels=labels)
