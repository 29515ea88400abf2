"""Tables that keep their columns in a pipe or a bug report, whatever the terminal's width."""

from collections.abc import Sequence


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """The first column is aligned left, the others right."""
    first, *others = (max(map(len, column)) for column in zip(header, *rows, strict=True))
    return "\n".join("  ".join([name.ljust(first), *map(str.rjust, cells, others)]) for name, *cells in [header, *rows])
