"""`ds4serve serve`."""

import argparse
import json
import logging
import socket
from ipaddress import ip_address

from ds4serve.api.http.access import Access
from ds4serve.api.jobs.defaults import Defaults
from ds4serve.cli.flags import add_settings, read_settings
from ds4serve.cli.model import add_model, open_model
from ds4serve.cluster.ray.environment import configure_embedded_ray, configure_joined_ray
from ds4serve.engine.drafts.files import architecture_for, with_local_draft
from ds4serve.engine.plan.hardware import hardware_of
from ds4serve.engine.plan.host import Host
from ds4serve.engine.plan.machine import Share, preview
from ds4serve.engine.plan.speed import SpeedEstimate
from ds4serve.engine.stats import EngineInfo
from ds4serve.errors import UserError
from ds4serve.settings import Settings
from ds4serve.weights.file import ModelFile

BACKLOG = 2048

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_settings(parser, Settings)


def run(arguments: argparse.Namespace) -> None:
    settings = read_settings(Settings, arguments)
    access = Access.of(settings)
    with _listen(settings.host, settings.port) as listener:
        if access.keys is None and not ip_address(listener.getsockname()[0]).is_loopback:
            log.warning(f"warning: anyone who can reach {settings.host} can use this server; set --api-key")
        file = open_model(arguments, lambda headers: _forecast(headers, settings))
        settings = with_local_draft(file, settings)
        if settings.ray_address:  # that cluster's machines aren't known here, so only the headers are checked
            architecture_for(file, settings)
        else:
            preview(file, settings, share=_share(settings))  # what can't fit is refused before Ray starts
        name = settings.served_model_name or file.name
        url = _url_of(listener)
        print(f"Loading {name} from {file.path}", *Defaults.of(file, settings).lines, sep="\n", flush=True)

        def announce(info: EngineInfo, ready: int, wanted: int) -> None:
            print(_greeting(info, ready, wanted, url, keyed=access.keys is not None), flush=True)

        (configure_joined_ray if settings.ray_address else configure_embedded_ray)()
        from ds4serve.cluster.server import run_server  # imports Ray, which is slow and reads the variables

        run_server(file, name, settings, access, listener, announce)


def _forecast(headers: ModelFile, settings: Settings) -> None:
    """A download can take hours, so what can't fit is refused first, and the user sees what to expect."""
    if not settings.ray_address:
        plan = preview(headers, settings, share=_share(settings))
        speed = SpeedEstimate(headers, plan, hardware_of(plan)).lines() if plan.machine.kind != "reference" else []
        print(f"The plan for {headers.name}, once it is downloaded:", *plan.lines(), *speed, "", sep="\n", flush=True)


def _share(settings: Settings) -> Share:
    count = settings.replicas or settings.max_replicas or 1
    return Share(settings.gpus_per_replica, Host().available_bytes() // count if count > 1 else None)


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=BACKLOG)
    except (OSError, UnicodeError) as error:
        reason = str(error).split("] ")[-1].split(" (while")[0]
        raise UserError(f"can't listen on {host}:{port}: {reason}; change --port or --host") from None


def _url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _greeting(info: EngineInfo, ready: int, wanted: int, url: str, *, keyed: bool) -> str:
    key = ' -H "Authorization: Bearer $DS4SERVE_API_KEY"' if keyed else ""
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32})
    return "\n".join(
        [
            f"Device: {info.device_note}",
            *info.plan_lines,
            *([f"Replicas: {ready} of {wanted} ready, each with a plan like this"] if wanted > 1 else []),
            f"Ready at {url}",
            f"  curl {url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'",
        ]
    )
