"""The hours, memory and disk that `check` reports."""

import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from tapjepa.commands.job_cost import JobCost
from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.console import format_bytes
from tapjepa.extract.decoding import decode_clips
from tapjepa.extract.options import Options
from tapjepa.extract.plan import Plan
from tapjepa.extract.survey import Survey
from tapjepa.extract.video.clips import Clip

SAMPLE_CLIPS = 16


class Machine(NamedTuple):
    """What a job is planned for. A disk that is not given is the work folder's."""

    tflops: float
    disk_gb: float | None = None
    gpu_gb: float | None = None


def cost_lines(cost: JobCost, machine: Machine) -> list[str]:
    """The hours, memory and disk of a job, without running any of it."""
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


def timed_lines(
    plan: Plan, cost: JobCost, machine: Machine, found: Survey, options: Options
) -> Iterator[str]:
    """The hours of each stage, from a few clips that are timed on this machine."""
    yield _extraction_estimate(plan, found, options)
    yield _training_estimate(cost, options)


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
