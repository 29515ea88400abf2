"""The whole service as a Ray Serve application: `serve run ds4serve.cluster.application:build model=FILE`."""

import asyncio
import logging
import os
from pathlib import Path
from typing import Any, cast

import ray
from pydantic import Field, model_validator
from ray import serve
from ray.serve.handle import DeploymentHandle
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ds4serve.api.app import create_app
from ds4serve.api.http.access import Access
from ds4serve.api.http.request_log import RequestLog
from ds4serve.api.jobs.defaults import Defaults, chat_renderer
from ds4serve.chat.tokenizer import Tokenizer, check_tokenizer
from ds4serve.cluster.gateway.fleet import spawn
from ds4serve.cluster.gateway.gateway import Gateway
from ds4serve.cluster.gateway.heap import keep_heap_trimmed
from ds4serve.cluster.gateway.rollout import Rollout
from ds4serve.cluster.ray.deployment import MAX_ONGOING_REQUESTS, QUIET_LOGS, replicas
from ds4serve.cluster.ray.environment import bypass_proxies
from ds4serve.cluster.ray.handles import HandleLinks
from ds4serve.cluster.ray.loopback import keep_replica_port_on_loopback
from ds4serve.cluster.ray.responses import HandleStore, response_store
from ds4serve.cluster.ray.retries import keep_retrying
from ds4serve.cluster.ray.starts import Starts
from ds4serve.cluster.replica.heartbeat import Heartbeat
from ds4serve.cluster.replica.placement import Placement
from ds4serve.cluster.replica.pod import pod_replica
from ds4serve.cluster.replica.replica import Replica
from ds4serve.devices.backends import choose
from ds4serve.engine.drafts.files import architecture_for, with_local_draft
from ds4serve.errors import UserError
from ds4serve.models.architectures import Architecture
from ds4serve.settings import Settings
from ds4serve.settings.variables import variable_settings
from ds4serve.weights.file import ModelFile
from ds4serve.weights.sources import resolve

_OF_THE_COMMAND = {"host", "port", "ray_address"}  # here, Ray's own settings decide these


class BuilderSettings(Settings):
    """Every setting of `ds4serve serve`, by its name with underscores, and these."""

    model: str
    """As for `ds4serve serve`. The file that it leads to must be at the same path on every node."""

    gateways: int = Field(1, ge=1)

    lease_file: Path | None = None
    """The heartbeat file that `ds4serve.cluster.probe` reads, for a replica that has its node to itself."""

    load_timeout: float = Field(1800, gt=0)
    """The seconds after which that probe gives up on a replica that is loading."""

    retry_delay: float | None = Field(None, ge=1)
    """The seconds between tries, if a config that has failed to deploy is to be tried again."""

    @model_validator(mode="before")
    @classmethod
    def _add_variables(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Reads DS4SERVE_* variables as the command does.

        Ignoring DS4SERVE_API_KEY_FILE would leave the service open.
        """
        variables = {name: value for name, value, _ in variable_settings(Settings, os.environ)}
        return {name: value for name, value in variables.items() if name not in _OF_THE_COMMAND} | given


def build(arguments: BuilderSettings) -> serve.Application:
    if unused := sorted(arguments.model_fields_set & _OF_THE_COMMAND):
        raise UserError(f"{unused[0]} is no argument of the application: Ray Serve's own settings decide it")
    if arguments.retry_delay and ray.is_initialized():
        keep_retrying()
    settings = Settings.model_construct(**{name: value for name, value in arguments if name in Settings.model_fields})
    # `serve run` builds the application before it starts Ray, on this machine unless it is given an address.
    gpus = ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else choose("auto")[0] == "cuda"
    # Ray stops nothing that runs until the build has succeeded, so this is the place to download, and to refuse.
    path = resolve(arguments.model, check=_check).absolute()
    _check(file := ModelFile.open(path))
    settings = with_local_draft(file, settings)
    if settings.draft_file:
        architecture_for(file, settings)
    if settings.chat_template_file:
        chat_renderer(file, Tokenizer.of(file), settings)
    print(*Defaults.of(file, settings).lines, sep="\n", flush=True)
    kind = pod_replica(Heartbeat(arguments.lease_file), arguments.load_timeout) if arguments.lease_file else Replica
    engines = replicas(path, settings, Placement.of(settings, gpus, embedded=False), kind)
    gateways = serve.deployment(
        serve.ingress()(Ingress),
        name="Gateway",
        num_replicas=arguments.gateways,
        ray_actor_options={"num_cpus": 0},
        max_ongoing_requests=MAX_ONGOING_REQUESTS,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        logging_config=QUIET_LOGS,
    )
    return cast(serve.Application, gateways.bind(path, settings, engines, response_store(settings)))


def _check(file: ModelFile) -> None:
    Architecture(file)
    check_tokenizer(file)


class Ingress:
    """A gateway behind Ray Serve's proxy."""

    async def __init__(  # type: ignore[misc]
        self, path: Path, settings: Settings, engines: DeploymentHandle[Any], responses: DeploymentHandle[Any]
    ) -> None:
        keep_replica_port_on_loopback()
        bypass_proxies()
        logging.basicConfig(format="ds4serve: %(message)s", level=logging.WARNING)
        context, access = serve.get_replica_context(), Access.of(settings)
        request_log = RequestLog() if settings.request_log else None

        def make_app(gateway: Gateway, file: ModelFile) -> ASGIApp:
            name = settings.served_model_name or file.name
            return create_app(gateway, file, name, access, request_log, settings, HandleStore(responses))

        gateway = Gateway(settings, None, str(context.rank.rank), access.keys)
        self._app = Rollout(gateway, ModelFile.open(path), settings, make_app)
        gateway.fleet.connect(HandleLinks(engines))
        self._trimming = spawn(keep_heap_trimmed())
        self._watching = spawn(self._watch(Starts(gateway.fleet, context.app_name)))

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return _WithoutRequestId(self._app)

    def reconfigure(self, user_config: object) -> None:
        """Ray requires this of a deployment that `retries.py` has marked."""

    async def _watch(self, starts: Starts) -> None:
        while True:
            await asyncio.sleep(1)
            await starts.follow()


class _WithoutRequestId:
    """Ray's proxy echoes `x-request-id` itself, and makes one up if there is none. A response must not have two."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_without_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                message = {**message, "headers": [pair for pair in message["headers"] if pair[0] != b"x-request-id"]}
            await send(message)

        await self._app(scope, receive, send_without_id)
