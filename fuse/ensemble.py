"""The replicas and epochs of one or more runs, with their class lists aligned."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tapjepa.core.data.annotations import Ints
from tapjepa.core.data.classes import Classes, Floats
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import FIELDS, FieldName, FusionSettings
from tapjepa.core.store.runs import Logits
from tapjepa.core.system.processes import cores
from tapjepa.fuse.stages import fuse_epochs, fuse_replicas

BLOCK_ROWS = 128


@dataclass(frozen=True)
class Members:
    """One run's logits for some actions."""

    classes: Classes
    replicas: int
    sound_replicas: Sequence[int]
    epochs: Sequence[int]
    logits: Callable[[int, int, Ints], Logits]
    """Takes a replica, an epoch and rows."""


class Mixture(NamedTuple):
    """One field's weights: for every replica of each run in turn, and for the fused epochs."""

    replicas: Floats
    epochs: Floats


Mixtures = dict[FieldName, Mixture]


def in_blocks(work: Callable[[slice], None], rows: int) -> None:
    """Rows go in blocks that fit the processor's cache. NumPy lets threads run side by side."""
    blocks = (slice(start, start + BLOCK_ROWS) for start in range(0, rows, BLOCK_ROWS))
    with ThreadPoolExecutor(min(cores(), 8)) as threads:
        list(threads.map(work, blocks))


@dataclass(frozen=True)
class Ensemble:
    """Runs with different numbers of fused epochs are aligned at their last."""

    runs: Sequence[Members]

    @cached_property
    def classes(self) -> Classes:
        """The union of the runs' classes, each with its largest count."""
        labels, counts = {}, {}
        for field in FIELDS:
            known = np.concatenate([run.classes.labels[field] for run in self.runs])
            labels[field], index = np.unique(known, return_inverse=True)
            counts[field] = np.zeros(len(labels[field]), np.int64)
            seen = np.concatenate([run.classes.counts[field] for run in self.runs])
            np.maximum.at(counts[field], index, seen)
        return Classes(labels, counts)

    @cached_property
    def sound(self) -> Floats:
        """1 for each replica that did not diverge, and 0 for each that did."""
        flags = [np.isin(range(run.replicas), run.sound_replicas) for run in self.runs]
        return np.concatenate(flags).astype(np.float32)

    @property
    def epochs(self) -> int:
        return max(len(run.epochs) for run in self.runs)

    def mixtures(self, settings: FusionSettings) -> Mixtures:
        """The weights that are given, and uniform ones otherwise."""
        everywhere = np.ones(self.epochs, np.float32)
        return {
            field: Mixture(
                _weights(settings.replica_weights.get(field), self.sound, "replica", field),
                _weights(settings.epoch_weights.get(field), everywhere, "epoch", field),
            )
            for field in FIELDS
        }

    def fuse(self, rows: Ints, mixtures: Mixtures) -> Floats:
        """Both stages give [row, class]. A row that no run could score is NaN.

        A class that only some runs know is averaged over those.
        """
        fused = np.empty((len(rows), sum(self.classes.sizes)), np.float32)
        plans, first = [], 0
        for run in self.runs:
            replicas = first + np.array(run.sound_replicas)
            alphas = [mixtures[field].replicas[replicas] for field in FIELDS]
            betas = [mixtures[field].epochs[-len(run.epochs) :] for field in FIELDS]
            alpha, beta = (np.stack(w, 1).repeat(run.classes.sizes, 1) for w in (alphas, betas))
            plans.append((run, alpha, beta, self._columns(run.classes)))
            first += run.replicas

        def fuse_block(block: slice) -> None:
            total, mass = np.zeros((2, *fused[block].shape), np.float32)
            scored = np.zeros(len(total), bool)
            for run, alpha, beta, columns in plans:
                scores = _both_stages(run, rows[block], alpha, beta)
                seen = ~np.isnan(scores[:, :1])
                total[:, columns] += np.where(seen, scores, 0)
                mass[:, columns] += seen * (alpha.sum(0) * beta.sum(0))
                scored |= seen[:, 0]
            fused[block] = np.where(scored[:, None], total / mass.clip(min=1e-30), np.nan)

        in_blocks(fuse_block, len(rows))
        return fused

    def _columns(self, classes: Classes) -> Ints | slice:
        if classes.sizes == self.classes.sizes:
            return slice(None)
        return np.concatenate(
            [self.classes.columns(f, classes.labels[f]) + self.classes.offsets[f] for f in FIELDS]
        )


def _both_stages(run: Members, rows: Ints, alpha: Floats, beta: Floats) -> Floats:
    candidates = (
        fuse_replicas((run.logits(replica, epoch, rows) for replica in run.sound_replicas), alpha)
        for epoch in run.epochs
    )
    return fuse_epochs(candidates, beta)


def _weights(given: Sequence[float] | None, usable: Floats, kind: str, field: str) -> Floats:
    setting = f"fusion.{kind}_weights.{field}"
    if given is not None and len(given) != len(usable):
        raise TapJepaError(f"{setting} has {len(given)} values for {len(usable)} {kind}s.")
    weights = usable * np.array(1 if given is None else given, np.float64)
    if not weights.sum():
        raise TapJepaError(f"{setting} gives no weight to any usable {kind}.")
    normalised: Floats = (weights / weights.sum()).astype(np.float32)
    return normalised
