from dataclasses import replace

from ds4serve.bench.simulation import simulate


def test_with_several_gateways_and_stale_reports_routing_reuses_and_spreads():
    ours, simple = simulate("cache-aware", 64), simulate("round-robin", 64)
    assert ours.reuse >= 0.9 > simple.reuse
    assert ours.spread < 1.5
    assert ours.first_token_seconds[0] < simple.first_token_seconds[0] / 2


def test_a_seed_decides_the_result():
    first, second = (replace(simulate("cache-aware", 4, seed=5), decision_seconds=0) for _ in range(2))
    assert first == second
