"""Actions and their labels, as every stage sees them."""

import hashlib
from dataclasses import dataclass, fields
from typing import Any, Literal, Self, get_args

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)


@dataclass(frozen=True)
class Actions:
    """One split, sorted by narration id. Stop times are left out: no window may depend on them.

    Test actions have the label -1.
    """

    narration_ids: list[str]
    video_ids: list[str]
    participant_ids: list[str]
    start_ns: Ints
    verbs: Ints
    nouns: Ints

    def __len__(self) -> int:
        return len(self.narration_ids)

    def take(self, rows: Ints) -> Self:
        columns = (getattr(self, field.name) for field in fields(self))
        taken: list[Any] = [
            [column[row] for row in rows.tolist()] if isinstance(column, list) else column[rows]
            for column in columns
        ]
        return type(self)(*taken)

    @classmethod
    def from_json(cls, columns: dict[str, Any]) -> Self:
        for key in ("start_ns", "verbs", "nouns"):
            columns[key] = np.array(columns[key], np.int64)
        return cls(**columns)


@dataclass(frozen=True)
class VideoInfo:
    seconds: float
    fps: float


@dataclass(frozen=True)
class Annotations:
    splits: dict[Split, Actions]
    verb_names: list[str]
    noun_names: list[str]
    tail_verbs: list[int]
    tail_nouns: list[int]
    unseen_participants: list[str]
    videos: dict[str, VideoInfo]

    def split(self, name: Split) -> Actions:
        """A split's actions; none, if the dataset lacks it."""
        none = np.zeros(0, np.int64)
        return self.splits.get(name, Actions([], [], [], none, none, none))

    @property
    def video_ids(self) -> set[str]:
        return {video for actions in self.splits.values() for video in actions.video_ids}

    def label_digest(self) -> str:
        """Changes when anything that probes are trained on or judged by changes."""
        digest = hashlib.sha256(f"{len(self.verb_names)} {len(self.noun_names)}".encode())
        for actions in (self.split("train"), self.split("validation")):
            digest.update(actions.verbs.tobytes() + actions.nouns.tobytes())
        return digest.hexdigest()[:16]

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        stored["splits"] = {
            name: Actions.from_json(columns) for name, columns in stored["splits"].items()
        }
        stored["videos"] = {name: VideoInfo(**info) for name, info in stored["videos"].items()}
        return cls(**stored)
