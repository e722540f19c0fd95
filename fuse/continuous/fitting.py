"""A continuous run's routine and calibration, and its outlook over whole videos."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from tapjepa.core.arrays import Floats, Ints, Mask
from tapjepa.core.data.moments import Moments
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.errors import StoreError
from tapjepa.core.scoring.outputs import ByOutput, Output
from tapjepa.core.store.runs import HOLDOUT, Part
from tapjepa.fuse.continuous.alerts import alerts_of, false_alarm_rates
from tapjepa.fuse.continuous.outlook import (
    WAIT,
    EvidenceGatherer,
    Outlook,
    Weights,
    fit_weights,
    usual_probabilities,
)
from tapjepa.fuse.continuous.routine import Routine, Routines
from tapjepa.fuse.members import Selection, scanned_probabilities
from tapjepa.fuse.tuning.held_out_folds import FOLDS


class Calibration(BaseModel, frozen=True, extra="forbid"):
    """All that is fitted on held-out videos."""

    weights: Weights
    false_alarms: list[float]
    """A minute, at each threshold, with a prediction at every point of the scan."""


class Watched(NamedTuple):
    """The moments of some whole videos that have a clip, and the evidence about each."""

    moments: Moments
    evidence: ByOutput

    def take(self, rows: Ints) -> Watched:
        """These moments."""
        evidence = {output: some[rows] for output, some in self.evidence.items()}
        return Watched(self.moments.take(rows), evidence)


@dataclass(frozen=True)
class ContinuousFit:
    """The continuous outputs of a run's last epoch. With `is_blind`, a baseline without them."""

    selection: Selection
    is_blind: bool = False

    @cached_property
    def routines(self) -> Routines:
        """They are learnt from the training labels, and from nothing that a probe says."""
        run = self.selection.run
        moments = run.moments(run.trained, run.grid)
        return {
            field: Routine.learn(moments, field, len(counts), run.recipe.horizon_ns)
            for field, counts in run.classes.annotated.counts.items()
        }

    @cached_property
    def calibration(self) -> Calibration:
        """Fitted on all the held-out videos, for any other video."""
        return self._calibrate(self._held_out, self._is_unseen(self._held_out))

    def calibrated(self, part: Part) -> Iterator[tuple[Watched, Calibration]]:
        """A part's videos, some at a time, each with a calibration that has not seen them."""
        if part != HOLDOUT:
            yield self._watch(part), self.calibration
            return
        watched = self._held_out
        folds = np.unique(watched.moments.video_ids, return_inverse=True)[1] % FOLDS
        for fold in np.unique(folds):
            others = self._is_unseen(watched) & (folds != fold)
            yield watched.take(np.flatnonzero(folds == fold)), self._calibrate(watched, others)

    def alerts(self, watched: Watched, weights: Weights) -> tuple[Mask, Floats]:
        """[moment, threshold] whether an alert fires; and the probabilities that decide it."""
        run, moments = self.selection.run, watched.moments
        soon = Outlook(run.outputs, watched.evidence, weights).starts_soon()
        return alerts_of(moments.video_ids, moments.cutoffs_ns, soon, run.recipe.soon_ns), soon

    @cached_property
    def _held_out(self) -> Watched:
        return self._watch(HOLDOUT)

    def _is_unseen(self, watched: Watched) -> Mask:
        """The probes are too sure of a video that they trained on, so nothing is fitted on one."""
        return np.isin(watched.moments.video_ids, list(self.selection.run.calibration_videos))

    def _watch(self, part: Part) -> Watched:
        run = self.selection.run
        points, seen = scanned_probabilities(self.selection, part)
        rows = np.flatnonzero(~np.isnan(next(iter(seen.values()))[:, 0]))
        points, usual = points.take(rows), usual_probabilities(self.routines)
        moments = run.moments(run.table(part), points)
        evidence: dict[Output, list[Floats]] = defaultdict(list)
        # The points are sorted by video, and then by time.
        for places in points.rows_by_video().values():
            gatherer = EvidenceGatherer(run.outputs, self.routines)
            for row, cutoff_ns in zip(rows[places], moments.cutoffs_ns[places], strict=True):
                own = usual if self.is_blind else {name: some[row] for name, some in seen.items()}
                for output, found in gatherer.evidence(int(cutoff_ns), own).items():
                    evidence[output].append(found)
        if not len(rows):
            raise StoreError(f"Run {run.name} has no {part} video longer than history.stride.")
        return Watched(moments, {output: np.stack(some) for output, some in evidence.items()})

    def _calibrate(self, watched: Watched, rows: Mask) -> Calibration:
        run = self.selection.run
        assert run.recipe.scan
        targets = run.outputs.targets_at(watched.moments)
        targets[WAIT] = watched.moments.wait_targets(run.recipe.horizon_ns)
        weights = fit_weights(watched.evidence, targets, rows)
        watched = watched.take(np.flatnonzero(rows))
        fired, soon = self.alerts(watched, weights)
        minutes = len(soon) * run.recipe.scan.number / SECOND_NS / 60
        is_soon = watched.moments.wait_ns <= run.recipe.soon_ns
        return Calibration(
            weights=weights, false_alarms=false_alarm_rates(fired, is_soon, soon, minutes)
        )
