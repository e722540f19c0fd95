"""The hours, memory and disk that `check` reports."""

import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tapjepa.commands.check.job_cost import JobCost, Rates, Stage
from tapjepa.core.data.windows import format_seconds
from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.console import format_bytes
from tapjepa.extract.clips_to_store import decode_clips
from tapjepa.extract.options import Options
from tapjepa.extract.plan import Plan, clip_bytes
from tapjepa.extract.survey import Survey
from tapjepa.extract.video.clips import Clip
lazy from tapjepa.core.nn.devices import choose_device
lazy from tapjepa.extract.backbone.model import Backbone
lazy from tapjepa.extract.backbone.precision import describe_arithmetic
lazy from tapjepa.extract.backbone.tokenizer import Tokenizer, clips_per_second
lazy from tapjepa.probe.models.build_and_run import ProbeRunner
lazy from tapjepa.probe.models.shape import ProbeShape
lazy from tapjepa.probe.training.timing import clip_seconds

SAMPLE_CLIPS = 16


class Machine(NamedTuple):
    """The machine that a job is planned for. Without `disk_gb`, the work folder's disk counts."""

    rates: Rates
    disk_gb: float | None = None
    gpu_gb: float | None = None


def cost_lines(cost: JobCost, machine: Machine) -> list[str]:
    """The hours, memory and disk of a job, without running any of it."""
    recipe, rates = cost.shape.recipe, machine.rates
    replicas, budget = recipe.probe.replicas, cost.budget
    stages = {"extraction": cost.extraction_flops, "training": cost.training_flops}
    lines = [
        "Counted FLOPs: " + ", ".join(f"{name} {format_flops(n)}" for name, n in stages.items()),
        f"Extraction decodes {_format_hours(cost.decoded_seconds)} of video, and training reads "
        f"{format_bytes(cost.read_bytes)}",
        f"Assumed: {describe_rates(rates)}",
        _stage_line("Extraction", cost.extraction(rates)),
        _stage_line("Training", cost.training(rates, _turns(cost, machine))),
        f"GPU memory: extraction {format_bytes(cost.extraction_bytes)}; training "
        f"{format_bytes(budget.least_bytes(1))} for one replica, and "
        f"{format_bytes(budget.least_bytes(replicas))} for all {replicas} at once",
        f"Disk for each run: {format_bytes(cost.kept_bytes)}, and "
        f"{format_bytes(cost.state_bytes)} more while it trains",
    ]
    if recipe.scan and cost.scan_clips:
        share = cost.scan_clips / cost.extracted_clips
        lines.append(
            f"The scan, with a clip every {format_seconds(recipe.scan.number)} s, is "
            f"{cost.scan_clips:,} of the clips to extract: {share:.0%}, "
            f"{format_flops(share * cost.extraction_flops)} and "
            f"{format_bytes(cost.scan_clips * clip_bytes(cost.shape.stored))}"
        )
    if recipe.probe.module:
        lines.append("The figures for training are for the attentive probe, not for probe.module.")
    if machine.gpu_gb is not None:
        lines.append(_fit_on_gpu(cost, round(machine.gpu_gb * 1e9)))
    return lines


def describe_rates(rates: Rates) -> str:
    """The rates behind the hours, each with the flag of `check` that changes it."""
    return (
        f"one GPU at {rates.tflops:g} TFLOP/s (--tflops); {rates.cores} cores (--cores) that each "
        f"decode {rates.decoding_speed:g} s of video a second (--decoding-speed); a disk at "
        f"{rates.disk_gbps:g} GB/s (--disk-gbps); {format_bytes(rates.memory_bytes)} of memory"
    )


def _stage_line(name: str, stage: Stage) -> str:
    slowest = max(stage, key=stage.__getitem__)
    parts = ", ".join(f"{part} {_format_hours(seconds)}" for part, seconds in stage.items())
    return f"{name} takes {_format_hours(stage[slowest])}, limited by {slowest} ({parts})"


def _turns(cost: JobCost, machine: Machine) -> int:
    """How often the store is read for all the replicas to train. Once, if no card is named."""
    if machine.gpu_gb is not None:
        with suppress(TapJepaError):
            replicas = list(range(cost.recipe.probe.replicas))
            return len(cost.budget.turns(replicas, round(machine.gpu_gb * 1e9)))
    return 1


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
    plan: Plan, cost: JobCost, machine: Machine, surveyed: Survey, options: Options
) -> Iterator[str]:
    """The hours of each stage, from a few clips that are timed on this machine."""
    measured, seconds = _timed_extraction(plan, surveyed, options)
    yield f"Timed here: {measured}"
    yield _stage_line("So extraction", cost.extraction(machine.rates) | seconds)
    measured, seconds = _timed_training(cost, options)
    yield f"Timed here: {measured}"
    yield _stage_line("So training", cost.training(machine.rates, _turns(cost, machine)) | seconds)


def _timed_extraction(plan: Plan, surveyed: Survey, options: Options) -> tuple[str, Stage]:
    recipe = plan.request.recipe
    backbone = Backbone.open(recipe.backbone, options.device, options.compiled)
    rate = clips_per_second(Tokenizer(backbone, plan.layout, recipe.window), batches=2)
    arithmetic = describe_arithmetic(recipe.backbone, backbone.device)
    measured = f"the backbone gives {rate:.3g} clips/s on {arithmetic}"
    stage = {"the backbone": len(plan.pending) / rate}

    clips = [clip for clip in plan.pending if clip.video_id in surveyed.choices]
    clips = sorted(clips, key=lambda clip: (clip.video_id, clip.start_ns))[len(clips) // 2 :]
    results = decode_clips(recipe, clips[:SAMPLE_CLIPS], surveyed, replace(options, workers=1))
    started = time.perf_counter()
    if decoded := sum(isinstance(result, Clip) for result in results):
        decoding = decoded / (time.perf_counter() - started) * options.worker_count
        measured += f", and decoding {decoding:.3g} on {options.worker_count} workers"
        stage["decoding"] = len(plan.pending) / decoding
    return measured, stage


def _timed_training(cost: JobCost, options: Options) -> tuple[str, Stage]:
    shape = ProbeShape(cost.recipe, cost.shape.stored, cost.shape.classes)
    runner = ProbeRunner(shape, choose_device(options.device))
    training, scoring = clip_seconds(runner, options.compiled)
    replicas = cost.recipe.probe.replicas
    seconds = replicas * (cost.trained_clips * training + cost.scored_clips * scoring)
    measured = f"the probes train on {1 / (training * replicas):.3g} clips/s in {runner.precision}"
    return measured, {"the probes": seconds}


def format_flops(count: float) -> str:
    """A number of FLOPs for a message, as in "2.57 EFLOP"."""
    for unit, size in (("EFLOP", 1e18), ("PFLOP", 1e15), ("TFLOP", 1e12)):
        if count >= size:
            return f"{count / size:,.3g} {unit}"
    return f"{count / 1e9:,.3g} GFLOP"


def _format_hours(seconds: float) -> str:
    """A time for a message, as in "11.5 hours"."""
    return f"{seconds / 3600:,.{1 if seconds > 3600 else 3}f} hours"
