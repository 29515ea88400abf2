"""ds4's spellings."""

import pytest

from ds4serve.cli.flags import Parser, add_settings, read_settings
from ds4serve.errors import UserError
from ds4serve.settings import Budget, Settings

VARIABLES = {
    "DS4_CUDA_STREAMING_EXPERT_CACHE_N": "0",
    "DS4_CUDA_STREAMING_EXPERT_CACHE_RESERVE_GB": "1.5",
    "DS4_CUDA_STREAM_COPY_CHUNK_MB": "8",
    "DS4_CUDA_STREAM_MISS_PLAIN_COPY": "1",
}


@pytest.fixture
def read(monkeypatch):
    def read(line="", **variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        parser = Parser()
        add_settings(parser, Settings)
        settings = read_settings(Settings, parser.parse_args(line.split()))
        return {name: value for name, value in settings if name in settings.model_fields_set}

    return read


def test_each_variable_reaches_its_setting(read):
    expected = {"ssd_streaming_cache_experts": 0, "cache_reserve": 3 << 29, "stream_chunk": 8 << 20}
    assert read(**VARIABLES) == expected | {"expert_read": "plain"}


def test_our_own_flags_and_variables_win(read):
    given = read("--expert-cache 50% --cache-reserve 0 --expert-read auto", DS4SERVE_STREAM_CHUNK="1M", **VARIABLES)
    assert given == {
        "expert_cache": Budget(share=0.5),
        "cache_reserve": 0,
        "expert_read": "auto",
        "stream_chunk": 2**20,
    }


def test_an_empty_variable_is_unset_and_0_turns_a_switch_off(read):
    assert read(DS4_CUDA_STREAMING_EXPERT_CACHE_N="", DS4_CUDA_STREAM_MISS_PLAIN_COPY="0") == {}


@pytest.mark.parametrize("name", list(VARIABLES)[:3])
def test_a_bad_variable_is_named(read, name):
    with pytest.raises(UserError, match=f"{name}='-1'"):
        read(**{name: "-1"})
