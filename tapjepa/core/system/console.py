"""Messages and progress bars. Both go to standard error, so that results can be piped."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

from tqdm import tqdm


def say(message: str) -> None:
    """Print a message without breaking a progress bar."""
    tqdm.write(message, file=sys.stderr)


def progress(
    label: str, total: int, unit: str, done: int = 0, show: bool = True, brief: bool = False
) -> tqdm[Any]:
    """A bar with a rate and the time left. In a log file it is redrawn twice a minute.

    A brief bar appears only if the work turns out to be slow, and is then cleared.
    """
    interval = 0.2 if sys.stderr.isatty() else 30.0
    return tqdm(
        desc=label,
        total=total,
        initial=done,
        unit=unit,
        mininterval=interval,
        maxinterval=60.0,
        delay=10 if brief else 0,
        leave=not brief,
        smoothing=0.05,
        dynamic_ncols=True,
        disable=not (show and total),
    )


def format_bytes(count: float) -> str:
    """A size for a message, as in 5.40TB."""
    return f"{tqdm.format_sizeof(count)}B"


def format_table(rows: Iterable[Sequence[object]], text_columns: int = 1) -> str:
    """Rows as aligned text. The first `text_columns` align left, and the rest align right."""
    cells = [list(map(str, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        aligned = (
            cell.ljust(width) if place < text_columns else cell.rjust(width)
            for place, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        lines.append("   ".join(aligned).rstrip())
    return "\n".join(lines)
