"""Fusing trained runs, and what each step of fusion gains on their held-out actions."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import numpy as np

from tapjepa.core.data.annotations import Actions, Ints
from tapjepa.core.data.classes import Floats
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.scoring.metrics import Figures, Hits, hits_of, nine_figures, top_labels
from tapjepa.core.store.runs import Part, Run
from tapjepa.fuse.balance import final_scores
from tapjepa.fuse.ensemble import Ensemble, Members
from tapjepa.fuse.fitting import Fit, fit_fusion

PAPER = "stages 1 and 2"
BALANCED = "balanced"


def members_of(run: Run, part: Part, settings: FusionSettings, rows: Ints) -> Members:
    """A run's stored scores, of which `rows` are wanted."""
    return Members(
        run.classes,
        run.recipe.probe.replicas,
        run.sound_replicas(),
        settings.epochs(run.recipe.train.epochs),
        lambda replica, epoch, some: np.asarray(run.scores(replica, epoch, part)[rows[some]]),
    )


@dataclass(frozen=True)
class Holdout:
    """The actions that none of the runs trained on."""

    runs: Sequence[Run]
    settings: FusionSettings

    def __post_init__(self) -> None:
        first = self.runs[0]
        for run in self.runs[1:]:
            for split in ("validation", "test"):
                ours, theirs = (other.work.annotations.split(split) for other in (first, run))
                if ours.narration_ids != theirs.narration_ids or any(
                    ours.start_ns != theirs.start_ns
                ):
                    raise TapJepaError(
                        f"{first.folder} and {run.folder} have different {split} actions."
                    )

    @cached_property
    def rows(self) -> Ints:
        rows: Ints = reduce(np.intersect1d, (run.holdout_rows for run in self.runs))
        return rows

    @cached_property
    def actions(self) -> Actions:
        return self.runs[0].work.annotations.split("validation").take(self.rows)

    @cached_property
    def ensemble(self) -> Ensemble:
        return Ensemble(
            [
                members_of(run, "holdout", self.settings, run.holdout_rows.searchsorted(self.rows))
                for run in self.runs
            ]
        )

    @cached_property
    def fit(self) -> Fit:
        return fit_fusion(self.ensemble, self.actions, self.settings)

    @cached_property
    def hits(self) -> dict[str, Hits]:
        """For each step from the frequency baseline to the final ranking."""
        classes, runs = self.ensemble.classes, self.ensemble.runs
        last = [replace(run, epochs=run.epochs[-1:]) for run in runs]
        single = [replace(last[0], sound_replicas=last[0].sound_replicas[:1])]
        stage_1 = FusionSettings(replica_weights=self.settings.replica_weights)
        steps = {
            "frequency baseline": self._hits(np.full_like(self.fit.paper, np.nan), self.ensemble),
            "one replica": self._fused_hits(Ensemble(single), FusionSettings()),
            "stage 1": self._fused_hits(Ensemble(last), stage_1),
            PAPER: self._hits(self.fit.paper, self.ensemble),
        }
        if self.settings.balance == "auto":
            steps[BALANCED] = hits_of(top_labels(self.fit.out_of_fold, classes), self.actions)
        return steps

    @cached_property
    def figures(self) -> dict[str, Figures]:
        annotations = self.runs[0].work.annotations
        return {
            step: nine_figures(hits, self.actions, annotations) for step, hits in self.hits.items()
        }

    def _fused_hits(self, ensemble: Ensemble, settings: FusionSettings) -> Hits:
        fused = ensemble.fuse(np.arange(len(self.rows)), ensemble.mixtures(settings))
        return self._hits(fused, ensemble)

    def _hits(self, fused: Floats, ensemble: Ensemble) -> Hits:
        scores = final_scores(fused, ensemble.classes, None)
        return hits_of(top_labels(scores, ensemble.classes), self.actions)
