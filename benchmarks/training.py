"""One replica's training time a clip at ViT-G's width, in bf16, against a plain eager trainer."""

import functools

import numpy as np
import torch

from benchmarks.harness import Row, Setup
from benchmarks.plain_trainer import plain_gradients, plain_logits, plain_update
from tapjepa.core.data.classes import Classes
from tapjepa.core.recipe import Recipe, load_recipe
from tapjepa.core.store.layout import Layout
from tapjepa.probe.model import Probe
from tapjepa.probe.step import Engine
from tapjepa.probe.timing import clip_seconds, seconds_of

WIDTH = 1664
CLASSES = Classes.count(*np.divmod(np.arange(3806), 300), 97, 300)


def recipe_of(setup: Setup, name: str, *sets: str) -> Recipe:
    """On a GPU the micro-batch leaves room for 8 replicas, though one is timed."""
    replicas = f"probe.replicas={8 if setup.on_gpu else 1}"
    return load_recipe(name).with_sets(["train.precision=bf16", replicas, *sets])


@functools.cache
def our_seconds(setup: Setup, name: str, *sets: str) -> tuple[float, float]:
    """To train on a clip from its 8-bit record, and to score it."""
    recipe = recipe_of(setup, name, *sets)
    return clip_seconds(recipe, Layout.of(recipe, WIDTH), CLASSES, setup.device, None)


@functools.cache
def plain_seconds(setup: Setup, name: str) -> tuple[float, float]:
    """The same from fp32 tokens on the device, in micro-batches of our size."""
    recipe, device = recipe_of(setup, name), setup.device
    layout = Layout.of(recipe, WIDTH)
    clips = Engine(recipe, layout, CLASSES, device, recipe.probe.replicas, False).micro.clips
    with device:
        probe = Probe(recipe.probe, WIDTH, CLASSES.sizes)
        tokens, labels = torch.randn(clips, layout.tokens, WIDTH), torch.zeros(clips, dtype=int)
    optimiser = torch.optim.AdamW(probe.parameters(), lr=0)
    gradients = seconds_of(lambda: plain_gradients(probe, tokens, labels), device)
    update = seconds_of(lambda: plain_update(probe, optimiser), device)
    with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
        scoring = seconds_of(lambda: plain_logits(probe, tokens), device)
    return gradients / clips + update / recipe.train.batch_clips, scoring / clips


def measure(setup: Setup) -> list[Row]:
    comparisons = [
        ("full", ["full"]),
        ("compact", ["compact"]),
        ("full", ["compact"]),
        ("full", ["compact", "probe.blocks=1"]),
    ]
    rows = []
    for theirs, ours in comparisons:
        baseline, seconds = plain_seconds(setup, theirs)[0], our_seconds(setup, *ours)[0]
        rows.append(
            {
                "baseline's tokens": theirs,
                "ours": ", ".join(ours),
                "baseline, ms": 1000 * baseline,
                "ours, ms": 1000 * seconds,
                "baseline / ours": round(baseline / seconds, 2),
            }
        )
    return rows
