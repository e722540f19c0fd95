"""Timing one replica on random tokens, for estimates and benchmarks."""

import time
from collections.abc import Callable

import numpy as np
import torch

from tapjepa.core.data.classes import Classes
from tapjepa.core.data.windows import View
from tapjepa.core.nn.codec import encode
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.layout import Layout
from tapjepa.probe.replica import Replica
from tapjepa.probe.step import Engine


def seconds_of(action: Callable[[], object], device: torch.device, repeats: int = 2) -> float:
    """The least time of some calls. The first may include compiling."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        action()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - started)
    return min(times)


def clip_seconds(
    recipe: Recipe, layout: Layout, classes: Classes, device: torch.device, compiled: bool | None
) -> tuple[float, float]:
    """What one replica takes to train on a clip, with its share of the update, and to score one."""
    engine = Engine(recipe, layout, classes, device, recipe.probe.replicas, compiled)
    replica = Replica(0, recipe, layout.width, classes, device)
    clips = engine.micro.clips
    records = encode(torch.randn(1, layout.tokens, layout.width, device=device), layout)
    records = records.repeat(clips, 1)
    columns = np.tile(list(classes.offsets.values()), (clips, 1))
    kept = engine.tokens_to_keep([View("train", 0, 0, "noise", "noise", 0)] * clips, 1)

    step = seconds_of(lambda: engine.step([replica], records, columns, kept, clips, 0.0), device)
    update = min(seconds_of(lambda: replica.update(0.0), device), step)
    scoring = seconds_of(lambda: engine.score([replica.probe], records), device)
    return (step - update) / clips + update / recipe.train.batch_clips, scoring / clips
