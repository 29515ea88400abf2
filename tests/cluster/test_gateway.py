import asyncio

import pytest

from ds4serve.api.generator import UnavailableError
from ds4serve.cluster import gateway as gateway_module
from ds4serve.cluster.gateway import Gateway
from ds4serve.cluster.report import Refusal
from ds4serve.engine.request import Request, Update
from ds4serve.errors import UserError
from tests.cluster.reports import report

REQUEST = Request("r", (1,), 10)


class Handle:
    """Stands for a deployment's handle and its responses. It sends `messages`, and then nothing for ever."""

    def __init__(self, *messages):
        self.messages = list(messages)
        self.reports = [report()]
        self.cancelled = False

    def options(self, **_):
        return self

    def remote(self, _):
        return self

    broadcast = remote

    async def results_async(self, **_):
        if isinstance(self.reports, Exception):
            raise self.reports
        return self.reports

    async def __anext__(self):
        return self.messages.pop(0) if self.messages else await asyncio.Future()

    def cancel(self):
        self.cancelled = True


def with_gateway(handle, scenario):
    async def run():
        gateway = Gateway()
        gateway.connect(handle)
        await gateway.refresh()
        await asyncio.wait_for(scenario(gateway), 30)

    asyncio.run(run())


def test_a_loading_server_is_healthy_but_takes_no_request():
    async def scenario(gateway):
        assert (await gateway.is_healthy(), await gateway.is_ready()) == (True, False)
        with pytest.raises(UnavailableError, match="loading"):
            await anext(gateway.generate(REQUEST))

    handle = Handle()
    handle.reports = []
    with_gateway(handle, scenario)


@pytest.mark.parametrize(("replica_failed", "error"), [(False, UserError), (True, UnavailableError)])
def test_a_refusal_blames_the_right_party(replica_failed, error):
    async def scenario(gateway):
        with pytest.raises(error, match="^why$"):
            await anext(gateway.generate(REQUEST))

    with_gateway(Handle(Refusal("why", replica_failed)), scenario)


@pytest.mark.parametrize(("finish", "cancelled"), [(None, True), ("stop", False)])
def test_closing_a_stream_cancels_it_unless_it_has_finished(finish, cancelled):
    async def scenario(gateway):
        stream = gateway.generate(REQUEST)
        await anext(stream)
        await stream.aclose()

    handle = Handle(Update((1,), finish=finish))
    with_gateway(handle, scenario)
    assert handle.cancelled == cancelled


def test_an_outage_ends_waiting_requests_and_a_long_one_asks_for_a_restart(monkeypatch):
    async def scenario(gateway):
        waiting = asyncio.ensure_future(anext(gateway.generate(REQUEST)))
        await asyncio.sleep(0)
        handle.reports = [report(failure="an illegal address")]
        await gateway.refresh()
        with pytest.raises(UnavailableError, match="an illegal address"):
            await waiting
        assert handle.cancelled
        assert (await gateway.is_healthy(), await gateway.is_ready()) == (True, False)
        monkeypatch.setattr(gateway_module, "RECOVERY_SECONDS", 0)
        assert not await gateway.is_healthy()

    handle = Handle()
    with_gateway(handle, scenario)


def test_a_late_report_is_no_outage():
    async def scenario(gateway):
        handle.reports = TimeoutError()
        await gateway.refresh()
        assert await gateway.is_ready()

    handle = Handle()
    with_gateway(handle, scenario)


def test_stopping_ends_even_a_stream_that_was_not_waiting():
    async def scenario(gateway):
        stream = gateway.generate(REQUEST)
        await anext(stream)
        gateway.stop()
        await gateway.refresh()
        assert not await gateway.is_ready()
        with pytest.raises(UnavailableError, match="shutting down"):
            await anext(stream)

    with_gateway(Handle(Update((1,)), Update((2,))), scenario)
