"""One replica's training time a clip at ViT-G's width, against a plain eager trainer."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from statistics import median

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Row, Setup, in_turn, ratio_range
from benchmarks.plain_trainer import plain_gradients, plain_update
from tapjepa.core.data.labels import Classes, LabelSpace
from tapjepa.core.recipe_files import load_recipe
from tapjepa.core.store.layout import Layout
from tapjepa.probe.models.attentive import AttentiveProbe
from tapjepa.probe.models.build_and_run import ProbeRunner
from tapjepa.probe.models.shape import ProbeShape
from tapjepa.probe.training.replica import Replica
from tapjepa.probe.training.step import Stepper
from tapjepa.probe.training.timing import random_batch, seconds_of

WIDTH = 1664
CLASSES = Classes.count(
    LabelSpace({"verb": [""] * 97, "noun": [""] * 300}),
    dict(zip(("verb", "noun"), np.divmod(np.arange(3806), 300), strict=True)),
)


def runner_of(setup: Setup, name: str) -> ProbeRunner:
    """On a GPU the micro-batch leaves room for 8 replicas, though one is timed."""
    recipe = load_recipe(name).updated({"probe.replicas": 8 if setup.on_gpu else 1})
    return ProbeRunner(ProbeShape(recipe, Layout.of(recipe, WIDTH), CLASSES), setup.device)


def stepper_of(runner: ProbeRunner) -> Stepper:
    recipe = runner.shape.recipe
    turns = runner.budget(128).turns(list(range(recipe.probe.replicas)), runner.device_bytes)
    return Stepper(runner, len(turns[0]), 128)


def per_clip(step: Callable[[], object], update: Callable[[], object], clips: int, device) -> float:
    """The time of a clip's gradients, and 1/128 of an update. `step` includes a whole update."""
    whole, updating = seconds_of(step, device, 1), seconds_of(update, device, 1)
    return (whole - updating) / clips + updating / 128


def our_timer(setup: Setup, name: str) -> Callable[[], float]:
    """From a clip's stored record."""
    runner = runner_of(setup, name)
    stepper, replica = stepper_of(runner), Replica(0, runner)
    batch = random_batch(runner.shape, stepper.micro.clips, setup.device)
    step, update = partial(stepper.step, [replica], batch, 0.0), partial(replica.update, 0.0)
    (step if setup.on_gpu else update)()
    return partial(per_clip, step, update, stepper.micro.clips, setup.device)


def plain_inputs(runner: ProbeRunner, clips: int, device: torch.device) -> tuple:
    shape = runner.shape
    with device:
        probe = AttentiveProbe(shape.recipe.probe, WIDTH, shape.sizes)
        return probe, torch.randn(clips, shape.stored.tokens, WIDTH), torch.zeros(clips, dtype=int)


def plain_timer(setup: Setup, name: str, checkpoints: bool) -> Callable[[], float]:
    """From fp32 tokens on the device, in micro-batches of our size and in our precision."""
    runner = runner_of(setup, name)
    clips = stepper_of(runner).micro.clips
    probe, tokens, labels = plain_inputs(runner, clips, setup.device)
    update = partial(plain_update, probe, torch.optim.AdamW(probe.parameters(), lr=0))

    def step(length: int | None = None) -> None:
        plain_gradients(probe, tokens[:, :length], labels, checkpoints, runner.autocast)
        update()

    step(None if setup.on_gpu else 8)
    return partial(per_clip, step, update, clips, setup.device)


def plain_flops(setup: Setup, name: str, checkpoints: bool) -> float:
    """The baseline's counted FLOPs to train on a clip."""
    runner = runner_of(setup, name)
    # The counter knows no fused attention kernel of the CPU's.
    with FakeTensorMode(), sdpa_kernel(SDPBackend.MATH):
        probe, tokens, labels = plain_inputs(runner, 1, torch.device("cpu"))
        with FlopCounterMode(display=False) as counter:
            plain_gradients(probe, tokens, labels, checkpoints, nullcontext)
    return counter.get_total_flops()


def measure(setup: Setup) -> list[Row]:
    rows, baselines = [], {"checkpointed, as Meta's": True, "not checkpointed": False}
    for name in ("light", "compact", "full"):
        shape = runner_of(setup, name).shape
        kinds = {k: v for k, v in baselines.items() if shape.recipe.probe.blocks > 1 or not v}
        timers = {
            kind: plain_timer(setup, name, checkpoints) for kind, checkpoints in kinds.items()
        }
        is_slow = name == "full" and not setup.on_gpu
        times = in_turn(timers | {"ours": our_timer(setup, name)}, repeats=2 if is_slow else 3)
        rows += [
            {
                "recipe": f"`{name}`, {runner_of(setup, name).precision}",
                "baseline": kind,
                "baseline, ms": 1000 * median(times[kind]),
                "ours, ms": 1000 * median(times["ours"]),
                "baseline / ours": ratio_range(times[kind], times["ours"]),
                "the same in counted FLOPs": round(
                    plain_flops(setup, name, checkpoints) / shape.training_flops, 2
                ),
            }
            for kind, checkpoints in kinds.items()
        ]
    return rows
