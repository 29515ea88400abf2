"""`ds4serve serve`."""

import argparse
import json
import socket

from ds4serve.cli.flags import add_settings, read_settings
from ds4serve.cli.model import add_model, open_model
from ds4serve.cluster.environment import configure_embedded_ray
from ds4serve.engine.startup import preview
from ds4serve.engine.stats import EngineInfo
from ds4serve.errors import UserError
from ds4serve.settings import Settings

BACKLOG = 2048


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_settings(parser, Settings)


def run(arguments: argparse.Namespace) -> None:
    settings = read_settings(Settings, arguments)
    with _listen(settings.host, settings.port) as listener:
        file = open_model(arguments)
        preview(file, settings)  # what can't fit is refused before Ray starts
        name = settings.served_model_name or file.name
        url = _url_of(listener)
        print(f"Loading {name} from {file.path}", flush=True)

        configure_embedded_ray()
        from ds4serve.cluster.server import run_server  # imports Ray, which is slow and reads the variables

        run_server(file, name, settings, listener, lambda info: print(_greeting(info, url), flush=True))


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


def _greeting(info: EngineInfo, url: str) -> str:
    body = json.dumps({"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 32})
    return "\n".join(
        [
            f"Device: {info.device_note}",
            *info.plan_lines,
            f"Ready at {url}",
            f"  curl {url}/v1/chat/completions -H 'Content-Type: application/json' -d '{body}'",
        ]
    )
