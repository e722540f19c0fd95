"""What cheaper tokens cost in accuracy, by `pilot`. The datasets stand in for EK-100."""

import numpy as np

from benchmarks.harness import Row, Setup
from benchmarks.study_data import VIT_L, Dataset, gtea, suturing
from tapjepa.commands.pilot import COLUMNS, signed
from tapjepa.core.recipe_files import load_recipe
from tapjepa.core.store.request import Request
from tapjepa.extract.options import Options
from tapjepa.pilot.trial import Trial, arms_around, sample_of

LIGHT = load_recipe("light").updated(VIT_L | {"clip.resolution": 96, "train.holdout": 0})
NO_PREDICTOR = {"backbone.predictor": False}
OTHER_ARMS = [
    {"cache.bits": 8},
    {"cache.bits": 8, "backbone.depth": 0.75},
    {"cache.bits": 8, "cache.max_tokens": 24},
    {"cache.bits": 1, "backbone.depth": 0.67, "clip.resolution": 64} | NO_PREDICTOR,
    {"cache.bits": 1, "backbone.depth": 0.75, "clip.resolution": 64} | NO_PREDICTOR,
]
"""Beside the pilot's own: `full`, with an inner block too; `compact`; and 64 px without int8."""


def study(setup: Setup, dataset: Dataset) -> list[Row]:
    request = Request(LIGHT, dataset.annotations)
    arms = arms_around(LIGHT) + [LIGHT.updated(settings) for settings in OTHER_ARMS]
    sample = sample_of(request, len(dataset.annotations.split("train")))
    whole = Trial.run(request, arms, sample, [dataset.videos], Options(setup.device_name))
    is_reserved = np.isin(whole.actions.participant_ids, dataset.reserved)
    subsets = {"for choosing": ~is_reserved, "reserved": is_reserved, "all": is_reserved | True}
    rows = []
    for subset, mask in subsets.items():
        trial = whole.take(np.flatnonzero(mask))
        for arm, outcomes in zip(arms, trial.arms, strict=True):
            figures, change = trial.figures(outcomes), trial.figures(outcomes, trial.arms[0])
            rows.append(
                {"data": dataset.name, "videos": subset, "clips": len(trial.actions)}
                | {name: arm.flat()[key] for key, name in COLUMNS.items()}
                | {"max_tokens": arm.cache.max_tokens, "top-1": round(figures.top1.value, 1)}
                | {"change": signed(change.top1, 1), "log-loss": round(figures.log_loss.value, 2)}
                | {"its change": signed(change.log_loss, 2)}
            )
    return rows


def measure(setup: Setup) -> list[Row]:
    return [row for dataset in (suturing(setup), gtea(setup)) for row in study(setup, dataset)]
