"""The server's settings."""

from typing import Annotated

from pydantic import Field

from ds4serve.settings.engine import EngineSettings
from ds4serve.settings.values import Shown


class Settings(EngineSettings):
    """The engine's settings, and the server's."""

    keeps_hot_list = True

    host: Annotated[str, Shown("HOST")] = Field("127.0.0.1", min_length=1)
    """The address to listen on."""

    port: Annotated[int, Shown("PORT")] = Field(8000, ge=0, le=65535)
    """The port to listen on. 0 takes a free one."""

    served_model_name: Annotated[str | None, Shown("NAME", "the model's own")] = Field(None, min_length=1)
    """The name in `/v1/models` and in replies. Requests may give any name."""

    drain_timeout: Annotated[float, Shown("SECONDS")] = Field(300, ge=0, le=86400)
    """How long running requests may go on after Ctrl-C or SIGTERM. A second signal ends them at once."""
