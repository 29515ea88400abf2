import json
import socket
import subprocess
import sys
from pathlib import Path

import gguf
import pytest

from ds4serve.cli import bench
from ds4serve.cli.main import main
from tests import tiny_models


def test_python_dash_m_fails_with_one_line(tmp_path):
    command = [sys.executable, "-m", "ds4serve", "serve", str(tmp_path / "absent.gguf"), "--port", "0"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=120)
    (line,) = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert "absent.gguf" in line


def test_an_unknown_command_is_named(error_of):
    assert "'sevre'" in error_of("sevre")


def test_a_taken_port_is_found_before_the_model_is_looked_for(error_of, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = error_of("serve", tmp_path / "absent.gguf", "--port", port)
    assert f"127.0.0.1:{port}: Address already in use; change --port" in line


@pytest.mark.parametrize("command", [("serve", "--port", "0"), ("inspect",), ("bench",)])
@pytest.mark.parametrize("damage", [lambda data: data[: len(data) // 2], lambda data: b"PK" + data, lambda data: b""])
def test_a_bad_file_is_named(error_of, tiny_granite, tmp_path, command, damage):
    path = tmp_path / "bad.gguf"
    path.write_bytes(damage(tiny_granite.read_bytes()))
    assert str(path) in error_of(*command, path)


def test_an_unsupported_architecture_is_named(error_of, tmp_path):
    path = tiny_models.write_granite(tmp_path / "other.gguf", metadata={"general.architecture": "mamba"})
    assert "'mamba'" in error_of("serve", path, "--port", 0)


@pytest.mark.parametrize("flags", [("--kv-cache", "900TiB"), ("--cache-reserve", "900TiB"), ("--ctx", "4096")])
def test_what_cannot_fit_is_refused_by_its_flag(error_of, tiny_granite, flags):
    assert flags[0] in error_of("serve", tiny_granite, "--port", 0, "--device", "cpu", *flags)


def test_chat_says_when_no_server_is_there(error_of):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "--url" in error_of("chat", "--url", f"http://127.0.0.1:{closed.getsockname()[1]}")


def test_convert_names_a_folder_without_a_model(error_of, tmp_path):
    assert str(tmp_path) in error_of("convert", tmp_path, "--type", "f16", "-o", tmp_path / "out.gguf")


def test_inspect_counts_tensors_as_the_gguf_package_does(output_of, tiny_deepseek4):
    rows = {line.split()[0]: line.split()[1:3] for line in output_of("inspect", tiny_deepseek4).splitlines() if line}
    tensors = gguf.GGUFReader(tiny_deepseek4).tensors
    for kind in {tensor.tensor_type for tensor in tensors}:
        sizes = [int(tensor.n_elements) for tensor in tensors if tensor.tensor_type == kind]
        assert rows[kind.name] == [str(len(sizes)), f"{sum(sizes):,}"]


def test_inspect_counts_dense_layers_too_and_says_whether_the_mtp_block_drafts(output_of, tmp_path):
    path = tiny_models.write_glm(tmp_path / "model.gguf", mtp=True)
    drafting, plain = (output_of("inspect", path, "--draft", draft, "--vram", "8GiB") for draft in ("auto", "none"))
    assert "\n3 layers," in drafting and "and MTP from" in drafting and "Skipped" not in drafting
    assert "\n3 layers," in plain and "of draft layers" in plain and "MTP" not in plain


def test_inspect_plans_for_a_named_card(output_of, error_of, tiny_deepseek4):
    text = output_of("inspect", tiny_deepseek4, "--vram", "24GiB", "--ram", "64GiB", "--expert-cache", "50%")
    assert all(part in text for part in ("VRAM: ", "32 of 64 experts", "128k", "1M"))
    error_of("inspect", tiny_deepseek4, "--vram", "1MiB")


def test_synthesize_writes_the_layers_and_experts_asked_for(output_of, tmp_path):
    path = tmp_path / "granite.gguf"
    output_of("synthesize", "granite", "-o", path, "--layers", 1, "--experts", "mxfp4")
    text = output_of("inspect", path)
    assert "1 layers, 8 of 32 experts" in text
    assert ["MXFP4", "3", f"{3 * 32 * 512 * 1024:,}"] in [line.split()[:3] for line in text.splitlines()]


@pytest.mark.parametrize(("cache", "hit_rate"), [("100%", 1), ("0", 0)])
def test_bench_reports_every_case_with_its_hit_rate(output_of, tiny_granite, cache, hit_rate):
    cases = ("--prompt", 40, "--streams", 1, 3, "--depth", 2, 50, "--tokens", 200, "--rounds", 2)
    flags = ("--device", "cpu", "--threads", 1, "--expert-cache", cache, "--json")
    results = json.loads(output_of("bench", tiny_granite, *cases, *flags))["results"]
    shapes = [(each["case"]["phase"], each["case"]["streams"], each["case"]["prompt_tokens"]) for each in results]
    assert shapes == [("prefill", 1, 40), ("decode", 1, 2), ("decode", 3, 2), ("decode", 1, 50), ("decode", 3, 50)]
    assert all(each["hit_rate"] == hit_rate and len(each["rounds"]) == 2 for each in results)


@pytest.mark.parametrize(
    ("name", "variable", "prefetches"), [("real", "", True), ("synthetic-granite", "", False), ("synthetic", "1", True)]
)
def test_bench_says_that_it_does_not_prefetch_for_a_synthetic_model(
    monkeypatch, capsys, tmp_path, name, variable, prefetches
):
    given = []
    monkeypatch.setattr(bench, "run_mode", lambda arguments, file, settings, peer: given.append(settings.prefetch))
    monkeypatch.setenv("DS4SERVE_PREFETCH", variable)
    model = tiny_models.write_granite(tmp_path / "model.gguf", metadata={"general.name": name})
    assert main(["bench", str(model), "--profile"]) == 0
    assert given == [prefetches] and ("Prefetching is off" in capsys.readouterr().err) != prefetches


@pytest.mark.parametrize(
    "flags", [("--prompt", 2048), ("--streams", 65), ("--batched-session", 2), ("--peer", "/absent/llama-server")]
)
def test_bench_refuses_what_it_cannot_run(error_of, tiny_granite, flags):
    assert flags[0] in error_of("bench", tiny_granite, *flags)


def test_a_card_without_a_unit_is_not_taken_for_bytes(error_of, tiny_granite):
    assert "--vram: give a unit, as in 24GiB" in error_of("inspect", tiny_granite, "--vram", "24")
