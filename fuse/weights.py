"""Fitting replica and epoch weights by the likelihood of held-out labels."""

import numpy as np

from tapjepa.core.arrays import Doubles, Floats, Ints, Mask
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.labels import FieldName
from tapjepa.core.recipe import FusionSettings
from tapjepa.fuse.balance import starting_balances
from tapjepa.fuse.blocks import in_blocks
from tapjepa.fuse.ensemble import Ensemble, Mixture, Mixtures
from tapjepa.fuse.trials import CrossValidation, Trial

ITERATIONS = 30


class WeightChooser:
    """Fitted weights for the fields in which they win cross-validation.

    `log_p` are the held-out log probabilities under the given weights.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        held_out: Actions,
        settings: FusionSettings,
        trial: Trial,
        log_p: Floats,
    ) -> None:
        self._trial, fields = trial, ensemble.classes.fields
        given, found = ensemble.mixtures(settings), likelihoods(ensemble, held_out)
        ranking = {f: [start] for f, start in starting_balances(settings, ensemble.classes).items()}

        def fit(rows: Mask) -> Mixtures:
            return {
                field: fit_mixture(
                    found[field],
                    rows,
                    given[field],
                    (field not in settings.replica_weights, field not in settings.epoch_weights),
                )
                for field in fields
            }

        def hits(some_log_p: Floats, rows: Ints) -> Doubles:
            return np.vstack(list(trial.hits(some_log_p, rows, ranking).values()), dtype=float)

        def measure(choices: list[Mixtures], rows: Ints) -> Doubles:
            changes = np.empty((len(choices), len(fields), len(rows)))

            def measure_block(block: slice) -> None:
                some = rows[block]
                fused = ensemble.fuse_each(some, choices).reshape(len(choices) * len(some), -1)
                after = hits(ensemble.objective.log_probability(fused), np.tile(some, len(choices)))
                by_choice = after.reshape(len(fields), len(choices), -1).swapaxes(0, 1)
                changes[..., block] = by_choice - hits(log_p[some], some)

            in_blocks(measure_block, len(rows), ensemble.numbers_a_row)
            return changes

        self._validation = CrossValidation(trial, fit, measure)

    def choose(self, without: int) -> Mixtures:
        """The fields whose weights are fitted, by all the folds but one."""
        fitted, rows = self._validation.fitted(without), self._trial.folds != without
        changes = zip(fitted, self._validation.gains(without), strict=True)
        return {
            field: fitted[field]
            for field, change in changes
            if self._trial.best_challenger(field, change[None], rows) is not None
        }


def likelihoods(ensemble: Ensemble, actions: Actions) -> dict[FieldName, Floats]:
    """[replica, epoch, row]: the probability that each member gives to the true class, or 0."""
    shape = (len(ensemble.converged), ensemble.epochs, len(actions))
    found = {field: np.zeros(shape, np.float32) for field in ensemble.classes.fields}
    labels, everyone = actions.labels, np.arange(len(actions))

    def measure_block(block: slice) -> None:
        rows = everyone[block]
        for run, places in ensemble.placed_runs():
            columns = {f: run.classes.columns(f, labels[f][rows]) for f in found}
            for epoch, logits in enumerate(run.by_epoch(rows), start=-len(run.epochs)):
                for field, some in run.classes.by_field(logits).items():
                    p = run.objective.probabilities(field, some)
                    true = p[:, np.arange(len(rows)), columns[field]] * (columns[field] >= 0)
                    found[field][places, epoch, block] = true / p.sum(axis=-1)

    in_blocks(measure_block, len(actions), ensemble.numbers_a_row)
    return {field: np.nan_to_num(values) for field, values in found.items()}


def fit_mixture(likelihood: Floats, rows: Mask, start: Mixture, free: tuple[bool, bool]) -> Mixture:
    """Expectation-maximisation, which keeps weights non-negative and summing to one.

    `free` tells whether the replicas' and the epochs' weights may move. Stopping early leaves
    them near the uniform start wherever the evidence is weak. Rows count alike: weighing them as
    MT5R does would favour a member that knows nothing, since it is never far wrong on rare classes.
    """
    rows = rows & (np.einsum("her,h,e->r", likelihood, *start) > 1e-30)
    if not rows.any():
        return start
    evidence = likelihood[:, :, rows].astype(np.float64)
    replicas, epochs = (weights.astype(np.float64) for weights in start)
    for _ in range(ITERATIONS):
        prior = np.outer(replicas, epochs)
        credit = prior * (evidence / np.tensordot(prior, evidence, 2)).mean(axis=-1)
        replicas = credit.sum(axis=1) if free[0] else replicas
        epochs = credit.sum(axis=0) if free[1] else epochs
    return Mixture(replicas.astype(np.float32), epochs.astype(np.float32))
