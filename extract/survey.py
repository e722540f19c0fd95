"""Finding a whole source for each video, before any GPU work."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tapjepa.core.data.annotations import VideoInfo
from tapjepa.core.data.names import flag_for, printable
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.errors import VideoError, first_few
from tapjepa.core.store.header import SourceFile, VideoRecord
from tapjepa.core.store.request import Request
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import progress, say
from tapjepa.extract.options import Options
from tapjepa.extract.video.sources.choice import ChosenSource, RecordedSource, choose_source
from tapjepa.extract.video.sources.source import Source, find_sources, first_whole
from tapjepa.extract.video.workers import Failure, Task, run_tasks


class Survey(NamedTuple):
    """The source of each video that can be used, and what is wrong with the others."""

    choices: dict[str, ChosenSource]
    failures: list[Failure]

    @property
    def source_files(self) -> dict[str, SourceFile]:
        """The chosen sources, in the form in which a store records them."""
        return {
            video: SourceFile(
                content_id=own, kind=source.kind, other_copies=others, tone_mapped=is_hdr
            )
            for video, (source, own, others, is_hdr) in self.choices.items()
        }

    def fail(self, failure: Failure) -> None:
        """Tell the user of a bad video at once, and remember it for the final error."""
        say(printable(f"Bad video {failure}"))
        self.failures.append(failure)

    def refuse(self, video_id: str) -> None:
        """Drop a video whose source is not the file that its stored clips were cut from."""
        choice = self.choices.pop(video_id)
        cause = (
            f"{choice.source.path} is not the file that its stored clips were "
            "cut from. Put that one back, or redo them from this one with "
            f"`{flag_for('--redo', video_id)}`"
        )
        if choice.is_hdr:
            cause += (
                ". The same goes for an HDR video that release 0.2.0 read with other highlights"
            )
        self.fail(Failure(video_id, cause))

    def require_no_failures(self) -> None:
        """Raise an error if any video was bad."""
        if videos := sorted({failure.video_id for failure in self.failures}):
            raise VideoError(
                f"Bad videos ({len(videos)}): {first_few(videos, most=10)}. Mend what is said of "
                "each and run this again, or go on without it, as in "
                f"`{flag_for('--skip-video', videos[0])}`."
            )


def survey(
    candidates: Mapping[str, Sequence[Source]],
    needed: Collection[str],
    records: Mapping[str, VideoRecord],
    options: Options,
) -> Survey:
    """Find a whole source for each needed video, and check the other videos for a new source."""
    tasks = []

    def starts_with_tar(video: str) -> bool:
        return bool(candidates[video]) and candidates[video][0].kind == "tar"

    # Listing a tar takes seconds, so the quick answers come first.
    for video in sorted(candidates, key=starts_with_tar):
        if candidates[video] or video in needed:
            recorded = _recorded_source(records.get(video), video in options.redo)
            choose = partial(choose_source, candidates[video], recorded, video in needed)
            tasks.append(Task(video, choose))
    surveyed = Survey({}, [])
    with progress("Checking", len(tasks), "video") as bar:
        for result in run_tasks(tasks, options.worker_count, options.timeout_seconds):
            if isinstance(result, Failure):
                surveyed.fail(result)
            else:
                source = result.source
                surveyed.choices[source.video_id] = result
                if source.passed_over:
                    doubts = "; ".join(source.passed_over)
                    say(printable(f"{source.video_id} is read from {source.path}: {doubts}."))
            bar.update()
        bar.update(len(tasks) - bar.n)
    kinds = Counter(choice.source.kind for choice in surveyed.choices.values())
    if "video" in kinds and len(kinds) > 1:
        counts = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
        say(f"Mixed source kinds ({counts}): JPEG frames and video give different pixels.")
    return surveyed


def lengths_of(sources: Iterable[Source]) -> dict[str, VideoInfo]:
    """When the picture of each chosen source ends, and its frame rate."""
    return {
        source.video_id: VideoInfo(source.measures.end_seconds, source.measures.fps)
        for source in sources
        if source.measures
    }


def measure(candidates: Mapping[str, Sequence[Source]], options: Options) -> dict[str, VideoInfo]:
    """Measure videos only for their lengths. A bad video is left out, and is not a failure."""
    tasks = [Task(video, partial(first_whole, some)) for video, some in candidates.items()]
    results = run_tasks(tasks, options.worker_count, options.timeout_seconds)
    return lengths_of(result for result in results if isinstance(result, Source))


def with_video_ends(
    root: Path, request: Request, data_roots: Sequence[Path], options: Options
) -> Request:
    """The request, with the ends of its videos if it is continuous.

    An end that the work folder has recorded is not measured again.
    """
    if not request.recipe.continuous.enabled:
        return request
    ends = dict(Work.open(root).request.video_ends_ns) if Work.exists(root) else {}
    annotations = request.annotations
    unknown = (annotations.video_ids - ends.keys() - request.skipped_videos) | options.redo
    candidates = find_sources(data_roots, unknown, annotations) if unknown and data_roots else {}
    lengths = measure({video: some for video, some in candidates.items() if some}, options)
    ends |= {video: math.floor(info.seconds * SECOND_NS) for video, info in lengths.items()}
    return replace(request, video_ends_ns=ends)


def _recorded_source(record: VideoRecord | None, redo: bool) -> RecordedSource | None:
    if not (record and (source_file := record.origin)):
        return None
    return RecordedSource(
        source_file.content_id, source_file.kind, source_file.other_copies, record.faulty or redo
    )
