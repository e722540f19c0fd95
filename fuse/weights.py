"""Fitting replica and epoch weights by the likelihood of held-out labels."""

import numpy as np
from numpy.typing import NDArray

from tapjepa.core.data.annotations import Actions, Mask
from tapjepa.core.data.classes import Floats, field_labels
from tapjepa.core.recipe import FIELDS, FieldName
from tapjepa.core.scoring.objectives import log_probability
from tapjepa.fuse.ensemble import Ensemble, Mixture, in_blocks
from tapjepa.fuse.stages import look_up, sigmoid_table

ITERATIONS = 30


def likelihoods(ensemble: Ensemble, actions: Actions) -> dict[FieldName, Floats]:
    """[replica, epoch, row]: the probability that each member gives to the true class, or 0."""
    shape = (len(ensemble.sound), ensemble.epochs, len(actions))
    found = {field: np.zeros(shape, np.float32) for field in FIELDS}
    table, everyone = np.exp(log_probability(sigmoid_table())), np.arange(len(actions))
    labels = field_labels(actions.verbs, actions.nouns)

    def measure_block(block: slice) -> None:
        first = 0
        for run in ensemble.runs:
            columns = {f: run.classes.columns(f, labels[f][block]) for f in FIELDS}
            for replica in run.sound_replicas:
                for place, epoch in enumerate(run.epochs, start=-len(run.epochs)):
                    member = look_up(table, run.logits(replica, epoch, everyone[block]))
                    for field, p in run.classes.by_field(member).items():
                        true = p[np.arange(len(p)), columns[field]] * (columns[field] >= 0)
                        found[field][first + replica, place, block] = true / p.sum(axis=1)
            first += run.replicas

    in_blocks(measure_block, len(actions))
    return {field: np.nan_to_num(values) for field, values in found.items()}


def fit_mixture(
    likelihood: Floats,
    worth: NDArray[np.float64],
    rows: Mask,
    start: Mixture,
    free: tuple[bool, bool],
) -> Mixture:
    """Expectation-maximisation, which keeps weights non-negative and summing to one.

    `free` tells whether the replicas' and the epochs' weights may move. Stopping early leaves
    them near the uniform start wherever the evidence is weak.
    """
    rows = rows & (worth > 0) & (np.einsum("her,h,e->r", likelihood, *start) > 1e-30)
    if not rows.any():
        return start
    evidence, worth = likelihood[:, :, rows].astype(np.float64), worth[rows] / worth[rows].sum()
    replicas, epochs = (weights.astype(np.float64) for weights in start)
    for _ in range(ITERATIONS):
        prior = np.outer(replicas, epochs)
        shares = prior * (evidence @ (worth / np.tensordot(prior, evidence, 2)))
        replicas = shares.sum(axis=1) if free[0] else replicas
        epochs = shares.sum(axis=0) if free[1] else epochs
    return Mixture(replicas.astype(np.float32), epochs.astype(np.float32))
