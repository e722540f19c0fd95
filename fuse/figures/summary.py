"""What each step of fusion gains on the held-out actions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tapjepa.core.arrays import Floats
from tapjepa.core.data.labels import Classes, FieldName, Labels
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.scoring.metrics import (
    Figure,
    Hits,
    class_mean_figure,
    hits_of,
    leading_metric,
    top_labels,
)
from tapjepa.core.store.runs import HOLDOUT
from tapjepa.core.system.console import format_table
from tapjepa.fuse.ensemble import Ensemble
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.results import Metric, Results

BASELINE = "frequency baseline"
MODEL = "this model"
PAPER = "stages 1 and 2"
BALANCED = "balanced"
WITH_HISTORY = "with history"
HISTORY_GAIN = "history's gain"


Table = dict[str, dict[FieldName, Figure]]


def against_baseline(results: Results, baseline: Results, metric: Metric) -> Table:
    """One metric of the frequency baseline and of a model, and their paired difference."""
    rows = {
        BASELINE: baseline.figures(),
        MODEL: results.figures(),
        "gain": results.figures(baseline),
    }
    return {name: {f: some[metric] for f, some in row.items()} for name, row in rows.items()}


@dataclass(frozen=True)
class Summary:
    """The held-out results of a fusion. Whatever was fitted is scored out of fold."""

    fusion: Fusion

    @cached_property
    def results(self) -> Results:
        """The results of the whole fusion."""
        return self.fusion.results(HOLDOUT).take(self.fusion.held_rows)

    @cached_property
    def baseline(self) -> Results:
        """The results of always answering with the most frequent training classes."""
        return Results.by_frequency(self.fusion.held_out, self.fusion.ensemble().classes)

    @cached_property
    def results_without_history(self) -> Results:
        """The results of the fusion with history left out."""
        if not self.fusion.history:
            return self.results
        return self.fusion.results(HOLDOUT, with_history=False).take(self.fusion.held_rows)

    @cached_property
    def hits(self) -> dict[str, Hits]:
        """The top-5 hits of each step, from the frequency baseline to the final ranking."""
        fusion, ensemble = self.fusion, self.fusion.ensemble()
        last_epoch = [replace(run, epochs=run.epochs[-1:]) for run in ensemble.runs]
        single = [replace(last_epoch[0], converged=last_epoch[0].converged[:1])]
        stage_1 = FusionSettings(replica_weights=fusion.settings.replica_weights)
        steps = {
            BASELINE: self.baseline.plain,
            "one replica": self._fused_labels(Ensemble(single), FusionSettings()),
            "stage 1": self._fused_labels(Ensemble(last_epoch), stage_1),
            PAPER: _best_labels(fusion.paper_scores[fusion.held_rows], ensemble.classes),
        }
        if fusion.settings.balance == "auto":
            steps[BALANCED] = self.results_without_history.final
        if fusion.can_measure_history:
            steps[WITH_HISTORY] = self.results.final
        return {step: hits_of(top, fusion.held_out) for step, top in steps.items()}

    def _fused_labels(self, ensemble: Ensemble, settings: FusionSettings) -> Labels:
        fused = ensemble.fuse(self.fusion.held_rows, ensemble.mixtures(settings))
        return _best_labels(fused, ensemble.classes)

    @cached_property
    def figures(self) -> Table:
        """Each step's MT5R; and history's gain, which is a paired difference."""
        actions = self.fusion.held_out
        rows: dict[str, dict[FieldName, np.ndarray]] = {s: dict(h) for s, h in self.hits.items()}
        if WITH_HISTORY in rows:
            *_, before, after = rows.values()
            rows[HISTORY_GAIN] = {f: after[f].astype(int) - before[f] for f in after}
        return {
            step: {
                f: class_mean_figure(hits[f], labels, actions.video_ids)
                for f, labels in actions.labels.items()
            }
            for step, hits in rows.items()
        }

    def history_note(self) -> str | None:
        """What was decided about history, if there was anything to decide."""
        fusion = self.fusion
        if not fusion.history:
            return None
        if fusion.settings.history_weights or fusion.settings.history == "on":
            is_used = bool(fusion.fit.settings.history_weights)
            return "History is used, as asked." if is_used else "History has nothing to fit on."
        if not fusion.can_measure_history:
            choice = "used" if fusion.fit.settings.history_weights else "left off"
            return f"History is {choice}. It takes 3 held-out videos to measure its gain."
        if fusion.fit.settings.history_weights:
            return "History is used: it wins on the held-out videos, out of fold."
        return "History is left off: it shows no sure gain on the held-out videos, out of fold."

    def __str__(self) -> str:
        actions = self.fusion.held_out
        if not len(actions):
            return "No video was held out, so there is no table and nothing was fitted."
        videos = len(set(actions.video_ids))
        intervals = "with 95% intervals over videos" if videos > 1 else "too few for an interval"
        scope = f"on {len(actions):,} actions of {videos} videos, {intervals}"
        sections = [f"Held-out MT5R {scope}\n{_as_text(self.figures)}", self.history_note()]
        if leading_metric(self.fusion.space) == "top1":
            top1 = against_baseline(self.results, self.baseline, "top1")
            sections.insert(0, f"Held-out top-1 {scope}\n{_as_text(top1)}\n")
        return "\n".join(filter(None, sections))


def _as_text(table: Table) -> str:
    rows: list[list[object]] = [[name, *row.values()] for name, row in table.items()]
    return format_table([["", *table[BASELINE]], *rows])


def _best_labels(fused: Floats, classes: Classes) -> Labels:
    return top_labels(classes.or_priors(fused), classes)
