"""A progress bar on standard error, for work measured in bytes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn


def size_text(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:,.1f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:,.1f} MB"


@contextmanager
def progress(label: str | None, total_bytes: int, done_bytes: int = 0) -> Iterator[Callable[[int], None]]:
    """Gives a thread-safe function to call with each further count of bytes.

    A log gets one line instead of a bar. Without a label, nothing is shown.
    """
    console = Console(stderr=True)
    if label is None or not console.is_terminal:
        if label is not None:
            console.out(f"{label} ({size_text(total_bytes)})", highlight=False)
        yield lambda count: None
        return
    title = TextColumn("{task.description}", markup=False)
    columns = (title, BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console) as bar:
        yield partial(bar.advance, bar.add_task(label, total=total_bytes, completed=done_bytes))
