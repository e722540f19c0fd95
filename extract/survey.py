"""Looking over the sources before any GPU work."""

from collections import Counter
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from tapjepa.core.errors import VideoError, first_few
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import progress, say
from tapjepa.extract.video.sources import Source, find_sources, first_whole
from tapjepa.extract.video.workers import Failure, Task, run_tasks


class Survey(NamedTuple):
    sources: dict[str, Source]
    failures: list[Failure]


def survey(work: Work, video_ids: Collection[str], workers: int, timeout_seconds: float) -> Survey:
    """Each bad video is named the moment that it is found."""
    candidates = find_sources(work.data_roots, video_ids, work.annotations)
    # Listing a tar takes seconds, so the quick answers come first.
    order = sorted(
        candidates, key=lambda video: any(s.kind == "tar" for s in candidates[video][:1])
    )
    tasks = [Task(video, partial(first_whole, candidates[video])) for video in order]
    found = Survey({}, [])
    with progress("Checking", len(tasks), "video") as bar:
        for result in run_tasks(tasks, workers, timeout_seconds):
            if isinstance(result, Failure):
                report(result, found.failures)
            else:
                found.sources[result.video_id] = result
            bar.update()
    kinds = Counter(source.kind for source in found.sources.values())
    if "video" in kinds and len(kinds) > 1:
        counts = ", ".join(f"{count} {kind}" for kind, count in sorted(kinds.items()))
        say(f"Mixed source kinds ({counts}): JPEG frames and video give different pixels.")
    return found


def report(failure: Failure, failures: list[Failure]) -> None:
    say(f"Bad video {failure}")
    failures.append(failure)


def require_no_failures(failures: list[Failure]) -> None:
    if videos := sorted({failure.video_id for failure in failures}):
        raise VideoError(
            f"Bad videos ({len(videos)}): {first_few(videos, most=10)}. Replace them and run this "
            f"again, or go on without each, as in `tapjepa extract --skip-video {videos[0]}`."
        )
