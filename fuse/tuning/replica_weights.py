"""Fitting the replicas' weights by the likelihood of held-out labels."""

from functools import cached_property

import numpy as np

from tapjepa.core.arrays import Doubles, Floats, Ints, Mask
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.labels import FieldName
from tapjepa.core.recipe import FusionSettings
from tapjepa.fuse.balance import starting_balances
from tapjepa.fuse.blocks import in_blocks
from tapjepa.fuse.ensemble import LEAST_MASS, Ensemble, Mixtures
from tapjepa.fuse.tuning.held_out_folds import CrossValidation, HeldOutFolds

ITERATIONS = 30


class WeightChooser:
    """Fits the replicas' weights, and keeps them for the fields where they win.

    To win, the weights must make the labels likelier, which is quick to judge. They must then also
    rank the labels better, which takes another pass over every score. `log_p` are the held-out log
    probabilities under the given weights.
    """

    def __init__(
        self,
        ensemble: Ensemble,
        held_out: Actions,
        settings: FusionSettings,
        folds: HeldOutFolds,
        log_p: Floats,
    ) -> None:
        self._ensemble, self._settings, self._folds, self._log_p = ensemble, settings, folds, log_p
        self._given, self._found = ensemble.mixtures(settings), likelihoods(ensemble, held_out)
        self._by_likelihood = CrossValidation(folds, self._fit, self._likelihood_gains)

    def choose(self, without: int) -> dict[FieldName, Floats]:
        """The weights fitted on every fold but `without`, for the fields where they win."""
        folds, chosen = self._folds, {}
        rows = folds.of_row != without
        are_likelier = folds.sure_gains(self._by_likelihood.gains(without), rows) > 0
        for index, (field, mixture) in enumerate(self._by_likelihood.fitted(without).items()):
            if are_likelier[index]:
                changes = self._by_hits.gains(without)[index]
                if folds.best_challenger(field, changes[None], rows) is not None:
                    chosen[field] = mixture.replicas
        return chosen

    @cached_property
    def _by_hits(self) -> CrossValidation[Mixtures]:
        return self._by_likelihood.measured_by(self._hit_gains)

    def _fit(self, rows: Mask) -> Mixtures:
        fitted = dict(self._given)
        for field, start in self._given.items():
            if field not in self._settings.replica_weights:
                weights = likeliest_weights(self._found[field][:, rows], start.replicas)
                fitted[field] = start._replace(replicas=weights)
        return fitted

    def _likelihood_gains(self, choices: list[Mixtures], rows: Ints) -> Doubles:
        def log_likelihoods(mixtures: Mixtures) -> Doubles:
            mixed = [some.replicas @ self._found[f][:, rows] for f, some in mixtures.items()]
            return np.asarray(np.log(np.stack(mixed).clip(min=LEAST_MASS)))

        return np.asarray(
            np.stack(list(map(log_likelihoods, choices))) - log_likelihoods(self._given)
        )

    def _hit_gains(self, choices: list[Mixtures], rows: Ints) -> Doubles:
        ensemble = self._ensemble
        starts = starting_balances(self._settings, ensemble.classes)
        ranking = {field: [start] for field, start in starts.items()}
        changes = np.empty((len(choices), len(ranking), len(rows)))

        def hits(log_p: Floats, some: Ints) -> Doubles:
            return np.vstack(list(self._folds.hits(log_p, some, ranking).values()), dtype=float)

        def measure_block(block: slice) -> None:
            some = rows[block]
            fused = ensemble.fuse_each(some, choices).reshape(len(choices) * len(some), -1)
            after = hits(ensemble.objective.log_probability(fused), np.tile(some, len(choices)))
            by_choice = after.reshape(len(ranking), len(choices), -1).swapaxes(0, 1)
            changes[..., block] = by_choice - hits(self._log_p[some], some)

        in_blocks(measure_block, len(rows), ensemble.numbers_a_row)
        return changes


def likelihoods(ensemble: Ensemble, actions: Actions) -> dict[FieldName, Floats]:
    """The probability [replica, row] of the true class, by each replica's last epoch, or 0."""
    shape = (len(ensemble.converged), len(actions))
    found = {field: np.zeros(shape, np.float32) for field in ensemble.classes.fields}
    labels, everyone = actions.labels, np.arange(len(actions))

    def measure_block(block: slice) -> None:
        rows = everyone[block]
        for run, places in ensemble.placed_runs():
            for field, logits in run.classes.by_field(run.of_epoch(run.epochs[-1], rows)).items():
                columns = run.classes.columns(field, labels[field][rows])
                p = run.objective.probabilities(field, logits)
                true = p[:, np.arange(len(rows)), columns] * (columns >= 0)
                found[field][places, block] = true / p.sum(axis=-1)

    in_blocks(measure_block, len(actions), ensemble.numbers_a_row)
    return {field: np.nan_to_num(values) for field, values in found.items()}


def likeliest_weights(likelihood: Floats, start: Floats) -> Floats:
    """The likeliest weights, by expectation-maximisation. They are non-negative and sum to one.

    Stopping early leaves them near the start wherever the evidence is weak. Rows count alike:
    weighing them as MT5R does would favour a member that knows nothing, since such a member is
    never far wrong on rare classes.
    """
    evidence = likelihood[:, start @ likelihood > LEAST_MASS].astype(np.float64)
    weights = start.astype(np.float64)
    for _ in range(ITERATIONS if evidence.size else 0):
        weights *= (evidence / (weights @ evidence)).mean(axis=1)
    return weights.astype(np.float32)
