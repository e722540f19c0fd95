"""The paper's two fusion stages, over the replicas and epochs of one or more runs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapjepa.core.arrays import Floats, Ints, Logits
from tapjepa.core.data.labels import Classes, FieldName
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.scoring.objectives import CrossEntropy, FocalLoss, Objective
from tapjepa.fuse.blocks import in_blocks
from tapjepa.fuse.spacing import ordered_softmax

LEAST_MASS = 1e-30


def fuse_replicas(scores: Floats, weights: Floats) -> Floats:
    """Equation 1: the sum of scores [replica, clip, class] under each row of weights.

    `weights` is [choice, replica], and the result is [choice, clip, class].
    """
    return np.tensordot(weights, scores, axes=1)


def fuse_epochs(candidates: Iterable[Floats], weights: Floats) -> Floats:
    """Equation 2: the sum of each epoch's candidates [..., class] under weights [epoch]."""
    terms = (candidate * weight for candidate, weight in zip(candidates, weights, strict=True))
    total: Floats = next(terms)
    for term in terms:
        total += term
    return total


@dataclass(frozen=True)
class Members:
    """One run's part of an ensemble: the logits of its replicas and epochs for some actions."""

    objective: Objective
    replicas: int
    converged: Sequence[int]
    """The replicas that are fused."""
    epochs: Sequence[int]
    logits: Callable[[int, int, Ints], Logits]
    """Gives the logits of a replica, an epoch and some rows."""
    counts_for: int = 1
    """How many ordinary replicas each replica counts for, where no weights are given."""

    @property
    def classes(self) -> Classes:
        """The columns of the logits."""
        return self.objective.classes

    def of_epoch(self, epoch: int, rows: Ints) -> Logits:
        """Logits [replica, row, class]."""
        return np.stack([self.logits(replica, epoch, rows) for replica in self.converged])


class Mixture(NamedTuple):
    """One field's weights: for every replica of each run in turn, and for the fused epochs."""

    replicas: Floats
    epochs: Floats


Mixtures = dict[FieldName, Mixture]


@dataclass(frozen=True)
class Ensemble:
    """The members of several runs. If their epochs differ in number, the last are aligned."""

    runs: Sequence[Members]

    @cached_property
    def classes(self) -> Classes:
        """The union of the runs' classes, each with its largest count."""
        return Classes.union([run.classes for run in self.runs])

    @cached_property
    def objective(self) -> Objective:
        """What the fused scores mean: focal scores if every run is focal, or else probabilities."""
        all_focal = all(isinstance(run.objective, FocalLoss) for run in self.runs)
        return FocalLoss(self.classes) if all_focal else CrossEntropy(self.classes)

    @cached_property
    def converged(self) -> Floats:
        """1 for each replica that is fused, and 0 for each that is not."""
        flags = [np.isin(range(run.replicas), run.converged) for run in self.runs]
        return np.concatenate(flags).astype(np.float32)

    @property
    def epochs(self) -> int:
        """The number of fused epochs."""
        return max(len(run.epochs) for run in self.runs)

    @property
    def numbers_a_row(self) -> int:
        """How many scores of one row are held at once."""
        return max(len(run.converged) for run in self.runs) * sum(self.classes.sizes)

    def placed_runs(self) -> Iterator[tuple[Members, Ints]]:
        """Each run, with the places of its fused replicas among all the replicas."""
        first = 0
        for run in self.runs:
            yield run, first + np.array(run.converged)
            first += run.replicas

    def of_rows(self, rows: Ints) -> Ensemble:
        """The same members, for only these rows."""

        def narrowed(run: Members) -> Members:
            return replace(
                run, logits=lambda replica, epoch, some: run.logits(replica, epoch, rows[some])
            )

        return Ensemble(list(map(narrowed, self.runs)))

    def count_without_clip(self, rows: int) -> int:
        """How many of the rows no run could score."""
        lacking = np.ones(rows, bool)
        for run in self.runs:
            lacking &= np.isnan(run.logits(run.converged[0], run.epochs[0], np.arange(rows))[:, 0])
        return int(lacking.sum())

    def mixtures(self, settings: FusionSettings) -> Mixtures:
        """Each field's weights as the settings give them, and uniform where they give none."""
        everywhere = np.ones(self.epochs, np.float32)
        shares = np.concatenate([[run.counts_for] * run.replicas for run in self.runs]).tolist()
        return {
            field: Mixture(
                _normalised_weights(
                    settings.replica_weights.get(field, shares), self.converged, "replica", field
                ),
                _normalised_weights(settings.epoch_weights.get(field), everywhere, "epoch", field),
            )
            for field in self.classes.fields
        }

    def fuse(self, rows: Ints, mixtures: Mixtures) -> Floats:
        """Apply both stages, giving scores [row, class]. A row that no run could score is NaN."""
        fused = np.empty((len(rows), sum(self.classes.sizes)), np.float32)

        def fuse_block(block: slice) -> None:
            fused[block] = self.fuse_each(rows[block], [mixtures])[0]

        in_blocks(fuse_block, len(rows), self.numbers_a_row)
        return fused

    def fuse_each(self, rows: Ints, choices: Sequence[Mixtures]) -> Floats:
        """Fuse a few rows under each choice of weights, giving [choice, row, class].

        The choices differ only in their replicas' weights. A class is averaged over the runs that
        know it.
        """
        shape = (len(choices), len(rows), sum(self.classes.sizes))
        total, mass = np.zeros((2, *shape), np.float32)
        is_scored = np.zeros((len(rows), 1), bool)
        for run, places in self.placed_runs():
            epochs = [run.of_epoch(epoch, rows) for epoch in run.epochs]
            has_clip = ~np.isnan(epochs[0][0, :, :1])
            is_scored |= has_clip
            for field, span in run.classes.spans.items():
                alpha = np.stack([choice[field].replicas[places] for choice in choices])
                beta = choices[0][field].epochs[-len(epochs) :]
                scores = (self._scores(run, field, logits[..., span]) for logits in epochs)
                fused = fuse_epochs((fuse_replicas(some, alpha) for some in scores), beta)
                columns = self._columns(run.classes, field)
                total[..., columns] += np.where(has_clip, fused, 0)
                mass[..., columns] += has_clip * (alpha.sum(1) * beta.sum())[:, None, None]
        return np.where(is_scored, total / mass.clip(min=LEAST_MASS), np.nan)

    def _scores(self, run: Members, field: FieldName, logits: Logits) -> Floats:
        if not isinstance(run.objective, FocalLoss):
            return ordered_softmax(run.objective, field, logits)
        if isinstance(self.objective, FocalLoss):
            return run.objective.scores(field, logits)
        implied = run.objective.probabilities(field, logits)
        return np.asarray(implied / implied.sum(axis=-1, keepdims=True))

    def _columns(self, classes: Classes, field: FieldName) -> Ints | slice:
        span = self.classes.spans[field]
        if len(classes.counts[field]) == len(self.classes.counts[field]):
            return span
        return self.classes.columns(field, classes.labels[field]) + int(span.start)


def _normalised_weights(
    given: Sequence[float] | None, usable: Floats, kind: str, field: str
) -> Floats:
    setting = f"fusion.{kind}_weights.{field}"
    if given is not None and len(given) != len(usable):
        raise TapJepaError(f"{setting} has {len(given)} values for {len(usable)} {kind}s.")
    weights = usable * np.array(1 if given is None else given, np.float64)
    if not weights.sum():
        raise TapJepaError(f"{setting} gives no weight to any usable {kind}.")
    normalised: Floats = (weights / weights.sum()).astype(np.float32)
    return normalised
