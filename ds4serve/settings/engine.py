"""An engine's settings."""

from typing import Annotated, Literal

from pydantic import Field

from ds4serve.settings.values import OptionalBudget, Section, Shown, Size

MAX_BATCHED_SESSION = 64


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

    expert_cache: Annotated[OptionalBudget, Shown("BUDGET", "all that fit")] = None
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
