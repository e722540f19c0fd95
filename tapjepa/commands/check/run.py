"""Naming a job's problems, and its cost, before it starts."""

from dataclasses import replace
from pathlib import Path

from tapjepa.commands.check.estimates import Machine, cost_lines, timed_lines
from tapjepa.commands.check.job_cost import JobCost
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.errors import TapJepaError
from tapjepa.core.store.editing import judge_sources
from tapjepa.core.store.lineage import Standing
from tapjepa.core.store.request import Request
from tapjepa.extract.options import Options
from tapjepa.extract.plan import Plan, Room, encoder_width
from tapjepa.extract.row_checks import check_rows
from tapjepa.extract.survey import Survey, survey, with_video_ends
from tapjepa.extract.video.sources.source import find_sources


def check(
    root: Path,
    request: Request,
    data_roots: list[Path],
    machine: Machine,
    options: Options,
    timed: bool,
) -> None:
    """Print the plan. With data folders, raise an error for what would stop the extraction."""
    room = None if machine.disk_gb is None else Room(round(machine.disk_gb * 1e9))
    request = with_video_ends(root, request, data_roots, options)
    if not data_roots:
        listed = {v: round(i.seconds * SECOND_NS) for v, i in request.annotations.videos.items()}
        request = replace(request, video_ends_ns={**listed, **request.video_ends_ns})
    plan = Plan.of(root, request, encoder_width(request.recipe.backbone), room)
    cost = JobCost.of(plan)
    print(plan.summary(), *cost_lines(cost, machine), sep="\n", flush=True)
    videos = request.annotations.video_ids - request.skipped_videos
    if unlisted := len(videos - request.annotations.videos.keys()):
        print(f"Videos whose length is not listed, so a cut copy would go unnoticed: {unlisted:,}")
    surveyed = Survey({}, [])
    if data_roots:
        surveyed = _survey(plan, data_roots, videos, options)
    else:
        check_rows(request, {}, surveyed, plan.store.header.videos if plan.store else {}, options)
    if timed:
        for line in timed_lines(plan, cost, machine, surveyed, options):
            print(line, flush=True)
    try:
        plan.require_room(cost.run_bytes)
    except TapJepaError as error:
        # Planning from the annotations alone often happens on another machine than the run.
        if data_roots and not plan.room.holds(len(plan.pending), plan.layout):
            raise
        print(error)
    surveyed.require_no_failures()


def _survey(plan: Plan, data_roots: list[Path], videos: set[str], options: Options) -> Survey:
    """Check the videos and the rows against them.

    A video whose clips are all stored need not be at hand.
    """
    candidates = find_sources(data_roots, videos, plan.request.annotations)
    needed = {clip.video_id for clip in plan.pending} if plan.store else videos
    at_hand = {video for video in videos if candidates[video]}
    records = plan.store.header.videos if plan.store else {}
    surveyed = survey(candidates, needed | at_hand, records, options)
    if plan.store:
        for video, standing in judge_sources(plan.store, records, surveyed.source_files).items():
            if standing is Standing.REFUSED:
                surveyed.refuse(video)
    done_and_gone = videos - needed - at_hand
    done = f"; {len(done_and_gone):,} more are done" if done_and_gone else ""
    print(f"Videos: {len(surveyed.choices):,} of {len(needed | at_hand):,} are whole{done}")
    check_rows(plan.request, candidates, surveyed, records, options).require_none()
    return surveyed
