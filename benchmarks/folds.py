"""Stores of the studies' datasets, and cross-validated runs on them."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import Setup
from benchmarks.study_data import VIT_L, Dataset
from tapjepa.commands.compare.runs import compare
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.recipe_files import load_recipe
from tapjepa.core.scoring.metrics import Figure, accuracy_figure
from tapjepa.core.store.request import Request
from tapjepa.core.store.work import Work
from tapjepa.extract.options import Options
from tapjepa.extract.run import extract
from tapjepa.fuse.results import Results
from tapjepa.probe.training import run as training

SEEDS = 3


def extracted(setup: Setup, dataset: Dataset, recipe: str, *sets: str) -> Work:
    """The real ViT-L's tokens, at 8 frames and 96 px."""
    root = setup.scratch / dataset.name / "+".join([recipe, *sets])
    settings = load_recipe(recipe).updated(VIT_L | {"clip.resolution": 96}).with_sets(sets)
    extract(
        root, Request(settings, dataset.annotations), [dataset.videos], Options(setup.device_name)
    )
    return Work.open(root)


def cross_validated(
    setup: Setup,
    work: Work,
    folds: int,
    recipe: str,
    *sets: str,
    by: str = "run",
    fusion_sets: Sequence[str] = (),
) -> list[Results]:
    """The pooled results of a run, or of each of its replicas, on the actions that have a clip."""
    name = "+".join([recipe, *(setting.partition(".")[2] for setting in sets)])[:100]
    options = training.Options(setup.device_name, recipe=recipe)
    training.train_probes(work, name, [f"train.folds={folds}", *sets], options)
    entries = compare(Path(work.root), [name], fusion_sets, by, "holdout", baseline=False).entries
    return [
        e.results.take(np.flatnonzero(e.results.actions.start_ns >= SECOND_NS)) for e in entries
    ]


def top1(
    seeds: list[Results], minus: list[Results] | None = None, only: list[str] | None = None
) -> Figure:
    """The mean over seeds, or its paired change; for all participants, or only some."""
    actions = seeds[0].actions
    hits = np.mean([some.hits("top1")["action"] for some in seeds], axis=0)
    if minus:
        hits -= np.mean([some.hits("top1")["action"] for some in minus], axis=0)
    rows = np.flatnonzero(np.isin(actions.participant_ids, only or actions.participant_ids))
    return accuracy_figure(hits[rows], actions.take(rows).video_ids)
