"""Which instants a clip shows. Times are whole nanoseconds, so comparisons are exact."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Literal, NamedTuple, Self

import numpy as np

from tapjepa.core.arrays import Mask
from tapjepa.core.data.annotations import UNKNOWN_STOP, Actions

SECOND_NS = 10**9
QUARTER_NS = SECOND_NS // 4
LONGEST_TRAINING_GAP_NS = 7 * QUARTER_NS
"""The longest gap of a draw if the evaluation gap is 1 s. It scales with the evaluation gap."""


def to_ns(seconds: float) -> int:
    """The nanoseconds of a time, read as the decimal that it prints as."""
    return round(Decimal(str(seconds)) * SECOND_NS)


def format_seconds(ns: int) -> str:
    """A time as an exact decimal, with no needless digits."""
    return f"{(Decimal(ns) / SECOND_NS).normalize():f}"


class View(NamedTuple):
    """A way of looking at actions.

    `evaluation` is the plain view, and a `draw` is an augmented view. `gap` is the plain view at
    another gap. `scan` looks at a fixed grid of times, and not at actions.
    """

    kind: Literal["evaluation", "draw", "gap", "scan"]
    number: int = 0
    """Which draw, counted from 0; or the gap or the scan's stride, in nanoseconds."""

    @property
    def name(self) -> str:
        """The view's name, as in `evaluation`, `draw0`, `gap0.5` and `scan4`."""
        if self.kind in ("gap", "scan"):
            return f"{self.kind}{format_seconds(self.number)}"
        return f"draw{self.number}" if self.kind == "draw" else self.kind

    @classmethod
    def named(cls, name: str) -> Self | None:
        """The view that has this name, if there is one."""
        if name == "evaluation":
            return cls("evaluation")
        if match := re.fullmatch(r"draw(\d+)", name):
            return cls("draw", int(match[1]))
        if match := re.fullmatch(r"(gap|scan)(\d+(\.\d+)?)", name):
            return cls("gap" if match[1] == "gap" else "scan", to_ns(float(match[2])))
        return None

    @property
    def draw(self) -> int:
        """The draw's number as a clip's record stores it: -1 for a view that is not augmented."""
        return self.number if self.kind == "draw" else -1


EVALUATION = View("evaluation")


ClipKey = tuple[str, int, View, str]


class ClipId(NamedTuple):
    """The clip that one action asks for in one view."""

    view: View
    row: int
    """The action's place in the table that it came from."""
    action_id: str
    video_id: str
    start_ns: int

    @property
    def key(self) -> ClipKey:
        """The clip's identity: its video, start and view, and for a draw the id that seeds it.

        Actions of any split, row and label that have the same key share their clip.
        """
        seed = self.action_id if self.view.kind == "draw" else ""
        return self.video_id, self.start_ns, self.view, seed

    def __str__(self) -> str:
        return f"{self.action_id} ({self.view.name})"


def each_clip(view: View, actions: Actions, rows: Iterable[int]) -> Iterator[ClipId]:
    """The clips of some rows of a table, one at a time."""
    ids, videos, starts = actions.ids, actions.video_ids, actions.start_ns
    return (ClipId(view, row, ids[row], videos[row], starts.item(row)) for row in rows)


def clip_ids(view: View, actions: Actions, rows: Iterable[int]) -> list[ClipId]:
    """The clips of some rows of a table."""
    return list(each_clip(view, actions, rows))


def distinct_clips(clips: Iterable[ClipId]) -> list[ClipId]:
    """The first clip of each key."""
    firsts: dict[ClipKey, ClipId] = {}
    for clip in clips:
        firsts.setdefault(clip.key, clip)
    return list(firsts.values())


def clip_seed(seed: int, action_id: str, number: int) -> np.random.SeedSequence:
    """Randomness that depends on what a clip is, and not on the process that handles it."""
    # The built-in hash() differs between processes, so seed with the id's bytes.
    return np.random.SeedSequence([seed, number, *action_id.encode()])


@dataclass(frozen=True)
class Window:
    """The frames that are observed before an action (paper, section 2.1)."""

    frames: int
    fps: Fraction
    gap_ns: int
    seed: int

    def gap_before(self, action_id: str, view: View) -> int:
        """The time from a clip's last instant, its cut-off, to its action. It is positive."""
        if view.kind == "gap":
            return view.number
        if view.kind != "draw":
            return self.gap_ns
        rng = np.random.default_rng(clip_seed(self.seed, action_id, view.number))
        drawn = int(rng.integers(QUARTER_NS, LONGEST_TRAINING_GAP_NS) - rng.integers(0, QUARTER_NS))
        return max(1, drawn * self.gap_ns // SECOND_NS)

    def cutoff_ns(self, clip: ClipId) -> int:
        """A clip's last instant."""
        return clip.start_ns - self.gap_before(clip.action_id, clip.view)

    def instants_ns(self, cutoff_ns: int) -> list[int]:
        """The instants of the clip that ends at a cut-off, earliest first."""
        # Rounding the distance from the cut-off down keeps an instant on the frame that it falls
        # exactly on.
        step = SECOND_NS * self.fps.denominator
        return [cutoff_ns - k * step // self.fps.numerator for k in reversed(range(self.frames))]

    @property
    def span_ns(self) -> int:
        """The length of a clip: the stride at which clips would follow each other back to back."""
        return round(self.frames * SECOND_NS / self.fps)

    def has_frame(self, actions: Actions, view: View, first_frame_ns: Mapping[str, int]) -> Mask:
        """Whether each action's clip has a frame, and does not end before its video begins."""
        room = actions.start_ns
        if first_frame_ns:
            room = room - np.array([first_frame_ns.get(v, 0) for v in actions.video_ids], np.int64)
        if view.kind != "draw":
            return room >= self.gap_before("", view)
        # Drawing a gap is slow, so it is done only for the few actions that could be too early.
        legal = room > LONGEST_TRAINING_GAP_NS * self.gap_ns // SECOND_NS
        for row in np.flatnonzero(~legal):
            legal[row] = room[row] >= self.gap_before(actions.ids[row], view)
        return legal

    def table(
        self, actions: Actions, view: View, video_ends_ns: Mapping[str, int] | None = None
    ) -> Actions:
        """What a view has clips of: the actions themselves, or the points of their videos' scan."""
        if view.kind != "scan":
            return actions
        return self.scan_points(actions, view.number, video_ends_ns or {})

    def scan_points(
        self, actions: Actions, stride_ns: int, video_ends_ns: Mapping[str, int]
    ) -> Actions:
        """Imaginary actions whose cut-offs are 1, 2, 3... strides into each video.

        They go on to the video's end if the end is given, and otherwise to the cut-off of its last
        real action.
        """
        ids: list[str] = []
        videos: list[str] = []
        cutoffs: list[int] = []
        for video, rows in actions.rows_by_video().items():
            last_cutoff = int(actions.start_ns[rows].max()) - self.gap_ns
            last_cutoff = max(last_cutoff, video_ends_ns.get(video, 0) - 1)
            grid = range(stride_ns, last_cutoff + 1, stride_ns)
            ids += [f"{number}@{video}" for number in range(1, len(grid) + 1)]
            videos += [video] * len(grid)
            cutoffs += grid
        starts = np.array(cutoffs, np.int64) + self.gap_ns
        return Actions(ids, videos, videos, starts, np.full(len(ids), UNKNOWN_STOP), {})
