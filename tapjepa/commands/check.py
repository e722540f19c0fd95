"""Naming a job's problems, and its cost, before it starts."""

import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tapjepa.commands.job_cost import JobCost
from tapjepa.core.errors import TapJepaError
from tapjepa.core.store.editing import judge_sources
from tapjepa.core.store.lineage import Standing
from tapjepa.core.store.request import Request
from tapjepa.core.system.console import format_bytes
from tapjepa.extract.decoding import decode_clips
from tapjepa.extract.options import Options
from tapjepa.extract.plan import Plan, Room, encoder_width
from tapjepa.extract.survey import Survey, survey
from tapjepa.extract.video.clips import Clip
from tapjepa.extract.video.sources import find_sources

SAMPLE_CLIPS = 16


class Machine(NamedTuple):
    """What a job is planned for. A disk that is not given is the work folder's."""

    tflops: float
    disk_gb: float | None = None
    gpu_gb: float | None = None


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
    plan = Plan.of(root, request, encoder_width(request.recipe.backbone), room)
    cost = JobCost.of(plan)
    print(plan.summary(), *_cost_lines(cost, machine), sep="\n", flush=True)
    videos = request.annotations.video_ids - request.skipped_videos
    if unlisted := len(videos - request.annotations.videos.keys()):
        print(f"Videos whose length is not listed, so a cut copy would go unnoticed: {unlisted:,}")
    found = Survey({}, [])
    if data_roots:
        found = _survey(plan, data_roots, videos, options)
    if timed:
        print(_extraction_estimate(plan, found, options), flush=True)
        print(_training_estimate(cost, options))
    try:
        plan.require_room(beside=cost.run_bytes)
    except TapJepaError as error:
        # Planning from the annotations alone often happens on another machine than the run.
        if data_roots and not plan.room.holds(len(plan.pending), plan.layout):
            raise
        print(error)
    found.require_no_failures()


def _survey(plan: Plan, data_roots: list[Path], videos: set[str], options: Options) -> Survey:
    """A video whose clips are all stored need not be at hand."""
    candidates = find_sources(data_roots, videos, plan.request.annotations)
    needed = {clip.video_id for clip in plan.pending} if plan.store else videos
    at_hand = {video for video in videos if candidates[video]}
    records = plan.store.header.videos if plan.store else {}
    found = survey(candidates, needed | at_hand, records, options)
    if plan.store:
        for video, standing in judge_sources(plan.store, records, found.origins).items():
            if standing is Standing.REFUSED:
                found.refuse(video)
    done = (
        f"; {len(videos - needed - at_hand):,} more are done" if videos - needed - at_hand else ""
    )
    print(f"Videos: {len(found.choices):,} of {len(needed | at_hand):,} are whole{done}")
    return found


def _cost_lines(cost: JobCost, machine: Machine) -> list[str]:
    recipe, rate = cost.shape.recipe, machine.tflops * 1e12
    replicas, budget = recipe.probe.replicas, cost.budget
    jobs = {"extraction": cost.extraction_flops, "training": cost.training_flops}
    lines = [
        "Counted FLOPs: " + ", ".join(f"{name} {_flops(flops)}" for name, flops in jobs.items()),
        f"On one GPU at an assumed {machine.tflops:g} TFLOP/s (--tflops): "
        + ", ".join(f"{name} {_hours(flops / rate)}" for name, flops in jobs.items()),
        f"GPU memory: extraction {format_bytes(cost.extraction_bytes)}; training "
        f"{format_bytes(budget.least_bytes(1))} for one replica, and "
        f"{format_bytes(budget.least_bytes(replicas))} for all {replicas} at once",
        f"Disk for each run: {format_bytes(cost.run_bytes)}, of which "
        f"{format_bytes(cost.state_bytes)} only while it trains",
    ]
    if recipe.probe.module:
        lines.append("The figures for training are for the attentive probe, not for probe.module.")
    if machine.gpu_gb is not None:
        lines.append(_fit_on_gpu(cost, round(machine.gpu_gb * 1e9)))
    return lines


def _fit_on_gpu(cost: JobCost, device_bytes: int) -> str:
    card = f"On a GPU of {format_bytes(device_bytes)}"
    if cost.extraction_bytes > device_bytes:
        return f"{card} extraction does not fit. Lower clip.resolution, or take a smaller backbone."
    try:
        turns = cost.budget.turns(list(range(cost.shape.recipe.probe.replicas)), device_bytes)
    except TapJepaError as error:
        return f"{card} training does not fit. {error}"
    return f"{card} it all fits, with the replicas trained in {len(turns)} turn(s)."


def _extraction_estimate(plan: Plan, found: Survey, options: Options) -> str:
    from tapjepa.extract.backbone.model import Backbone
    from tapjepa.extract.backbone.timing import clips_per_second
    from tapjepa.extract.backbone.tokenizer import Tokenizer

    recipe = plan.request.recipe
    backbone = Backbone.open(recipe.backbone, options.device, options.compiled)
    rate = clips_per_second(Tokenizer(backbone, plan.layout, recipe.window), batches=2)
    measured = f"backbone {rate:.3g} clips/s on {backbone.device} in {backbone.precision}"

    clips = [clip for clip in plan.pending if clip.video_id in found.choices]
    clips = sorted(clips, key=lambda clip: (clip.video_id, clip.start_ns))[len(clips) // 2 :]
    results = decode_clips(recipe, clips[:SAMPLE_CLIPS], found, replace(options, workers=1))
    started = time.perf_counter()
    if decoded := sum(isinstance(result, Clip) for result in results):
        decoding = decoded / (time.perf_counter() - started) * options.worker_count
        measured += f", decoding {decoding:.3g} clips/s on {options.worker_count} workers"
        rate = min(rate, decoding)
    return f"Extraction: an estimated {_hours(len(plan.pending) / rate)} on one device ({measured})"


def _training_estimate(cost: JobCost, options: Options) -> str:
    from tapjepa.core.nn.devices import choose_device
    from tapjepa.probe.cost import ProbeShape
    from tapjepa.probe.runner import ProbeRunner
    from tapjepa.probe.timing import clip_seconds

    shape = ProbeShape(cost.recipe, cost.shape.stored, cost.shape.classes)
    runner = ProbeRunner(shape, choose_device(options.device))
    training, scoring = clip_seconds(runner, options.compiled)
    replicas = cost.recipe.probe.replicas
    seconds = replicas * (cost.trained_clips * training + cost.scored_clips * scoring)
    measured = f"{1 / (training * replicas):.3g} clips/s in {runner.precision}"
    return f"Training: an estimated {_hours(seconds)} on one device ({measured})"


def _flops(count: float) -> str:
    for unit, size in (("EFLOP", 1e18), ("PFLOP", 1e15), ("TFLOP", 1e12)):
        if count >= size:
            return f"{count / size:,.3g} {unit}"
    return f"{count / 1e9:,.3g} GFLOP"


def _hours(seconds: float) -> str:
    return f"{seconds / 3600:,.{1 if seconds > 3600 else 3}f} hours"
