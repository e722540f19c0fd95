"""Naming a run's problems, and its cost, before it starts."""

import time
from dataclasses import replace

from tapjepa.core.errors import TapJepaError
from tapjepa.core.store.work import Work
from tapjepa.extract.plan import Plan, encoder_width
from tapjepa.extract.run import Options, decode_clips
from tapjepa.extract.survey import Survey, require_no_failures, survey

SAMPLE_CLIPS = 16


def check(work: Work, options: Options, timed: bool) -> None:
    plan = Plan.of(work, encoder_width(work.recipe.backbone))
    print(plan.summary(), flush=True)
    found = Survey({}, [])
    if work.data_roots:
        videos = work.annotations.video_ids - work.skipped_videos
        found = survey(work, videos, options.worker_count, options.timeout_seconds)
        print(f"Videos: {len(found.sources):,} of {len(videos):,} are whole")
    if timed:
        print(_extraction_estimate(plan, found, options), flush=True)
        print(_training_estimate(plan, options))
    try:
        plan.require_room()
    except TapJepaError as error:
        # Planning from the annotations alone often happens on another machine than the run.
        if work.data_roots:
            raise
        print(error)
    require_no_failures(found.failures)


def _extraction_estimate(plan: Plan, found: Survey, options: Options) -> str:
    from tapjepa.extract.backbone.model import Backbone
    from tapjepa.extract.backbone.timing import clips_per_second

    backbone = Backbone.open(plan.work.recipe.backbone, options.device, options.compiled)
    rate = clips_per_second(backbone, plan.layout, batches=2)
    measured = f"backbone {rate:.3g} clips/s on {backbone.device}"

    views = [view for view in plan.pending if view.video_id in found.sources]
    views = sorted(views, key=lambda view: (view.video_id, view.start_ns))[len(views) // 2 :]
    clips = decode_clips(plan.work, views[:SAMPLE_CLIPS], found, replace(options, workers=1))
    started = time.perf_counter()
    if decoded := sum(1 for _ in clips):
        decoding = decoded / (time.perf_counter() - started) * options.worker_count
        measured += f", decoding {decoding:.3g} clips/s on {options.worker_count} workers"
        rate = min(rate, decoding)
    return f"Extraction: an estimated {_hours(len(plan.pending) / rate)} on one device ({measured})"


def _training_estimate(plan: Plan, options: Options) -> str:
    from tapjepa.core.nn.devices import choose_device
    from tapjepa.probe.schedule import describe_run
    from tapjepa.probe.timing import clip_seconds

    recipe, annotations = plan.work.recipe, plan.work.annotations
    run = describe_run(plan.work, "estimate", recipe)
    device = choose_device(options.device)
    training, scoring = clip_seconds(recipe, plan.layout, run.classes, device, options.compiled)
    trained = int(run.classes.counts["verb"].sum())
    scored = len(run.holdout_rows) + len(annotations.split("test"))
    seconds = recipe.train.epochs * recipe.probe.replicas * (trained * training + scored * scoring)
    rate = 1 / (training * recipe.probe.replicas)
    return f"Training: an estimated {_hours(seconds)} on one device ({rate:.3g} clips/s)"


def _hours(seconds: float) -> str:
    return f"{seconds / 3600:,.{1 if seconds > 3600 else 3}f} hours"
