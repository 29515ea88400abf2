"""The gateway's way to the replicas."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any, cast

from grpc import RpcError
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle, DeploymentResponseGenerator

from ds4serve.api.generator import UnavailableError
from ds4serve.cluster.metrics import render
from ds4serve.cluster.report import Refusal, Report
from ds4serve.engine.request import Request, Update
from ds4serve.engine.stats import EngineInfo
from ds4serve.errors import UserError

REPORT_TIMEOUT_SECONDS = 3.0
CLOSE_TIMEOUT_SECONDS = 10.0
RECOVERY_SECONDS = 600.0  # for a replacement to load, before the server asks for its own restart

_LOADING = "the model is still loading"
_LOST = "the replica stopped, and is being replaced"
_REPLICA_ERRORS = (RayError, RayServeException, RpcError)

Messages = DeploymentResponseGenerator[Update | Refusal]

log = logging.getLogger(__name__)


class Gateway:
    """A `TokenGenerator` over a deployment of `Replica`. Someone has to call `refresh` about once a second."""

    def __init__(self) -> None:
        self._info: EngineInfo | None = None
        self._replicas: set[str] = set()  # all that ever reported
        self._outage: str | None = _LOADING  # why requests are turned away
        self._last_served = time.monotonic()
        self._stopped = False
        self._waits: set[asyncio.Timeout] = set()

    def connect(self, handle: DeploymentHandle[Any]) -> None:
        """Comes before the first `refresh`."""
        self._handle = handle

    @property
    def info(self) -> EngineInfo:
        if self._info is None:
            raise UnavailableError(_LOADING)
        return self._info

    @property
    def context(self) -> int:
        return self.info.context

    @property
    def vocab_size(self) -> int:
        return self.info.vocab_size

    @property
    def batched_session(self) -> int:
        return self.info.batched_session

    async def generate(self, request: Request) -> AsyncGenerator[Update, None]:
        if self._outage:
            raise UnavailableError(self._outage)
        response = cast(Messages, self._handle.options(method_name="generate", stream=True).remote(request))
        finished = False
        try:
            while not finished:
                message = await self._receive(response)
                if isinstance(message, Refusal):
                    raise (UnavailableError if message.replica_failed else UserError)(message.reason)
                finished = message.finish is not None
                yield message
        finally:
            if not finished:
                response.cancel()

    async def _receive(self, response: Messages) -> Update | Refusal:
        if self._stopped:
            raise UnavailableError(self._outage)
        try:
            # No deadline until an outage sets one: Ray would hold a request for a replica that may never come.
            async with asyncio.timeout(None) as wait:
                self._waits.add(wait)
                try:
                    return await anext(response)
                finally:
                    self._waits.discard(wait)
        except (TimeoutError, *_REPLICA_ERRORS) as error:
            raise UnavailableError(self._outage or _LOST) from error

    def _fail_streams(self, reason: str) -> None:
        self._outage = reason
        while self._waits:
            self._waits.pop().reschedule(0)

    async def refresh(self) -> list[Report]:
        """Asks every replica how it is, and returns the answers."""
        try:
            answers = await self._broadcast("report", REPORT_TIMEOUT_SECONDS)
        except TimeoutError:
            return []  # slow isn't dead; Ray's health check decides that
        reports = [answer for answer in answers if isinstance(answer, Report)]
        self._replicas.update(report.replica for report in reports)
        if not self._stopped:
            self._follow(reports)
        return reports

    def _follow(self, reports: list[Report]) -> None:
        if healthy := [report for report in reports if report.failure is None]:
            if self._outage and self._info:
                log.warning("a new replica is ready")
            self._info = min((report.info for report in healthy), key=lambda info: info.context)
            self._outage = None
            self._last_served = time.monotonic()
        elif not self._outage:
            reason = f"{_LOST}: {reports[0].failure}" if reports else _LOST
            log.error(reason)
            self._fail_streams(reason)

    async def _broadcast(self, method: str, timeout_seconds: float) -> list[object]:
        try:
            return await self._handle.broadcast(method).results_async(timeout_s=timeout_seconds, return_exceptions=True)
        except _REPLICA_ERRORS:
            return []

    async def is_ready(self) -> bool:
        return self._outage is None

    async def is_healthy(self) -> bool:
        return self._info is None or time.monotonic() - self._last_served < RECOVERY_SECONDS

    async def metrics(self) -> str:
        reports = await self.refresh()
        return render(reports, self._replicas)

    def stop(self) -> None:
        """Ends every stream with an error, and takes no more."""
        self._stopped = True
        self._fail_streams("the server is shutting down")

    async def close_replicas(self) -> None:
        if self._info:
            with suppress(TimeoutError):
                await self._broadcast("close", CLOSE_TIMEOUT_SECONDS)
