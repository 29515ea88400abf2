"""Bringing to the log and to /status what keeps a replica from starting."""

import asyncio
import logging
from contextlib import suppress

from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from ds4serve.cluster.deployment import StartError, start_error
from ds4serve.cluster.fleet import Fleet

PATIENCE_SECONDS = 5.0

log = logging.getLogger(__name__)


async def follow_starts(fleet: Fleet, application: str) -> StartError | None:
    """To be called about once a second. It asks Ray only while a replica is missing."""
    complete = 0 < fleet.size <= sum(member.in_service and not member.error for member in fleet.members.values())
    error = None
    if not complete:
        with suppress(RayError, RayServeException, TimeoutError):  # serving needs no controller
            error = await asyncio.wait_for(asyncio.to_thread(start_error, application), PATIENCE_SECONDS)
    if complete:
        fleet.start_error = None
    elif error and error.reason != fleet.start_error:
        fleet.start_error = error.reason
        if not error.final:
            log.error(f"a replica can't start: {error.reason}")
    return error
