"""Fitting the few numbers of fusion on held-out videos, and scoring those videos out of fold."""

from dataclasses import dataclass
from itertools import product

import numpy as np

from tapjepa.core.data.annotations import Actions, Mask
from tapjepa.core.data.classes import Floats
from tapjepa.core.recipe import FIELDS, FieldName, FusionSettings
from tapjepa.fuse.balance import UNTUNED, Balance, Balances, final_scores, given_balances
from tapjepa.fuse.ensemble import Ensemble, Mixture, Mixtures
from tapjepa.fuse.trials import FOLDS, Trial
from tapjepa.fuse.weights import fit_mixture, likelihoods

POWERS = (0.0, 0.25, 0.5, 0.75, 1.0, 1.25, 1.5)
MIXES = (0.0, 0.25, 0.5, 0.75)
"""A power of 0 with a mix of 0 ranks as the paper does."""


@dataclass(frozen=True)
class Fit:
    settings: FusionSettings
    """They leave nothing to fit."""
    paper: Floats
    """The held-out scores of equations 1 and 2 with the given weights."""
    out_of_fold: Floats
    """The held-out scores to rank by. No row's were fitted on its own video."""


def fit_fusion(ensemble: Ensemble, held_out: Actions, settings: FusionSettings) -> Fit:
    classes = ensemble.classes
    paper = ensemble.fuse(np.arange(len(held_out)), ensemble.mixtures(settings))
    start = given_balances(settings)
    if start is None or not len(held_out):
        return Fit(_filled(settings, {}, start), paper, final_scores(paper, classes, start))

    trial = Trial.of(held_out, classes)
    everyone = np.ones(len(held_out), bool)
    mixtures: Mixtures = {}
    fused = paper
    if settings.fit_weights and trial.folds.max() == FOLDS - 1:
        mixtures, fused = _fit_weights(ensemble, held_out, settings, trial, paper, start)

    candidates = {field: _candidates(field, settings, start[field]) for field in FIELDS}
    hits = trial.hits(fused, candidates)

    def best(rows: Mask) -> Balances:
        return {f: candidates[f][trial.best(f, hits[f], rows)] for f in FIELDS}

    out_of_fold = np.empty_like(fused)
    for fold in np.unique(trial.folds):
        inside = trial.folds == fold
        out_of_fold[inside] = final_scores(fused[inside], classes, best(~inside))
    return Fit(_filled(settings, mixtures, best(everyone)), paper, out_of_fold)


def _candidates(field: FieldName, settings: FusionSettings, start: Balance) -> list[Balance]:
    """The starting point, and then the others by their distance from it, which settles ties."""
    powers = (start.power,) if field in settings.prior_power else POWERS
    mixes = MIXES if UNTUNED[field].mix and settings.action_mix is None else (start.mix,)
    grid = [Balance(power, mix) for power, mix in product(powers, mixes)]
    return sorted(
        grid, key=lambda other: abs(other.power - start.power) + abs(other.mix - start.mix)
    )


def _fit_weights(
    ensemble: Ensemble,
    held_out: Actions,
    settings: FusionSettings,
    trial: Trial,
    paper: Floats,
    start: Balances,
) -> tuple[Mixtures, Floats]:
    """Fitted weights where cross-validation favours them, and the out-of-fold fused scores."""
    given, classes = ensemble.mixtures(settings), ensemble.classes
    found = likelihoods(ensemble, held_out)

    def fit(field: FieldName, rows: Mask) -> Mixture:
        free = (field not in settings.replica_weights, field not in settings.epoch_weights)
        return fit_mixture(found[field], trial.worth[field], rows, given[field], free)

    folds = [trial.folds == fold for fold in range(FOLDS)]
    fused = np.empty_like(paper)
    for inside in folds:
        fused[inside] = ensemble.fuse(np.flatnonzero(inside), {f: fit(f, ~inside) for f in FIELDS})

    ranking = {field: [start[field]] for field in FIELDS}
    before, after = trial.hits(paper, ranking), trial.hits(fused, ranking)
    mixtures, everyone = {}, np.ones(len(held_out), bool)
    for field in FIELDS:
        hits = np.concatenate([before[field], after[field]])
        if trial.best(field, hits, everyone):
            mixtures[field] = fit(field, everyone)
        for inside in folds:
            if not trial.best(field, hits, ~inside):
                classes.by_field(fused)[field][inside] = classes.by_field(paper)[field][inside]
    return mixtures, fused


def _filled(
    settings: FusionSettings, fitted: Mixtures, balances: Balances | None
) -> FusionSettings:
    """Uniform weights stay unstated, so that the settings suit a run of any size."""
    values = settings.model_dump()
    values["fit_weights"] = False
    for field, mixture in fitted.items():
        values["replica_weights"][field] = mixture.replicas.tolist()
        values["epoch_weights"][field] = mixture.epochs.tolist()
    if balances:
        values["prior_power"] = {field: balances[field].power for field in FIELDS}
        values["action_mix"] = balances["action"].mix
    return FusionSettings.model_validate(values)
