"""Reading a folder of EPIC-KITCHENS-100 annotation files, or of one's own in the same columns."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from tapjepa.core.data.action_tables import checked_and_sorted, find_file, split_file, video_info
from tapjepa.core.data.annotations import (
    UNKNOWN_STOP,
    Actions,
    Annotations,
    Split,
    SplitFile,
    VideoInfo,
)
from tapjepa.core.data.labels import MAX_CLASSES, FieldName, LabelSpace
from tapjepa.core.data.names import identifier, video_identifier
from tapjepa.core.data.tables import (
    Table,
    integer,
    number_or_nan,
    read_table,
    timestamp_ns,
)
from tapjepa.core.data.windows import SECOND_NS

SPLIT_FILES: dict[Split, str] = {
    "train": "train",
    "validation": "validation",
    "test": "test_timestamps",
}
OFFICIAL_CLASSES: dict[FieldName, int] = {"verb": 97, "noun": 300}
ADVICE = (
    "Use the official columns: other projects' lists, such as those of frames at 30 fps, "
    "cannot stand in."
)


def official_jpeg_rate(video_id: str) -> int | None:
    """The rate of the official JPEG frames, whatever the video's own. None for other ids."""
    if not (match := re.fullmatch(r"P\d\d_(\d{2,3})", video_id)):
        return None
    return 50 if len(match[1]) == 3 else 60


def epic_file(folder: Path, name: str) -> Path | None:
    """The file EPIC_100_name.csv, if there is one."""
    return find_file(folder, f"EPIC_100_{name}.csv")


def read_epic_files(folder: Path, splits: Sequence[Split]) -> Annotations:
    """Read the annotations of these splits. A split that has no file is left out."""
    space = LabelSpace({field: _class_names(folder, field) for field in OFFICIAL_CLASSES})
    listed = _table(folder, "video_info", ["video_id", "duration", "fps"])
    videos = video_info(listed, "video_id", video_identifier)
    found: dict[Split, Actions] = {}
    files: dict[Split, SplitFile] = {}
    for split in splits:
        labelled = {} if split == "test" else space.names
        columns = ["narration_id", "video_id", "start_timestamp"]
        table = _table(folder, SPLIT_FILES[split], columns + [f"{key}_class" for key in labelled])
        if table and table.rows:
            actions = _actions(table, labelled)
            found[split] = checked_and_sorted(table, actions, videos, found)
            files[split] = split_file(table, actions, has_clock_times=True)
            if "start_frame" in table.header:
                _require_official_clock(table, actions, videos)
    tail_classes = {
        field: _members(folder, f"tail_{field}s", field, _class_below(MAX_CLASSES))
        for field in OFFICIAL_CLASSES
    }
    unseen = _members(folder, "unseen_participant_ids_validation", "participant_id", identifier)
    return Annotations(found, space, videos, tail_classes, unseen, layout="epic", files=files)


def _table(folder: Path, name: str, required: Sequence[str]) -> Table | None:
    path = epic_file(folder, name)
    return read_table(path, required, ADVICE) if path else None


def _members[T](folder: Path, name: str, column: str, parse: Callable[[str], T]) -> list[T]:
    table = _table(folder, name, [column])
    return sorted(set(table.column(column, parse)), key=str) if table else []


def _class_below(count: int) -> Callable[[str], int]:
    def parse(cell: str) -> int:
        if (label := integer(cell)) >= count:
            raise ValueError(f"is past the last class, {count - 1}")
        return label

    return parse


def _class_names(folder: Path, field: FieldName) -> list[str]:
    names: dict[int, str] = {}
    if table := _table(folder, f"{field}_classes", ["id", "key"]):
        ids = table.unique("id", _class_below(MAX_CLASSES))
        names = dict(zip(ids, table.column("key", str), strict=True))
    count = max(names) + 1 if names else OFFICIAL_CLASSES[field]
    return [names.get(label) or f"{field} {label}" for label in range(count)]


def _actions(table: Table, class_names: dict[FieldName, list[str]]) -> Actions:
    ids = table.unique("narration_id", identifier)
    video_ids = table.column("video_id", video_identifier)
    if "participant_id" in table.header:
        participants = table.column("participant_id", identifier)
    else:
        participants = [video.split("_")[0] for video in video_ids]
    labels = {
        field: np.array(table.column(f"{field}_class", _class_below(len(names))))
        for field, names in class_names.items()
    }
    starts = np.array(table.column("start_timestamp", timestamp_ns))
    stops = np.full(len(ids), UNKNOWN_STOP)
    if "stop_timestamp" in table.header:
        stops = np.array(table.column("stop_timestamp", _stop_ns))
    return Actions(ids, video_ids, participants, starts, stops, labels)


def _stop_ns(cell: str) -> int:
    """Nothing needs a stop time, so a cell that is not a time counts as empty."""
    try:
        return timestamp_ns(cell)
    except ValueError:
        return UNKNOWN_STOP


def _require_official_clock(table: Table, actions: Actions, videos: dict[str, VideoInfo]) -> None:
    """Refuse a file whose frame column shows that its times cannot be trusted.

    The frame column is used for nothing else.
    """
    frames = np.array(table.column("start_frame", number_or_nan))
    rate_of = {video: official_jpeg_rate(video) or np.nan for video in set(actions.video_ids)}
    seconds = actions.start_ns / SECOND_NS
    rates = np.array([rate_of[video] for video in actions.video_ids])
    drift = np.abs(frames - seconds * rates)
    disagree = drift > 3
    native_30 = [video in videos and round(videos[video].fps) == 30 for video in actions.video_ids]
    at_30_fps = disagree & ~np.array(native_30) & (np.abs(frames - seconds * 30) < 2 + seconds / 25)
    if at_30_fps.mean() > 0.5:
        table.refuse(
            dict.fromkeys(np.flatnonzero(at_30_fps).tolist(), "start_frame is at 30 fps"),
            "These count frames at 30 fps, so this is another project's file. "
            "Use the official annotations, whose frames are at 50 or 60 fps.",
        )
    if not (actions.start_ns % SECOND_NS).any() and (disagree & (drift < rates)).mean() > 0.5:
        table.refuse(
            dict.fromkeys(np.flatnonzero(disagree).tolist(), "start_frame disagrees with the time"),
            "Every start_timestamp is a whole second. "
            "A spreadsheet has dropped the fractions: use the original file.",
        )
