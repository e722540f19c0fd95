"""The checks that a table of actions gets, whichever kind of file it is in."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from tapjepa.core.data.annotations import Actions, Split, SplitFile, VideoInfo
from tapjepa.core.data.tables import MAX_SECONDS, Table, positive_decimal
from tapjepa.core.data.time_units import (
    LATE_START_SECONDS,
    advice_on_huge_times,
    advice_on_late_starts,
    video_seconds,
)
from tapjepa.core.data.windows import SECOND_NS, format_seconds
from tapjepa.core.errors import TapJepaError


def find_file(folder: Path, name: str) -> Path | None:
    """The file of this name in any letter case, if there is one."""
    paths = [path for path in folder.iterdir() if path.name.lower() == name.lower()]
    if len(paths) > 1:
        raise TapJepaError(f"{paths[0]} and {paths[1]} differ only by case. Remove one.")
    return paths[0] if paths else None


def video_info(
    table: Table | None, id_column: str, parse_id: Callable[[str], str]
) -> dict[str, VideoInfo]:
    """The listed length and rate of each video."""
    if table is None:
        return {}
    seconds, fps = (table.column(name, positive_decimal) for name in ("duration", "fps"))
    ids = table.unique(id_column, parse_id)
    return dict(sorted(zip(ids, map(VideoInfo, seconds, fps, strict=True), strict=True)))


def checked_and_sorted(
    table: Table,
    actions: Actions,
    videos: Mapping[str, VideoInfo],
    earlier: Mapping[Split, Actions],
) -> Actions:
    """Check a split's actions, given in the order of the table's rows, and sort them by id."""
    for split, others in earlier.items():
        if taken := set(others.ids).intersection(actions.ids):
            rows = ((row, name) for row, name in enumerate(actions.ids) if name in taken)
            table.refuse({row: f"{name} is also in the {split} split" for row, name in rows})
    late = actions.start_ns / SECOND_NS - LATE_START_SECONDS > video_seconds(actions, videos)
    if late.any():
        table.refuse(
            {row: late_start(actions, row, videos) for row in np.flatnonzero(late).tolist()},
            advice_on_late_starts(actions, videos, late),
        )
    latest = np.maximum(actions.start_ns, actions.stop_ns)
    if huge := np.flatnonzero(latest > MAX_SECONDS * SECOND_NS).tolist():
        limit = f"is past the limit of {MAX_SECONDS:,} s"
        table.refuse(
            {row: f"{format_seconds(latest.item(row))} s {limit}" for row in huge},
            advice_on_huge_times(actions),
        )
    return actions.take(np.argsort(actions.ids))


def late_start(actions: Actions, row: int, videos: Mapping[str, VideoInfo]) -> str:
    """What is wrong with an action that starts after its video has ended."""
    video = actions.video_ids[row]
    return (
        f"{actions.ids[row]} starts at {format_seconds(actions.start_ns.item(row))} s, "
        f"past the end of {video} at {videos[video].seconds:.2f} s"
    )


def split_file(table: Table, actions: Actions, has_clock_times: bool) -> SplitFile:
    """The file and line of each action. The actions must be in the order of the table's rows."""
    return SplitFile(table.path, dict(zip(actions.ids, table.lines, strict=True)), has_clock_times)
