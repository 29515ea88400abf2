import json

import pytest

from ds4serve.bench.questions import Questions
from ds4serve.cli.main import main
from ds4serve.weights.file import ModelFile

QUICK = ["--cache-sweep", "--device", "cpu", "--threads", "1", "--tokens", "8", "--rounds", "1", "--prompt", "20"]
EXPERT_BYTES = 3 * 64 * 256 // 32 * 34


def test_a_sweep_counts_each_size_and_keeps_cold_and_warm_apart(tiny_granite, capsys):
    main(["bench", str(tiny_granite), *QUICK, "--ssd-streaming", "--streams", "1", "4", "--json"])
    points = json.loads(capsys.readouterr().out)["points"]
    assert [point["share"] for point in points if not point["warm"]] == [0.125, 0.25, 0.5, 0.75]
    assert len(points) == 4 + 6 * 3 and all(point["limit_tokens_per_second"] > 0 for point in points)

    alone = [p for p in points if p["warm"] and (p["case"]["phase"], p["case"]["streams"]) == ("decode", 1)]
    rates = [point["hit_rate"] for point in alone]
    assert rates == sorted(rates) and (rates[0], rates[-1]) == (0, 1)
    for point in alone:
        assert point["read_bytes_per_token"] == pytest.approx((1 - point["hit_rate"]) * 3 * 4 * EXPERT_BYTES)


def test_a_sweep_prints_a_row_for_each_point(tiny_granite, capsys):
    main(["bench", str(tiny_granite), *QUICK, "--streams", "0"])
    rows = capsys.readouterr().out.split("\n\n")[-1].splitlines()
    assert len(rows) == 1 + 4 + 6 and rows[-1].split()[:7] == ["100.0%", "warm", "prefill", "20", "1", "100.0%", "0.0"]


def test_no_question_comes_twice_in_a_sweep(tiny_granite):
    questions = Questions(ModelFile.open(tiny_granite))
    assert len({questions.chat(1000) for _ in range(104)}) == 104 and len(questions.text(333)) == 333
