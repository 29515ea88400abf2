"""Runs the gateway's HTTP server in this process, in front of an embedded Ray, until a signal ends it."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import uvicorn
import uvloop
from fastapi import FastAPI

from ds4serve.api.app import create_app
from ds4serve.cluster.embedded import EmbeddedRay, embedded_ray
from ds4serve.cluster.gateway import Gateway
from ds4serve.engine.stats import EngineInfo
from ds4serve.settings import Settings
from ds4serve.weights.file import ModelFile

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
SAME_SIGNAL_SECONDS = 0.2  # a wrapper such as `timeout` signals both this process and its group
LAST_WORDS_SECONDS = 1.0  # for the error events of streams that are cut off
KEEP_ALIVE_SECONDS = 75  # longer than clients keep idle connections, so they never reuse a closed one

log = logging.getLogger(__name__)


class HttpServer(uvicorn.Server):
    """The first signal drains; the second one, or the end of the time to drain, cuts the remaining streams off."""

    def __init__(self, app: FastAPI, gateway: Gateway, drain_seconds: float) -> None:
        config = uvicorn.Config(
            app, access_log=False, log_config=None, ws="none", timeout_keep_alive=KEEP_ALIVE_SECONDS
        )
        super().__init__(config)
        self._gateway = gateway
        self._drain_seconds = drain_seconds
        self._signalled = 0.0

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        for number in STOP_SIGNALS:
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(self._on_signal))
        try:
            yield
        finally:
            for number in STOP_SIGNALS:
                signal.signal(number, signal.SIG_IGN)  # what is left to do is short, and must not be skipped

    def _on_signal(self) -> None:
        if not self.should_exit:
            self.should_exit = True
            self._signalled = time.monotonic()
            asyncio.get_running_loop().call_later(self._drain_seconds, self.cut_off)
            if running := len(self.server_state.tasks):
                log.warning(f"stopping after {running} running request(s); Ctrl-C again ends them now")
        elif time.monotonic() - self._signalled > SAME_SIGNAL_SECONDS:
            self.cut_off()

    def cut_off(self) -> None:
        self.should_exit = True
        self._gateway.stop()
        asyncio.get_running_loop().call_later(LAST_WORDS_SECONDS, self._drop_connections)

    def _drop_connections(self) -> None:
        self.force_exit = True
        connection: Any
        for connection in list(self.server_state.connections):
            connection.transport.abort()


def run_server(
    file: ModelFile, name: str, settings: Settings, listener: socket.socket, announce: Callable[[EngineInfo], None]
) -> None:
    """Serves until SIGINT or SIGTERM. `announce` is called once, when the first replica is ready."""
    gateway = Gateway()
    app = create_app(gateway, file, name)  # first, as it checks the file's tokenizer and template
    with embedded_ray() as cluster:
        gateway.connect(cluster.deploy(file.path, settings))
        gc.freeze()  # or each full collection walks Ray's modules, and stalls every stream
        uvloop.run(_serve(HttpServer(app, gateway, settings.drain_timeout), listener, cluster, gateway, announce))


async def _serve(
    http: HttpServer,
    listener: socket.socket,
    cluster: EmbeddedRay,
    gateway: Gateway,
    announce: Callable[[EngineInfo], None],
) -> None:
    serving = asyncio.create_task(http.serve([listener]))
    watching = asyncio.create_task(_watch(cluster, gateway, announce))
    await asyncio.wait([serving, watching], return_when=asyncio.FIRST_COMPLETED)
    if watching.done():
        http.cut_off()
        await serving
        await watching  # raises the reason
    watching.cancel()
    await serving
    await gateway.close_replicas()


async def _watch(cluster: EmbeddedRay, gateway: Gateway, announce: Callable[[EngineInfo], None]) -> None:
    """Ends only by raising what the server can't recover from."""
    while not await gateway.is_ready():
        cluster.check_daemons()
        await asyncio.to_thread(cluster.check_start)
        await asyncio.sleep(0.1)
        await gateway.refresh()
    announce(gateway.info)
    while True:
        await asyncio.sleep(1)
        cluster.check_daemons()
        await gateway.refresh()
