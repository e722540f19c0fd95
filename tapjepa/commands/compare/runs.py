"""Comparing runs on the actions that all of them held out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tapjepa.core.data.annotations import Actions, RowKey
from tapjepa.core.data.labels import FieldName, LabelSpace
from tapjepa.core.data.windows import EVALUATION, SECOND_NS, View
from tapjepa.core.errors import StoreError, TapJepaError, first_few
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.scoring.metrics import Figure, class_recall
from tapjepa.core.store.runs import HOLDOUT, TEST, Part, Run, find_runs, open_folds
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import say
from tapjepa.fuse.challenge.submission import fusion_settings
from tapjepa.fuse.figures.folds import common_space, pooled, untuned
from tapjepa.fuse.figures.summary import BASELINE
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.members import Selection, require_same_dataset
from tapjepa.fuse.results import METRIC_NAMES, MetricFigures, Results

Breakdown = Literal["run", "gap", "class", "replica", "participant"]
Rows = Literal["holdout", "validation", "test"]
Folds = list[Run]
"""The folds of a cross-validation, or a list of one ordinary run."""


@dataclass
class Row:
    """One line of a comparison."""

    run: str
    settings: dict[str, Any]
    """The settings that differ between rows."""
    metrics: MetricFigures
    keys: dict[str, Any] = field(default_factory=dict)
    """Which gap, replica, class or participant of the run it is."""
    difference: MetricFigures | None = None
    """The paired difference from the first run."""
    history_gain: MetricFigures | None = None


class Entry(NamedTuple):
    """The results of a run, or of one of its gaps or replicas."""

    run: str
    settings: dict[str, Any]
    keys: dict[str, Any]
    space: LabelSpace
    results: Results
    without_history: Results | None = None


class Comparison(NamedTuple):
    """Rows, what they were scored on, and the results behind them."""

    title: str
    rows: list[Row]
    entries: list[Entry]


def compare(
    root: Path, names: Sequence[str], sets: Iterable[str], by: Breakdown, rows: Rows, baseline: bool
) -> Comparison:
    """Compare runs. Each is fused under its own settings, and scored out of fold."""
    runs = runs_to_compare(root, names, rows)
    shared = set.intersection(*(_scored_keys(folds, rows) for folds in runs))
    if note := runs[0][0].shared_videos_note():
        say(f"{note} `--split validation` scores them all the same." if rows == "holdout" else note)
    if rows == "test":
        _note_trained_test_videos([run for (run,) in runs])
    kind = "held-out" if rows == "holdout" else rows
    if not shared:
        raise TapJepaError(
            f"These runs have no {kind} action in common: "
            f"{first_few([folds[0].name for folds in runs])}. Name only those that do."
        )
    own_names = [folds[0].name for folds in runs]
    entries: list[Entry] = []
    are_distinct = len(set(own_names)) == len(runs)
    for folds, name in zip(runs, own_names if are_distinct else names, strict=True):
        entries += _entries(folds, name, sets, scored_part(folds[0], rows), by, shared)
    if baseline:
        guesses = [Results.by_frequency(r.table(scored_part(r, rows)), r.classes) for r in runs[0]]
        entries.append(
            Entry(BASELINE, {}, {}, entries[0].space, pooled(runs[0], guesses).among(shared))
        )

    differing = _differing([entry.settings for entry in entries if entry.settings])
    entries = [
        e._replace(settings={k: e.settings[k] for k in differing if e.settings}) for e in entries
    ]
    actions = entries[0].results.actions
    title = f"{len(actions):,} {kind} actions of {len(set(actions.video_ids))} videos"
    breakdowns = {"class": _class_rows, "participant": _participant_rows}
    return Comparison(title, list(breakdowns.get(by, _rows)(entries)), entries)


def runs_to_compare(root: Path, names: Sequence[str], rows: Rows) -> list[Folds]:
    """The runs of these names; or every finished run, if none is named."""
    runs = [open_folds(*place) for place in find_runs(root, names)]
    runs = runs or _finished_runs(Work.open(root), rows)
    require_same_dataset([folds[0] for folds in runs], fused=False)
    return runs


def _finished_runs(work: Work, rows: Rows) -> list[Folds]:
    runs = []
    for name in work.run_names():
        try:
            folds = open_folds(work, work.root / "runs" / name)
            for run in folds:
                run.converged_replicas()
                run.require_part(scored_part(run, rows))
        except StoreError as error:
            say(f"Leaving out {name}. {error}")
        else:
            runs.append(folds)
    if not runs:
        raise TapJepaError(f"{work.root} has no finished run. Run `tapjepa train-probes` first.")
    # The others are measured against the first.
    return sorted(runs, key=lambda folds: folds[0].name != "default")


def scored_part(run: Run, rows: Rows) -> Part:
    """The part on which a run is compared. A fold's kept-out actions are its test part."""
    if not run.recipe.train.folds:
        return TEST if rows == "test" else HOLDOUT
    if rows == "test":
        raise StoreError(
            f"Run {run.name} is a cross-validation, and does not score the test split."
        )
    return TEST


def _note_trained_test_videos(runs: Sequence[Run]) -> None:
    trained = {video for run in runs for video in run.trained.video_ids}
    if both := sorted(trained.intersection(runs[0].table(TEST).video_ids)):
        say(f"These test videos were trained on, which flatters the figures: {first_few(both)}.")


def _scored_keys(folds: Folds, rows: Rows) -> set[RowKey]:
    keys = {key for run in folds for key in _scored_actions(run, rows).row_keys}
    if rows == "validation" and folds[0].recipe.train.splits_anew:
        return keys.intersection(folds[0].work.annotations.split("validation").row_keys)
    return keys


def _scored_actions(run: Run, rows: Rows) -> Actions:
    actions = run.table(scored_part(run, rows))
    if not actions.annotated:
        raise TapJepaError("The test split has no labels, so it cannot be scored.")
    if rows == "holdout":
        return actions.take(np.flatnonzero(~actions.in_videos(run.videos_also_trained_on)))
    return actions


def _entries(
    folds: Folds, name: str, sets: Iterable[str], part: Part, by: Breakdown, keys: set[RowKey]
) -> Iterator[Entry]:
    first, given = folds[0], fusion_settings(folds[:1], None, sets)
    settings = first.settings_under(given)
    if first.recipe.train.folds:
        given = untuned(given, first)
    space = common_space(folds)

    def results(fusions: list[Fusion], view: View = EVALUATION, history: bool = True) -> Results:
        each = [fusion.results(Part(part.rows, view), history) for fusion in fusions]
        return pooled(folds, each).among(keys)

    if by == "replica":
        for number in sorted(set.intersection(*(set(run.converged_replicas()) for run in folds))):
            own = {
                key: settings[key][number % len(settings[key])]
                for key in ("train.learning_rate", "train.weight_decay")
                if settings
            }
            alone = [_one_replica(run, given, number) for run in folds]
            yield Entry(name, settings | own, {"replica": number}, space, results(alone))
        return
    fusions = [Fusion([run], given) for run in folds]
    if by == "gap":
        if first.recipe.train.folds:
            raise TapJepaError(f"Run {name} is a cross-validation, which scores no other gap.")
        for view in [EVALUATION, *first.scored_gaps] if part == HOLDOUT else [EVALUATION]:
            gap = first.recipe.window.gap_before("", view) / SECOND_NS
            yield Entry(name, settings, {"gap": gap}, space, results(fusions, view))
        return
    has_gain = fusions[0].history if part == TEST else fusions[0].can_measure_history
    before = results(fusions, history=False) if has_gain else None
    yield Entry(name, settings, {}, space, results(fusions), before)


def _one_replica(run: Run, settings: FusionSettings, number: int) -> Fusion:
    alone = Selection.of(run, settings)._replace(replicas=[number])
    return Fusion([run], settings.model_copy(update={"replica_weights": {}}), [alone])


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    """The keys of the settings that differ, but for the extra gaps, which shape no run."""
    keys = [key for key in settings[0] if key != "clip.extra_gaps"] if settings else []
    return [key for key in keys if any(other[key] != settings[0][key] for other in settings)]


def _rows(entries: list[Entry]) -> Iterator[Row]:
    for entry in entries:
        results = entry.results
        yield Row(
            entry.run,
            entry.settings,
            results.figures(),
            entry.keys,
            difference=None if entry is entries[0] else results.figures(minus=entries[0].results),
            history_gain=results.figures(entry.without_history) if entry.without_history else None,
        )


def _participant_rows(entries: list[Entry]) -> Iterator[Row]:
    participants = np.array(entries[0].results.actions.participant_ids)
    for participant in sorted(set(participants.tolist())):
        rows = np.flatnonzero(participants == participant)
        keys = {"participant": participant, "actions": len(rows)}
        yield from _rows(
            [
                e._replace(keys=keys, results=e.results.take(rows), without_history=None)
                for e in entries
            ]
        )


def _class_rows(entries: list[Entry]) -> Iterator[Row]:
    """Each class's own recall, by the ranking of each metric. Frequent classes come first."""
    for name, labels in entries[0].results.actions.labels.items():
        kind: FieldName = name
        present, counts = np.unique(labels, return_counts=True)
        recalls = [
            {m: 100 * class_recall(entry.results.hits(m)[kind], labels)[1] for m in METRIC_NAMES}
            for entry in entries
        ]
        for place in np.argsort(-counts, kind="stable"):
            keys = {
                "field": kind,
                "class": entries[0].space.name(kind, int(present[place])),
                "actions": int(counts[place]),
            }
            for entry, recall in zip(entries, recalls, strict=True):
                figures = {
                    metric: Figure(float(values[place])) for metric, values in recall.items()
                }
                yield Row(entry.run, entry.settings, {kind: figures}, keys)
