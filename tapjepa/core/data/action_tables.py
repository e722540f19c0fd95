"""The checks that a table of actions gets, whichever kind of file it is in."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from tapjepa.core.data.annotations import Actions, Split, VideoInfo
from tapjepa.core.data.tables import Table, positive_decimal
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.errors import TapJepaError

LATE_START_SECONDS = 1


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
    return dict(sorted(zip(ids, map(VideoInfo, seconds, fps), strict=True)))


def checked_and_sorted(
    table: Table,
    actions: Actions,
    videos: Mapping[str, VideoInfo],
    earlier: Mapping[Split, Actions],
) -> Actions:
    """A split, from actions that are in the order of the table's rows."""
    for split, others in earlier.items():
        if repeated := set(others.ids).intersection(actions.ids):
            first = min(repeated)
            raise table.fault(actions.ids.index(first), f"{first} is also in the {split} split")
    ends = np.array([videos[v].seconds if v in videos else np.inf for v in actions.video_ids])
    starts = actions.start_ns / SECOND_NS
    if (late := starts - LATE_START_SECONDS > ends).any():
        row = int(late.argmax())
        raise table.fault(
            row,
            f"{actions.ids[row]} starts at {starts[row]} s, "
            f"past the end of {actions.video_ids[row]} at {ends[row]} s",
        )
    return actions.take(np.argsort(actions.ids))
