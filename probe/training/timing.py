"""Timing replicas on random tokens, for estimates and benchmarks."""

import time
from collections.abc import Callable

import numpy as np
import torch

from tapjepa.core.data.windows import EVALUATION, ClipId
from tapjepa.core.nn.codec import encode
from tapjepa.probe.models.build_and_run import ProbeRunner
from tapjepa.probe.models.shape import ProbeShape
from tapjepa.probe.training.replica import Replica
from tapjepa.probe.training.schedule import tokens_to_keep
from tapjepa.probe.training.step import Batch, Stepper


def seconds_of(action: Callable[[], object], device: torch.device, repeats: int = 2) -> float:
    """The time of the quickest of several calls. The first call may include compiling."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def random_batch(shape: ProbeShape, clips: int, device: torch.device) -> Batch:
    """Copies of one clip of noise, labelled with each field's first class."""
    layout, classes = shape.stored, shape.classes
    record = encode(torch.randn(1, layout.tokens, layout.width, device=device), layout)
    targets = np.zeros((clips, len(shape.sizes)), np.int64)
    targets[:, : len(classes.sizes)] = [span.start for span in classes.spans.values()]
    kept = tokens_to_keep(shape, [ClipId(EVALUATION, 0, "noise", "noise", 0)] * clips, 1)
    return Batch(record.repeat(clips, 1), targets, kept, clips)


def clip_seconds(
    runner: ProbeRunner, compiled: bool | None, repeats: int = 2
) -> tuple[float, float]:
    """The seconds that one replica takes to train on a clip, and to score a clip.

    The training time includes the clip's share of the optimiser's update.
    """
    recipe, device = runner.shape.recipe, runner.device
    batch_clips, replicas = recipe.train.batch_size, list(range(recipe.probe.replicas))
    first_turn = runner.budget(batch_clips).turns(replicas, runner.device_bytes)[0]
    stepper = Stepper(runner, len(first_turn), batch_clips, compiled)
    # Replicas that share their attention are cheaper together than apart.
    timed = [Replica(n, runner) for n in first_turn[: None if runner.shape.shares_attention else 1]]
    clips, probes = stepper.micro.clips, [replica.probe for replica in timed]
    batch = random_batch(runner.shape, clips, device)

    step = seconds_of(lambda: stepper.step(timed, batch, 0.0), device, repeats) / len(timed)
    update = min(seconds_of(lambda: timed[0].update(0.0), device, repeats), step)
    scoring = seconds_of(lambda: runner.score(probes, batch.records, clips), device, repeats)
    return (step - update) / clips + update / batch_clips, scoring / len(timed) / clips
