"""Reading a folder of EPIC-KITCHENS-100 annotation files, or of one's own in the same columns."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from tapjepa.core.data.annotations import SPLITS, Actions, Annotations, Split, VideoInfo
from tapjepa.core.data.tables import (
    Table,
    identifier,
    integer,
    number_or_nan,
    positive_decimal,
    read_table,
    timestamp_ns,
)
from tapjepa.core.data.windows import EVALUATION_GAP_NS, SECOND_NS
from tapjepa.core.errors import TapJepaError

SPLIT_FILES = {"train": "train", "validation": "validation", "test": "test_timestamps"}
OFFICIAL_CLASSES = {"verb": 97, "noun": 300}
MAX_CLASSES = 10_000

T = TypeVar("T")


def official_jpeg_rate(video_id: str) -> int | None:
    """The rate of the official JPEG frames, whatever the video's own. None for other ids."""
    if not (match := re.fullmatch(r"P\d\d_(\d{2,3})", video_id)):
        return None
    return 50 if len(match[1]) == 3 else 60


def read_annotations(folder: Path, splits: Sequence[Split] = SPLITS) -> Annotations:
    """The first of `splits` must have a file. Every other file is optional."""
    if not folder.is_dir():
        raise TapJepaError(f"The annotations folder {folder} does not exist.")
    names = {field: _class_names(folder, field) for field in OFFICIAL_CLASSES}
    videos = _video_info(folder)
    found: dict[Split, Actions] = {}
    for split in splits:
        labelled = {} if split == "test" else names
        columns = ["narration_id", "video_id", "start_timestamp"]
        table = _table(folder, SPLIT_FILES[split], columns + [f"{key}_class" for key in labelled])
        if table and table.rows:
            found[split] = _actions(table, labelled, videos, found)
    if splits[0] not in found:
        raise TapJepaError(f"{folder} has no EPIC_100_{SPLIT_FILES[splits[0]]}.csv with actions.")
    return Annotations(
        splits=found,
        verb_names=names["verb"],
        noun_names=names["noun"],
        tail_verbs=_members(folder, "tail_verbs", "verb", _class_below(MAX_CLASSES)),
        tail_nouns=_members(folder, "tail_nouns", "noun", _class_below(MAX_CLASSES)),
        unseen_participants=_members(
            folder, "unseen_participant_ids_validation", "participant_id", identifier
        ),
        videos=videos,
    )


def _table(folder: Path, name: str, required: Sequence[str]) -> Table | None:
    paths = [path for path in folder.iterdir() if path.name.lower() == f"epic_100_{name}.csv"]
    if len(paths) > 1:
        raise TapJepaError(f"{paths[0]} and {paths[1]} differ only by case. Remove one.")
    return read_table(paths[0], required) if paths else None


def _members(folder: Path, name: str, column: str, parse: Callable[[str], T]) -> list[T]:
    table = _table(folder, name, [column])
    return sorted(set(table.column(column, parse)), key=str) if table else []


def _class_below(count: int) -> Callable[[str], int]:
    def parse(cell: str) -> int:
        if (label := integer(cell)) >= count:
            raise ValueError(f"is past the last class, {count - 1}")
        return label

    return parse


def _class_names(folder: Path, field: str) -> list[str]:
    names: dict[int, str] = {}
    if table := _table(folder, f"{field}_classes", ["id", "key"]):
        ids = table.unique("id", _class_below(MAX_CLASSES))
        names = dict(zip(ids, table.column("key", str), strict=True))
    count = max(names) + 1 if names else OFFICIAL_CLASSES[field]
    return [names.get(label) or f"{field} {label}" for label in range(count)]


def _video_info(folder: Path) -> dict[str, VideoInfo]:
    if not (table := _table(folder, "video_info", ["video_id", "duration", "fps"])):
        return {}
    seconds, fps = (table.column(name, positive_decimal) for name in ("duration", "fps"))
    ids = table.unique("video_id", identifier)
    return dict(sorted(zip(ids, map(VideoInfo, seconds, fps), strict=True)))


def _actions(
    table: Table,
    class_names: dict[str, list[str]],
    videos: dict[str, VideoInfo],
    earlier: dict[Split, Actions],
) -> Actions:
    ids = table.unique("narration_id", identifier)
    video_ids = table.column("video_id", identifier)
    if "participant_id" in table.header:
        participants = table.column("participant_id", identifier)
    else:
        participants = [video.split("_")[0] for video in video_ids]
    labels = {field: [-1] * len(ids) for field in OFFICIAL_CLASSES} | {
        field: table.column(f"{field}_class", _class_below(len(names)))
        for field, names in class_names.items()
    }
    starts = table.column("start_timestamp", timestamp_ns)
    actions = Actions(
        ids, video_ids, participants, *map(np.array, (starts, labels["verb"], labels["noun"]))
    )
    _require_new_ids(table, ids, earlier)
    _require_starts_within_videos(table, actions, videos)
    if "start_frame" in table.header:
        _require_official_clock(table, actions, videos)
    return actions.take(np.argsort(ids))


def _require_new_ids(table: Table, ids: list[str], earlier: dict[Split, Actions]) -> None:
    for split, actions in earlier.items():
        if shared := set(actions.narration_ids).intersection(ids):
            raise table.fault(ids.index(min(shared)), f"{min(shared)} is also in the {split} split")


def _require_starts_within_videos(
    table: Table, actions: Actions, videos: dict[str, VideoInfo]
) -> None:
    ends = np.array([videos[v].seconds if v in videos else np.inf for v in actions.video_ids])
    late = (actions.start_ns - EVALUATION_GAP_NS) / SECOND_NS > ends
    if late.any():
        row = int(late.argmax())
        raise table.fault(
            row,
            f"{actions.narration_ids[row]} starts at {actions.start_ns[row] / SECOND_NS} s, "
            f"past the end of {actions.video_ids[row]} at {ends[row]} s",
        )


def _require_official_clock(table: Table, actions: Actions, videos: dict[str, VideoInfo]) -> None:
    """Windows never use the frame column, but it betrays files whose times cannot be trusted."""
    frames = np.array(table.column("start_frame", number_or_nan))
    rate_of = {video: official_jpeg_rate(video) or np.nan for video in set(actions.video_ids)}
    seconds = actions.start_ns / SECOND_NS
    rates = np.array([rate_of[video] for video in actions.video_ids])
    drift = np.abs(frames - seconds * rates)
    disagree = drift > 3
    native_30 = [video in videos and round(videos[video].fps) == 30 for video in actions.video_ids]
    at_30_fps = disagree & ~np.array(native_30) & (np.abs(frames - seconds * 30) < 2 + seconds / 25)
    if at_30_fps.mean() > 0.5:
        raise table.fault(
            int(at_30_fps.argmax()),
            "start_frame counts frames at 30 fps, so this is another project's file. "
            "Use the official annotations, whose frames are at 50 or 60 fps",
        )
    if not (actions.start_ns % SECOND_NS).any() and (disagree & (drift < rates)).mean() > 0.5:
        raise table.fault(
            int(disagree.argmax()),
            "every start_timestamp is a whole second and disagrees with start_frame. "
            "A spreadsheet has dropped the fractions: use the original file",
        )
