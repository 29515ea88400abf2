"""The estimate of speed, against the measurements that its constants were fitted to."""

import re
from dataclasses import replace
from functools import cache

import pytest

from ds4serve.bench.synthetic import synthetic_headers
from ds4serve.engine.plan.hardware import card_named, cpu_hardware
from ds4serve.engine.plan.machine import preview
from ds4serve.engine.plan.sizes import GIB
from ds4serve.engine.plan.speed import Popularity, SpeedEstimate
from ds4serve.settings import EngineSettings

H100 = card_named("NVIDIA H100 80GB HBM3")
ZEN3, ZEN4 = cpu_hardware("avx2", 2, 23.5e9), cpu_hardware("avx512", 2, 36.5e9)

headers = cache(synthetic_headers)


def check_ranges(file, hardware, settings, measured):
    """`measured` has the tok/s of one stream, of the full batch and of prefill, each from any number of runs."""
    vram_bytes = int(H100.vram_gib * GIB) if hardware.link_bytes else None
    settings = EngineSettings(device="cuda" if vram_bytes else "cpu", **settings)
    lines = SpeedEstimate(file, preview(file, settings, vram_bytes, 120 * GIB), hardware).lines()
    ranges = re.findall(r"([\d.]+) to ([\d.]+) tok/s", "\n".join(lines).replace(",", ""))
    for (bottom, top), figures in zip(ranges, measured, strict=True):
        assert float(top) <= 2 * float(bottom)
        assert all(float(bottom) <= figure <= float(top) for figure in figures), (lines, measured)


@pytest.mark.parametrize(
    ("shape", "settings", "measured"),
    [
        ("deepseek-v4-flash", {}, ([202], [798], [10224])),
        ("deepseek-v4-flash", {"batched_session": 32}, ([202], [1702], [10224])),
        ("deepseek-v4-flash", {"expert_cache": "53.5%"}, ([166], [546], [7282])),
        ("deepseek-v4-flash", {"expert_cache": "25%"}, ([88], [142], [4060])),
        ("qwen3-30b-a3b", {}, ([581], [2054], [38732])),
        ("qwen3.6-35b-a3b", {}, ([538], [2329], [44069])),
        ("qwen3.6-35b-a3b", {"expert_cache": "25%"}, ([213], [353], [16882])),
        ("gpt-oss-120b", {}, ([417], [1288], [30400])),
        ("gpt-oss-120b", {"expert_cache": "25%"}, ([95], [126], [5620])),
        ("granite", {}, ([1606], [7280], [])),
        ("granite", {"expert_cache": "50%"}, ([532], [], [])),  # the real model's routing
        ("granite", {"expert_cache": "25%"}, ([268], [553], [])),
    ],
)
def test_the_ranges_hold_what_an_h100_gave(shape, settings, measured):
    check_ranges(headers(shape), H100.hardware, settings, measured)


def test_the_ranges_hold_what_an_h100_gave_with_a_disk_behind_it():
    settings = {"ssd_streaming": True, "expert_cache": "25%", "host_cache": "40%", "batched_session": 4}
    # The disk's speed is the median of its three measurements.
    measured = ([1 / 0.021], [4 / 0.129], [4096 / 5.32])
    check_ranges(headers("deepseek-v4-flash", 20), replace(H100.hardware, disk_bytes=1.07e9), settings, measured)


@pytest.mark.parametrize(
    ("hardware", "experts", "measured"),
    [
        (ZEN3, "q8", ([50], [131], [172])),
        (ZEN3, "q4", ([59], [117], [156])),  # Q4_K_M's dense weights are a little smaller than this shape's
        (ZEN4, "q8", ([56, 64], [184, 185], [243, 256])),
        (ZEN4, "q4", ([82, 95], [201, 217], [234, 237])),
    ],
)
def test_the_ranges_hold_what_two_cores_gave(hardware, experts, measured):
    check_ranges(headers("granite", experts=experts), hardware, {}, measured)


@pytest.mark.parametrize(("cache", "one", "four"), [("0", 7.2, 15.3), ("25%", 17.9, 26.6), ("75%", 39.1, 56.5)])
def test_the_ranges_hold_what_two_cores_gave_from_a_disk(cache, one, four):
    settings = {"ssd_streaming": True, "expert_cache": cache, "batched_session": 4}
    check_ranges(headers("granite"), replace(ZEN3, disk_bytes=3.2e9), settings, ([one], [four], []))


def test_with_even_routing_a_step_uses_what_independent_draws_would():
    even = Popularity(experts=8, used=2, skew=1)
    assert even.touched(3) == pytest.approx(1 - (6 / 8) ** 3)
    assert even.touched(1, beyond=0.75) == pytest.approx(0.25 * 2 / 8)
