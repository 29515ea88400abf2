"""Every setting, declared once. Flags, DS4SERVE_* variables and the reference in docs/cli.md derive from these."""

import re
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

MAX_BATCHED_SESSION = 64

_SIZE = re.compile(r"(?P<number>\d{1,20}(\.\d+)?) *((?P<prefix>[KMGT])(?P<unit>iB|B)?|B)?", re.IGNORECASE)
_SHARE = re.compile(r"(?P<percent>\d{1,3}(\.\d+)?) *%")


def parse_size(text: str) -> int:
    """Bytes in a text like 6GiB. GB is decimal; GiB and a bare G are binary."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        raise ValueError("expected a size like 512MiB or 6GiB")
    base: int = 1000 if (match["unit"] or "").upper() == "B" else 1024
    power = "KMGT".index(match["prefix"].upper()) + 1 if match["prefix"] else 0
    return int(float(match["number"]) * base**power)


@dataclass(frozen=True)
class Budget:
    """An amount of memory, given in bytes or as a share of some total."""

    size_bytes: int = 0
    share: float | None = None  # from 0 to 1; when set, `size_bytes` is unused

    @classmethod
    def parse(cls, text: str) -> "Budget":
        match = _SHARE.fullmatch(text.strip())
        if match and float(match["percent"]) <= 100:
            return cls(share=float(match["percent"]) / 100)
        try:
            return cls(size_bytes=parse_size(text))
        except ValueError:
            raise ValueError("expected a size like 6GiB, a share from 0% to 100%, or 0") from None

    def bytes_of(self, total_bytes: int) -> int:
        """The bytes asked for. A size is returned as given, even above `total_bytes`."""
        return self.size_bytes if self.share is None else round(self.share * total_bytes)


def _read_size(value: object) -> object:
    return parse_size(value) if isinstance(value, str) else value


def _read_budget(value: object) -> object:
    return Budget.parse(str(value)) if isinstance(value, str | int) else value


Size = Annotated[int, Field(ge=0), BeforeValidator(_read_size)]


@dataclass(frozen=True)
class Shown:
    """How a setting appears in help: a name for its value, and what happens when it is unset."""

    value: str
    unset: str = ""


class Section(BaseModel):
    """A group of settings. Each field's docstring is its help, and None leaves the choice to the program."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)


class EngineSettings(Section):
    """What one engine needs to know besides its model file."""

    device: Literal["auto", "cuda", "cpu", "reference"] = "auto"
    """Where the model runs. `auto` takes CUDA if it works, else the CPU. `reference` is plain NumPy, and slow."""

    threads: Annotated[int | None, Shown("N", "the cores that the process may use")] = Field(None, ge=1, le=1024)
    """Threads that compute on the CPU."""

    ctx: Annotated[int | None, Shown("N", "the model's own, cut to fit")] = Field(None, ge=2)
    """Most tokens in one sequence, prompt and reply together."""

    prefill_chunk: Annotated[int | None, Shown("N", "from the memory plan")] = Field(None, ge=1)
    """Most prompt tokens in one step."""

    batched_session: Annotated[int, Shown("N")] = Field(8, ge=1, le=MAX_BATCHED_SESSION)
    """Most sequences in one step, up to 64. Further requests wait."""

    expert_cache: Annotated[Budget | None, BeforeValidator(_read_budget), Shown("BUDGET", "all that fit")] = None
    """Memory for resident experts: a size like `6GiB`, a share of all experts like `53.5%`, or `0`."""

    cache_reserve: Annotated[Size | None, Shown("SIZE", "from the memory plan")] = None
    """Device memory to leave free."""

    kv_cache: Annotated[Size | None, Shown("SIZE", "from the memory plan")] = None
    """Memory for KV pages, shared by all sequences."""

    kv_rounding: Literal["model", "none"] = "model"
    """`model` rounds cached values to FP8 or FP4 where the model was trained so (DeepSeek V4); `none` doesn't."""

    graph: bool = True
    """Replay each decode step as one recorded graph, instead of launching its kernels one by one."""

    prefix_cache: bool = True
    """Reuse the KV of earlier requests that began with the same tokens."""


class Settings(EngineSettings):
    """The engine's settings, and the server's."""

    host: Annotated[str, Shown("HOST")] = Field("127.0.0.1", min_length=1)
    """The address to listen on."""

    port: Annotated[int, Shown("PORT")] = Field(8000, ge=0, le=65535)
    """The port to listen on. 0 takes a free one."""

    served_model_name: Annotated[str | None, Shown("NAME", "the model's own")] = Field(None, min_length=1)
    """The name in `/v1/models` and in replies. Requests may give any name."""

    drain_timeout: Annotated[float, Shown("SECONDS")] = Field(300, ge=0, le=86400)
    """How long running requests may go on after Ctrl-C or SIGTERM. A second signal ends them at once."""
