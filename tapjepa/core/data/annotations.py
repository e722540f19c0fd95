"""Actions and their labels, as every stage sees them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self, get_args

import numpy as np

from tapjepa.core.arrays import Ints, Mask
from tapjepa.core.data.labels import Classes, FieldName, Labels, LabelSpace, with_actions

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)
UNKNOWN_STOP = -1
NEVER = 2**62

RowKey = tuple[str, str, int]


@dataclass(frozen=True)
class Actions:
    """A table of actions. A split's actions are sorted by id."""

    ids: list[str]
    video_ids: list[str]
    participant_ids: list[str]
    start_ns: Ints
    stop_ns: Ints
    """Stop times label what is under way in a clip. No window may depend on them."""
    annotated: Labels
    """Empty where the labels are hidden."""

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def labels(self) -> Labels:
        """The labels of every field."""
        return with_actions(self.annotated)

    @classmethod
    def joined(cls, tables: Sequence[Actions]) -> Self:
        """Several labelled tables, end to end."""
        return cls(
            [name for table in tables for name in table.ids],
            [video for table in tables for video in table.video_ids],
            [participant for table in tables for participant in table.participant_ids],
            np.concatenate([table.start_ns for table in tables]),
            np.concatenate([table.stop_ns for table in tables]),
            {f: np.concatenate([t.annotated[f] for t in tables]) for f in tables[0].annotated},
        )

    @property
    def row_keys(self) -> list[RowKey]:
        """Each row's id, video and start, which together identify the row across edits."""
        return list(zip(self.ids, self.video_ids, self.start_ns.tolist(), strict=True))

    def rows_among(self, keys: Collection[RowKey]) -> Ints:
        """The rows that have one of these keys."""
        return np.flatnonzero([key in keys for key in self.row_keys])

    def take(self, rows: Ints) -> Self:
        """These rows, in this order."""
        places = rows.tolist()
        return type(self)(
            [self.ids[row] for row in places],
            [self.video_ids[row] for row in places],
            [self.participant_ids[row] for row in places],
            self.start_ns[rows],
            self.stop_ns[rows],
            {name: labels[rows] for name, labels in self.annotated.items()},
        )

    def ends_ns(self) -> Ints:
        """When each action of one video ends: at its stop time, or else when the next starts."""
        later = np.append(np.unique(self.start_ns), NEVER)
        next_starts = later[np.searchsorted(later, self.start_ns, side="right")]
        return np.where(self.stop_ns == UNKNOWN_STOP, next_starts, self.stop_ns)

    def in_videos(self, video_ids: Collection[str]) -> Mask:
        """Whether each action is in one of these videos."""
        wanted = set(video_ids)
        return np.array([video in wanted for video in self.video_ids], bool)

    def rows_by_video(self) -> dict[str, Ints]:
        """The rows of each video, for videos in sorted order."""
        rows: dict[str, list[int]] = {video: [] for video in sorted(set(self.video_ids))}
        for row, video in enumerate(self.video_ids):
            rows[video].append(row)
        return {video: np.array(some) for video, some in rows.items()}


@dataclass(frozen=True)
class VideoInfo:
    """A video's length and frame rate, as listed or as measured."""

    seconds: float
    fps: float


@dataclass(frozen=True)
class SplitFile:
    """The file that a split was read from."""

    path: Path
    lines: dict[str, int]
    """The number of each action's row, as a spreadsheet shows it."""
    has_clock_times: bool
    """Whether a start is written as hours:minutes:seconds, which leaves no doubt of the unit."""


@dataclass(frozen=True)
class Annotations:
    """A dataset without its pixels."""

    splits: dict[Split, Actions]
    space: LabelSpace
    videos: dict[str, VideoInfo] = field(default_factory=dict)
    tail_classes: dict[FieldName, list[int]] = field(default_factory=dict)
    unseen_participants: list[str] = field(default_factory=list)
    layout: Literal["epic", "plain"] = "epic"
    """Which kind of files the annotations were read from."""
    endings: dict[str, list[str]] = field(default_factory=dict)
    """The file endings, such as `.mp4`, that the tables give a video. Its id has none."""
    files: dict[Split, SplitFile] = field(
        default_factory=dict, compare=False, repr=False, metadata={"exclude": True}
    )
    """For messages about rows. A work folder does not keep these."""

    def split(self, name: Split) -> Actions:
        """A split's actions; none, if the dataset lacks it."""
        none = np.zeros(0, np.int64)
        empty = Actions([], [], [], none, none, dict.fromkeys(self.space.names, none))
        return self.splits.get(name, empty)

    @property
    def video_ids(self) -> set[str]:
        """The videos that have an action."""
        return {video for actions in self.splits.values() for video in actions.video_ids}


def dataset_classes(annotations: Annotations, trained: Actions) -> Classes:
    """A column for every class that has a labelled action, with its count in training."""
    labelled = [
        actions.labels["action"] for actions in annotations.splits.values() if actions.annotated
    ]
    return Classes.count(annotations.space, trained.annotated).including(np.concatenate(labelled))


def answerable_labels(annotations: Annotations, trained: Actions) -> Labels:
    """For each field, the sorted labels that a user's own model has columns for.

    EK-100's verbs and nouns are published lists. Any other class counts only if it is trained on,
    because otherwise only a held-out label could have revealed it.
    """
    labels = {name: np.unique(some) for name, some in trained.labels.items()}
    if annotations.layout == "epic":
        labels |= {name: np.arange(len(names)) for name, names in annotations.space.names.items()}
    return labels
