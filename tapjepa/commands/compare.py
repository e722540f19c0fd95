"""Comparing runs on the actions that all of them held out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from tapjepa.core.data.annotations import Actions, RowKey
from tapjepa.core.data.labels import FieldName, LabelSpace
from tapjepa.core.data.windows import EVALUATION, SECOND_NS
from tapjepa.core.errors import StoreError, TapJepaError, first_few
from tapjepa.core.scoring.metrics import Figure, class_recall
from tapjepa.core.store.runs import HOLDOUT, TEST, Part, Run, open_runs
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import say
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.members import Selection, require_same_dataset
from tapjepa.fuse.results import METRIC_NAMES, MetricFigures, Results
from tapjepa.fuse.submission import fusion_settings
from tapjepa.fuse.summary import BASELINE

Breakdown = Literal["run", "gap", "class", "replica"]
Rows = Literal["holdout", "validation", "test"]


@dataclass
class Row:
    """One line of a comparison."""

    run: str
    settings: dict[str, Any]
    """Those that differ between rows."""
    metrics: MetricFigures
    keys: dict[str, Any] = field(default_factory=dict)
    """Which gap, replica or class of the run it is."""
    difference: MetricFigures | None = None
    """From the first row, paired."""
    history_gain: MetricFigures | None = None


class Comparison(NamedTuple):
    """Rows, and what they were scored on."""

    title: str
    rows: list[Row]


class _Entry(NamedTuple):
    run: str
    settings: dict[str, Any]
    keys: dict[str, Any]
    results: Results
    without_history: Results | None = None


def compare(
    root: Path, names: Sequence[str], sets: Iterable[str], by: Breakdown, rows: Rows, baseline: bool
) -> Comparison:
    """Each run is fused under its own settings, out of fold."""
    runs = open_runs(root, names) if names else _finished_runs(Work.open(root), rows)
    require_same_dataset(runs, fused=False)
    shared = set.intersection(*(set(_scored_actions(run, rows).row_keys) for run in runs))
    if note := runs[0].shared_videos_note():
        say(f"{note} `--split validation` scores them all the same." if rows == "holdout" else note)
    if rows == "test":
        _note_trained_test_videos(runs)
    if not shared:
        raise TapJepaError(
            f"These runs have no {'held-out' if rows == 'holdout' else rows} action in common."
        )
    names_repeat = len({run.name for run in runs}) < len(runs)
    entries: list[_Entry] = []
    for run, given in zip(runs, names or [run.name for run in runs], strict=True):
        fusion = Fusion([run], fusion_settings([run], None, sets))
        name, part = given if names_repeat else run.name, TEST if rows == "test" else HOLDOUT
        entries += _entries(fusion, name, part, by, shared)
    actions = entries[0].results.actions
    if baseline:
        entries.append(_Entry(BASELINE, {}, {}, Results.by_frequency(actions, runs[0].classes)))

    differing = _differing([entry.settings for entry in entries if entry.settings])
    entries = [
        e._replace(settings={k: e.settings[k] for k in differing if e.settings}) for e in entries
    ]
    kind = "held-out" if rows == "holdout" else rows
    title = f"{len(actions):,} {kind} actions of {len(set(actions.video_ids))} videos"
    if by == "class":
        return Comparison(title, list(_class_rows(entries, runs[0].annotations.space)))
    return Comparison(title, [_row(entry, entries[0]) for entry in entries])


def _finished_runs(work: Work, rows: Rows) -> list[Run]:
    runs = []
    for name in work.run_names():
        try:
            run = Run.open(work, work.root / "runs" / name)
            run.converged_replicas()
            run.require_part(TEST if rows == "test" else HOLDOUT)
        except StoreError as error:
            say(f"Leaving out {name}. {error}")
        else:
            runs.append(run)
    if not runs:
        raise TapJepaError(f"{work.root} has no finished run. Run `tapjepa train-probes` first.")
    # The others are measured against the first.
    return sorted(runs, key=lambda run: run.name != "default")


def _note_trained_test_videos(runs: Sequence[Run]) -> None:
    trained = {video for run in runs for video in run.trained.video_ids}
    if both := sorted(trained.intersection(runs[0].table(TEST).video_ids)):
        say(f"These test videos were trained on, which flatters the figures: {first_few(both)}.")


def _scored_actions(run: Run, rows: Rows) -> Actions:
    actions = run.table(TEST if rows == "test" else HOLDOUT)
    if not actions.annotated:
        raise TapJepaError("The test split has no labels, so it cannot be scored.")
    if rows == "holdout":
        return actions.take(np.flatnonzero(~actions.in_videos(run.videos_also_trained_on)))
    return actions


def _entries(
    fusion: Fusion, name: str, part: Part, by: Breakdown, keys: set[RowKey]
) -> Iterator[_Entry]:
    (run,) = fusion.runs
    settings = run.recipe.model_copy(update={"fusion": fusion.settings}).flat()
    if run.stored.imported:
        settings = {}
    if by == "replica":
        for number in run.converged_replicas():
            alone = Selection.of(run, fusion.settings)._replace(replicas=[number])
            single = Fusion(
                [run], fusion.settings.model_copy(update={"replica_weights": {}}), [alone]
            )
            own = {
                key: settings[key][number % len(settings[key])]
                for key in ("train.learning_rate", "train.weight_decay")
                if settings
            }
            yield _Entry(
                name, settings | own, {"replica": number}, single.results(part).among(keys)
            )
    elif by == "gap":
        views = [EVALUATION, *run.scored_gaps] if part == HOLDOUT else [EVALUATION]
        for view in views:
            gap = run.recipe.window.gap_before("", view) / SECOND_NS
            yield _Entry(
                name, settings, {"gap": gap}, fusion.results(Part(part.rows, view)).among(keys)
            )
    else:
        has_gain = fusion.history if part == TEST else fusion.can_measure_history
        before = fusion.results(part, with_history=False).among(keys) if has_gain else None
        yield _Entry(name, settings, {}, fusion.results(part).among(keys), before)


def _differing(settings: list[dict[str, Any]]) -> list[str]:
    """The extra gaps are left out, since they shape no run."""
    keys = [key for key in settings[0] if key != "clip.extra_gaps"] if settings else []
    return [key for key in keys if any(other[key] != settings[0][key] for other in settings)]


def _row(entry: _Entry, first: _Entry) -> Row:
    results = entry.results
    return Row(
        entry.run,
        entry.settings,
        results.figures(),
        entry.keys,
        difference=None if entry is first else results.figures(minus=first.results),
        history_gain=results.figures(entry.without_history) if entry.without_history else None,
    )


def _class_rows(entries: list[_Entry], space: LabelSpace) -> Iterator[Row]:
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
                "class": space.name(kind, int(present[place])),
                "actions": int(counts[place]),
            }
            for entry, recall in zip(entries, recalls, strict=True):
                figures = {
                    metric: Figure(float(values[place])) for metric, values in recall.items()
                }
                yield Row(entry.run, entry.settings, {kind: figures}, keys)
