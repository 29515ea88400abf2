"""Choosing how missed experts are read from the model's file."""

from dataclasses import replace

from ds4serve.devices.backends import Kind
from ds4serve.devices.streaming import Streaming
from ds4serve.errors import UserError
from ds4serve.settings import EngineSettings


def check_reading(settings: EngineSettings, kind: Kind) -> None:
    """Only the CPU back end streams from disk. Elsewhere, a flag about that can't take effect."""
    flags = {
        "--ssd-streaming": settings.ssd_streaming,
        "--expert-read direct": settings.expert_read == "direct",
        "--stream-chunk (DS4_CUDA_STREAM_COPY_CHUNK_MB)": settings.stream_chunk is not None,
        "--disk-timeout": settings.disk_timeout is not None,
    }
    if kind != "cpu" and (flag := next((flag for flag, given in flags.items() if given), None)):
        source = (
            "on CUDA, experts come from the file pinned in RAM" if kind == "cuda" else "the reference reads plainly"
        )
        raise UserError(f"{flag} is for streaming from disk, which needs --device cpu; {source}")


def choose_reading(
    settings: EngineSettings, in_ram: bool, direct_allowed: bool, experts_fit: bool
) -> tuple[Streaming, str]:
    """The choice, and a phrase that says what it is and why."""
    chunk_bytes, timeout = settings.stream_chunk or Streaming.chunk_bytes, settings.disk_timeout
    plain = Streaming(False, in_ram, chunk_bytes, timeout or Streaming.timeout_seconds)
    direct = replace(plain, direct=True)
    if settings.expert_read == "direct":
        if not direct_allowed:
            raise UserError("--expert-read direct can't take effect: the model's file system refuses O_DIRECT")
        return direct, "streamed from disk with direct reads, as --expert-read asks"
    if in_ram:
        return plain, "copied from the file, which lies in RAM"
    if settings.expert_read == "plain":
        return plain, "read through the page cache, as --expert-read asks"
    if experts_fit and not settings.ssd_streaming:
        return plain, "read through the page cache"
    why = "as --ssd-streaming asks" if settings.ssd_streaming else "as the experts don't fit in RAM"
    if not direct_allowed:
        return plain, f"streamed from disk, {why}; through the page cache, since the file system refuses O_DIRECT"
    return direct, f"streamed from disk with direct reads, {why}"
