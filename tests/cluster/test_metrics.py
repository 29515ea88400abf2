import re
import tomllib
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import ds4serve
from ds4serve.cluster.counters import Latencies, Rate, Stopwatch, Tally
from ds4serve.cluster.metrics import render
from ds4serve.engine.stats import ExpertCounts
from tests.cluster.reports import report
from tests.programs import output_of


def values(text, name, label="replica"):
    samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
    return {sample.labels[label]: sample.value for sample in samples if sample.name == f"ds4serve_{name}"}


def test_each_replica_has_one_series_and_a_silent_one_is_down():
    failed, replacement = report("1", failure="why", generation_tokens=99), report("1", generation_tokens=2)
    text = render([report("0", generation_tokens=5), replacement, failed], {"0": True, "1": True, "2": False}, [])
    assert values(text, "generation_tokens_total") == {"0": 5, "1": 2}
    assert values(text, "replica_up") == {"0": 1, "1": 1, "2": 0}
    assert text.count("ds4serve_generation_tokens_total{") == 2


def test_the_hit_ratio_is_per_phase():
    experts = (ExpertCounts("vram", "decode", hits=30, misses=10, evictions=4), ExpertCounts("vram", "prefill"))
    text = render([report(experts=experts)], {}, [])
    assert values(text, "expert_cache_hit_ratio", "phase") == {"decode": 0.75, "prefill": 0}
    assert values(text, "expert_cache_evictions_total", "phase") == {"decode": 4, "prefill": 0}


def test_prefetches_are_exported_with_those_that_were_used():
    text = render([report(experts=(ExpertCounts("vram", "decode", prefetches=9, prefetches_used=7),))], {}, [])
    assert values(text, "expert_prefetches_total", "tier") == {"vram": 9}
    assert values(text, "expert_prefetches_used_total", "tier") == {"vram": 7}


def test_histograms_are_cumulative_and_part_the_first_token_from_the_others():
    latencies = Latencies()
    stopwatch = Stopwatch(latencies, now=0)
    for now in (1, 1.004, 1.044, 1001.044):
        stopwatch.token(now)
    text = render([report(latencies=latencies)], {}, [])

    first = values(text, "time_to_first_token_seconds_bucket", "le")
    assert (first["0.5"], first["1.0"], first["+Inf"]) == (0, 1, 1)
    between = values(text, "inter_token_latency_seconds_bucket", "le")
    assert [between[bound] for bound in ("0.003", "0.005", "0.05", "600.0", "+Inf")] == [0, 1, 2, 2, 3]
    assert values(text, "inter_token_latency_seconds_sum") == {"0": pytest.approx(1000.044)}


def test_the_rate_forgets_what_is_older_than_its_window():
    rate = Rate(now=0)
    assert [rate.read(100 * min(second, 10), second) for second in range(1, 17)][9:] == [100, 80, 60, 40, 20, 0, 0]


def test_the_wait_for_a_first_token_is_parted_into_queue_and_prefill():
    latencies = Latencies()
    stopwatch = Stopwatch(latencies, now=10)
    stopwatch.start(13)
    stopwatch.token(18)
    stopwatch.token(19)
    text = render([report(latencies=latencies)], {}, [])
    names = ("request_queue_time", "request_prefill_time", "time_to_first_token")
    assert [values(text, f"{name}_seconds_sum")["0"] for name in names] == [3, 5, 8]


def test_batch_sizes_are_a_histogram_of_steps():
    text = render([replace(report(), batch_sizes=[0, 5, 0, 2])], {}, [])
    assert list(values(text, "batch_size_bucket", "le").values()) == [5, 5, 7, 7, 7, 7, 7, 7]
    assert values(text, "batch_size_sum") == {"0": 11}


def test_each_gateway_counts_once_with_its_latest_tally():
    tallies = [Tally(name, failovers=Counter(died=count)) for name, count in [("0", 1), ("1", 7), ("1", 6)]]
    text = render([], {}, tallies)
    assert re.findall(r'failovers_total{gateway="(.)",reason="died"} (.)', text) == [("0", "1"), ("1", "7")]


def test_promtool_finds_no_fault():
    text = render([report(experts=(ExpertCounts("ram", "decode"),))], {"0": True, "1": False}, [Tally("0")])
    output_of("promtool", "check", "metrics", input=text)


def test_the_reported_version_is_the_packages():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert ds4serve.__version__ == project["version"]
