"""An engine's settings."""

import os
from pathlib import Path
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field, field_validator

from ds4serve.errors import UserError
from ds4serve.settings.values import Budget, OptionalBudget, Section, Shown, Size

MAX_BATCHED_SESSION = 64
NO_HOT_LIST = "none"
DRAFT_WORDS = ("auto", "none", "ngram")


class ExpertBudget(NamedTuple):
    amount: Budget | int  # memory, or a number of experts
    flag: str  # that asked for it


class EngineSettings(Section):
    """What one engine needs to know besides its model file."""

    keeps_hot_list: ClassVar[bool] = False  # even if none is named

    device: Literal["auto", "cuda", "cpu", "reference"] = "auto"
    """Where the model runs. `auto` takes CUDA if it works, else the CPU. `reference` is plain NumPy, and slow."""

    threads: Annotated[int | None, Shown("N", "the cores that the process may use")] = Field(None, ge=1, le=1024)
    """Threads that compute on the CPU."""

    instruction_set: Literal["auto", "avx512", "avx2", "portable"] = "auto"
    """The CPU kernels to use. `auto` takes the fastest. Results differ in their last bits from one to another."""

    ctx: Annotated[int | None, Shown("N", "the model's own, cut to fit")] = Field(None, ge=2)
    """Most tokens in one sequence, prompt and reply together."""

    prefill_chunk: Annotated[int | None, Shown("N", "from the memory plan")] = Field(None, ge=1, le=32768)
    """Most prompt tokens in one step."""

    batched_session: Annotated[int, Shown("N")] = Field(8, ge=1, le=MAX_BATCHED_SESSION)
    """Most sequences in one step, up to 64. Further requests wait."""

    expert_cache: Annotated[OptionalBudget, Shown("BUDGET", "all that fit")] = None
    """Memory for resident experts: a size like `6GiB`, a share of all experts like `53.5%`, or `0`."""

    ssd_streaming_cache_experts: Annotated[int | None, Shown("N", "all that fit")] = Field(None, ge=0)
    """The expert cache's size as a number of experts, in place of `--expert-cache`."""

    host_cache: Annotated[OptionalBudget, Shown("BUDGET", "from the memory plan")] = None
    """On CUDA, pinned RAM for the experts between VRAM and the disk: a size, a share of all experts, or `0`."""

    hot_list: Annotated[str | None, Shown("FILE", "for `serve`, one in the cache folder")] = Field(None, min_length=1)
    """Where to remember which experts were in use, so that the next start preloads them. `none` keeps no list."""

    prefetch: bool = True
    """Fetch the next layer's likeliest missing expert while PCIe is idle, in decode on a GPU."""

    ssd_streaming: bool = False
    """Read missed experts from disk, past the page cache. It turns itself on if they don't fit in RAM."""

    expert_read: Literal["auto", "direct", "plain"] = "auto"
    """How missed experts are read: `direct` with O_DIRECT, or `plain` through the page cache."""

    stream_chunk: Annotated[Size | None, Shown("SIZE", "2MiB")] = Field(None, ge=4096, le=1 << 30)
    """Most bytes in one read from disk, from 4KiB to 1GiB."""

    disk_timeout: Annotated[float | None, Shown("SECONDS", "30, or 4 under a GPU's watchdog")] = Field(
        None, gt=0, le=86400
    )
    """How long a step waits for the disk before it fails the requests that need it."""

    cache_reserve: Annotated[Size | None, Shown("SIZE", "from the memory plan")] = None
    """Device memory to leave free."""

    kv_cache: Annotated[Size | None, Shown("SIZE", "from the memory plan")] = None
    """Memory for KV pages, shared by all sequences."""

    kv_rounding: Literal["model", "none"] = "model"
    """`model` rounds cached values to FP8 or FP4 where the model was trained so (DeepSeek V4); `none` doesn't."""

    draft: Annotated[str, Shown("auto|none|ngram|FILE")] = Field("auto", min_length=1)
    """Speculative decoding: `ngram` guesses from the text so far, `auto` adds any MTP block, and a file its drafter."""

    graph: bool = True
    """Replay decode steps, and short prefill steps on a GPU, as recorded graphs."""

    prefix_cache: bool = True
    """Reuse the KV of earlier requests that began with the same tokens."""

    kv_disk_dir: Annotated[Path | None, Shown("DIR", "no KV on disk")] = None
    """A folder that keeps prefixes beyond eviction and restarts. Replicas may share it."""

    kv_disk_space_mb: Annotated[int | None, Shown("MIB", "8192")] = Field(None, ge=1)
    """Most MiB in `--kv-disk-dir`, for all replicas together."""

    @property
    def expert_budget(self) -> ExpertBudget | None:
        """The expert cache's size, in our spelling or in ds4's. None takes all that fit."""
        if self.ssd_streaming_cache_experts is None:
            return ExpertBudget(self.expert_cache, "--expert-cache") if self.expert_cache else None
        if self.expert_cache is not None:
            raise UserError("--expert-cache and --ssd-streaming-cache-experts both set the cache's size; give only one")
        return ExpertBudget(self.ssd_streaming_cache_experts, "--ssd-streaming-cache-experts")

    @property
    def draft_file(self) -> str | None:
        return None if self.draft in DRAFT_WORDS else self.draft

    @field_validator("draft")
    @classmethod
    def _word_or_file(cls, name: str) -> str:
        if name.lower() in DRAFT_WORDS:
            return name.lower()
        if os.path.lexists(path := _absolute(name)):
            return str(path)
        if "/" not in name and not name.endswith(".gguf"):
            raise ValueError(f"should be {', '.join(DRAFT_WORDS)}, a GGUF file or a hub name")
        return name

    @field_validator("kv_disk_dir")
    @classmethod
    def _absolute_folder(cls, folder: Path | None) -> Path | None:
        return folder and _absolute(folder)

    @field_validator("hot_list")
    @classmethod
    def _absolute_file(cls, name: str | None) -> str | None:
        return name if name is None or name == NO_HOT_LIST else str(_absolute(name))


def _absolute(path: str | Path) -> Path:
    """A replica may run in another folder."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111 (Path.expanduser raises for an unknown user)
