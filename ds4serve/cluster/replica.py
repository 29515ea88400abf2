"""The deployment: each replica is a process that owns one device and one engine."""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator
from pathlib import Path

from ray import serve
from ray.serve.schema import LoggingConfig

from ds4serve.cluster.loopback import keep_replica_port_on_loopback
from ds4serve.cluster.meters import Latencies, Rate, Stopwatch
from ds4serve.cluster.outbox import Outbox
from ds4serve.cluster.report import Refusal, Report
from ds4serve.engine.engine import Engine
from ds4serve.engine.request import Request, Update
from ds4serve.errors import DeviceError, UserError
from ds4serve.settings import Settings

# Sending a message holds the GIL, so a replica with many running streams pauses each for longer.
PAUSE_SECONDS = 0.025
MAX_MESSAGES_PER_SECOND = 400

# How long the event loop may keep the GIL from the engine thread. Python's 5 ms is several decode steps.
SWITCH_INTERVAL_SECONDS = 0.0002

# The engine does the queueing. Ray's own limit only has to stay out of the way, as reports count against it too.
MAX_ONGOING_REQUESTS = 100_000

QUIET_LOGS = LoggingConfig(log_level="WARNING", enable_access_log=False)


class Replica:
    """Every method runs on the replica's event loop, and none waits for a step."""

    def __init__(self, path: Path, settings: Settings) -> None:
        keep_replica_port_on_loopback()
        self._engine = Engine(path, settings)
        self._latencies = Latencies()
        self._rate = Rate(time.monotonic())
        self._streams = 0
        sys.setswitchinterval(SWITCH_INTERVAL_SECONDS)

    async def generate(self, request: Request) -> AsyncGenerator[Update | Refusal, None]:
        outbox = Outbox()
        stopwatch = Stopwatch(self._latencies, time.monotonic())

        def emit(update: Update) -> None:
            for _ in update.tokens:
                stopwatch.token(time.monotonic())
            outbox.put(update)

        try:
            self._engine.submit(request, emit)
        except UserError as error:
            yield Refusal(str(error))
            return
        except DeviceError as error:
            yield Refusal(str(error), replica_failed=True)
            return
        self._streams += 1
        finished = False
        try:
            while not finished:
                message = await outbox.take(self._pause_seconds())
                finished = message.finish is not None
                yield message
        finally:
            self._streams -= 1
            if not finished:
                self._engine.cancel(request.id)

    def _pause_seconds(self) -> float:
        running = min(self._streams, self._engine.info.batched_session)
        return max(PAUSE_SECONDS, running / MAX_MESSAGES_PER_SECOND)

    async def report(self) -> Report:
        failure = None
        try:
            self._engine.check_health()
        except DeviceError as error:
            failure = str(error)
        stats = self._engine.stats()
        return Report(
            replica=str(serve.get_replica_context().rank.rank),
            info=self._engine.info,
            failure=failure,
            stats=stats,
            latencies=self._latencies,
            tokens_per_second=self._rate.read(stats.generation_tokens, time.monotonic()),
        )

    async def check_health(self) -> None:
        """Ray Serve replaces a replica when this raises."""
        self._engine.check_health()

    async def close(self) -> None:
        await asyncio.to_thread(self._engine.close)


def replicas(path: Path, settings: Settings, gpus_each: int) -> serve.Application:
    """The deployment, ready for Ray Serve to run."""
    deployment = serve.deployment(
        Replica,
        ray_actor_options={"num_cpus": 0, "num_gpus": gpus_each},
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        max_constructor_retry_count=1,
        health_check_period_s=1,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        logging_config=QUIET_LOGS,
    )
    return deployment.bind(path, settings)
