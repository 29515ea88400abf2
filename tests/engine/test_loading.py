"""Starting warm from a hot list, and starting at all when memory is short."""

import json
import shutil
from collections import Counter

import pytest

from ds4serve.engine import loading
from ds4serve.engine.engine import Engine
from ds4serve.engine.request import Sampling
from ds4serve.errors import UserError
from ds4serve.settings import EngineSettings, Settings
from tests import tiny_models
from tests.engine.conftest import Spy
from tests.engine.requests import ask, bits, lookups

FLAGS = {"device": "cpu", "threads": 1, "ctx": 64, "prefill_chunk": 8, "expert_cache": "25%"}


def reply(engine):
    """Its bits and its misses. It repeats one token, so few experts serve it."""
    before = lookups(engine, "decode").misses
    updates = engine.generate([ask((7,), 6, sampling=Sampling(logit_bias=((7, 1000.0),)))])
    return bits(updates), lookups(engine, "decode").misses - before


def notes(engine):
    return "\n".join(line for line in engine.info.plan_lines if line.startswith(("Warning", "Hot list")))


def run_once(path, settings):
    with Engine(path, settings) as engine:
        reply(engine)
    return notes(engine)


def test_a_restart_with_the_hot_list_is_as_good_as_staying_warm(start, tiny_granite, tmp_path):
    path = tmp_path / "new" / "hot.json"
    first = start(tiny_granite, expert_cache="25%", hot_list=str(path))
    (expected, cold), (_, warm) = reply(first), reply(first)
    first.close()
    second = start(shutil.copy(tiny_granite, tmp_path / "renamed.gguf"), expert_cache="25%", hot_list=str(path))
    assert notes(first) == f"Warning: the hot list {path} is missing, so the cache starts cold"
    assert notes(second) == f"Hot list: {path}"
    replied, misses = reply(second)
    assert replied == expected and misses <= warm < cold


def test_only_a_server_keeps_a_list_unasked(tiny_granite, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for settings in (EngineSettings(**FLAGS), Settings(**FLAGS, hot_list="none")):
        assert not run_once(tiny_granite, settings)
    assert not run_once(tiny_granite, Settings(**FLAGS | {"expert_cache": "100%"})) and not list(tmp_path.iterdir())
    assert "starts cold" in run_once(tiny_granite, Settings(**FLAGS))
    (path,) = (tmp_path / "ds4serve/hot-lists").iterdir()
    assert run_once(tiny_granite, Settings(**FLAGS)) == f"Hot list: {path}"


def test_a_damaged_list_is_replaced_and_any_other_file_is_left_alone(tiny_granite, tmp_path):
    path = tmp_path / "hot.json"
    settings = EngineSettings(**FLAGS, hot_list=str(path))
    path.write_text('{"format": "ds4serve hot list", "vers')
    assert "is damaged" in run_once(tiny_granite, settings)
    assert json.loads(saved := path.read_text())["version"] == 1

    assert "is another model's" in run_once(tiny_models.write_granite(tmp_path / "other.gguf", seed=99), settings)
    assert path.read_text() == saved
    path.write_text("my notes")
    assert "is some other kind of file" in run_once(tiny_granite, settings) and path.read_text() == "my notes"


@pytest.fixture
def refusals(monkeypatch):
    """Errors that the next expert caches raise instead of being allocated, and the calls on all devices."""
    errors, calls, open_device = [], Counter(), loading.open_device

    def refuse():
        if errors:
            raise errors.pop(0)

    monkeypatch.setattr(loading, "open_device", lambda *how: Spy(open_device(*how), calls, {"expert_cache": refuse}))
    return errors, calls


@pytest.mark.parametrize("error", [UserError("the card has no room"), MemoryError()], ids=["refused", "python"])
def test_a_failed_allocation_shrinks_the_cache_and_says_so(tiny_granite, refusals, error):
    errors, calls = refusals
    with Engine(tiny_granite, EngineSettings(**FLAGS)) as engine:
        expected, pages = reply(engine)[0], engine.plan.kv.pages
    errors.append(error)
    with Engine(tiny_granite, EngineSettings(**FLAGS)) as engine:
        assert calls["close"] == 2 and (engine.plan.expert_slots, engine.plan.kv.pages) == ((9,), pages)
        assert f"shrunk from 12 slots to 9, because {str(error) or 'memory ran out'}" in notes(engine)
        assert reply(engine)[0] == expected


def test_the_cache_is_shrunk_only_once(tiny_granite, refusals):
    errors, calls = refusals
    errors += [UserError("no room"), UserError("still no room")]
    with pytest.raises(UserError, match="still no room"):
        Engine(tiny_granite, EngineSettings(**FLAGS))
    assert calls["close"] == 2
