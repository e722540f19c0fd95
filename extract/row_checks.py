"""Checking the annotated rows against the videos, before any clip is made."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import compress, islice
from typing import NamedTuple

import numpy as np

from tapjepa.core.arrays import Mask
from tapjepa.core.data.action_tables import late_start
from tapjepa.core.data.annotations import Annotations, Split, VideoInfo
from tapjepa.core.data.names import flag_for
from tapjepa.core.data.tables import name_rows
from tapjepa.core.data.time_units import (
    advice_on_late_starts,
    fits_minutes,
    is_hurried,
    video_seconds,
)
from tapjepa.core.data.windows import SECOND_NS, ClipId, Window, format_seconds
from tapjepa.core.errors import TapJepaError, VideoError, first_few
from tapjepa.core.store.header import VideoRecord
from tapjepa.core.store.request import Request
from tapjepa.core.system.console import say
from tapjepa.extract.options import Options
from tapjepa.extract.survey import Survey, lengths_of, measure
from tapjepa.extract.video.sources.source import Source

MORE_VIDEOS_MEASURED = 20
"""How many videos are measured beyond the survey's, where a file's times look like minutes."""


class LateRows(NamedTuple):
    """Isolated rows that start past the end of their videos. Only their own clips are lost."""

    message: str
    """Empty if there are none."""
    end_seconds: dict[str, float]
    """The length of each video that has a late row."""

    def spare(self, clip: ClipId, window: Window) -> bool:
        """Whether a clip can still be made, because it ends before its video does."""
        end = self.end_seconds.get(clip.video_id)
        return end is None or window.cutoff_ns(clip) <= end * SECOND_NS

    def require_none(self) -> None:
        """Raise a `VideoError` that names the late rows, so that other processes still finish."""
        if self.message:
            raise VideoError(self.message)


def check_rows(
    request: Request,
    candidates: Mapping[str, Sequence[Source]],
    surveyed: Survey,
    records: Mapping[str, VideoRecord],
    options: Options,
) -> LateRows:
    """Tell of repeated rows and copied videos, refuse a wrong unit, and find the late rows.

    Nothing is written. A video that was not surveyed is judged only by what the annotations list or
    the store records.
    """
    annotations = request.annotations
    content_ids = {video: r.origin.content_id for video, r in records.items() if r.origin}
    content_ids |= {video: choice.content_id for video, choice in surveyed.choices.items()}
    for notice in (*_repeated_rows(annotations), *_copied_videos(annotations, content_ids)):
        say(notice)
    measured = lengths_of(choice.source for choice in surveyed.choices.values())
    for split, file in annotations.files.items():
        if not file.has_clock_times:
            _require_no_minutes(annotations, split, measured, candidates, options)
    messages = []
    ends: dict[str, float] = {}
    for split, actions in annotations.splits.items() if measured else ():
        if (late := _late_rows(request, split, measured)).any():
            messages.append(_describe_late(annotations, split, measured, late))
            ends |= {v: measured[v].seconds for v in compress(actions.video_ids, late)}
    return LateRows("\n".join(messages), ends)


def _late_rows(request: Request, split: Split, measured: Mapping[str, VideoInfo]) -> Mask:
    """Which rows have a clip that would end after their video does.

    An action may start just after its video, as long as all its clips end in time.
    """
    actions, window = request.annotations.splits[split], request.recipe.window
    views = [view for own, view in request.arrays() if own == split and view.kind != "scan"]
    overshoot_ns = actions.start_ns - video_seconds(actions, measured) * SECOND_NS
    late = (overshoot_ns > 0) & ~actions.in_videos(request.skipped_videos)
    for row in np.flatnonzero(late):
        gaps = (window.gap_before(actions.ids[row], view) for view in views)
        late[row] = any(gap < overshoot_ns[row] for gap in gaps)
    return late


def _describe_late(
    annotations: Annotations, split: Split, measured: Mapping[str, VideoInfo], late: Mask
) -> str:
    """A message on the late rows.

    If another unit of time would fit, the other rows are wrong too, so the message is raised as an
    error.
    """
    actions, rows = annotations.splits[split], np.flatnonzero(late).tolist()
    causes = {actions.ids[row]: late_start(actions, row, measured) for row in rows}
    named = _name_actions(annotations, split, causes)
    skip = flag_for("--skip-video", actions.video_ids[rows[0]])
    otherwise = f"If the file is only a part of the video, use `{skip}` until it is replaced."
    if advice := advice_on_late_starts(actions, measured, late):
        raise TapJepaError(f"{named} {advice} {otherwise}")
    return f"{named} Correct the time. {otherwise}"


def _require_no_minutes(
    annotations: Annotations,
    split: Split,
    measured: Mapping[str, VideoInfo],
    candidates: Mapping[str, Sequence[Source]],
    options: Options,
) -> None:
    """Refuse times that seem to be minutes.

    Early actions alone prove nothing, so they get only a warning unless they are also too brief or
    too close together.
    """
    actions, lengths = annotations.splits[split], {**annotations.videos, **measured}
    if hurried := is_hurried(actions):
        # Minutes can leave a video with no clip, and so out of the survey.
        others = (v for v in sorted(set(actions.video_ids) - lengths.keys()) if candidates.get(v))
        lengths |= measure(
            {v: candidates[v] for v in islice(others, MORE_VIDEOS_MEASURED)}, options
        )
    if not fits_minutes(actions, lengths):
        return
    finding = f"{annotations.files[split].path} has its actions in the first 60th of their videos"
    advice = (
        "Times in minutes would fit. If that is what these are, multiply them by 60. If they are "
        "seconds, say so by writing any one start with colons, as in 0:00:02.5."
    )
    if hurried:
        raise TapJepaError(f"{finding}, and they are very brief or close together. {advice}")
    say(f"{finding}. {advice}")


def _repeated_rows(annotations: Annotations) -> Iterator[str]:
    for split, actions in annotations.splits.items():
        numbers = (actions.start_ns, actions.stop_ns, *actions.annotated.values())
        # Few rows share their times, and finding those first is much quicker than comparing all.
        _, group, sizes = np.unique(
            actions.start_ns + actions.stop_ns, return_inverse=True, return_counts=True
        )
        suspects = np.flatnonzero(sizes[group] > 1)
        columns = (column[suspects].tolist() for column in numbers)
        seen, causes = set(), {}
        for row, start_ns, *rest in zip(suspects.tolist(), *columns, strict=True):
            video = actions.video_ids[row]
            if (video, start_ns, *rest) in seen:
                seconds = format_seconds(start_ns)
                causes[actions.ids[row]] = f"the action at {seconds} s in {video} is repeated"
            seen.add((video, start_ns, *rest))
        if causes:
            yield (
                f"{_name_actions(annotations, split, causes)} A repeated row counts twice, in "
                "training and in scores."
            )


def _copied_videos(annotations: Annotations, content_ids: Mapping[str, str]) -> Iterator[str]:
    splits = defaultdict(list)
    for split, actions in annotations.splits.items():
        for video in set(actions.video_ids):
            splits[video].append(split)
    copies = defaultdict(list)
    for video in sorted(content_ids.keys() & splits.keys()):
        copies[content_ids[video]].append(video)
    # Copies in different splits matter most, so they are named first.
    groups = sorted(
        (videos for videos in copies.values() if len(videos) > 1),
        key=lambda videos: len({split for video in videos for split in splits[video]}) == 1,
    )
    if groups:
        named = (
            first_few((f"{video} ({', '.join(splits[video])})" for video in videos), " = ")
            for videos in groups
        )
        count = sum(map(len, groups))
        yield f"{count:,} videos are copies, with the same content: {first_few(named, '; ')}."


def _name_actions(annotations: Annotations, split: Split, causes: Mapping[str, str]) -> str:
    """A sentence on some actions, with their rows if the annotations came from files."""
    if file := annotations.files.get(split):
        return name_rows(file.path, {file.lines[name]: cause for name, cause in causes.items()})
    return f"In the {split} split, {first_few(causes.values(), '; ', most=3)}."
