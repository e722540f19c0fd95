"""One self-contained HTML page about a run, or about held-out results alone."""

import base64
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tapjepa.core.data.labels import LabelSpace
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import FusionSettings, Recipe
from tapjepa.core.scoring.metrics import class_mean, leading_metric, subset_figures
from tapjepa.core.store.replicas import EpochEntry
from tapjepa.core.store.runs import HOLDOUT, TEST, Run
from tapjepa.core.system.files import write_bytes
from tapjepa.fuse.continuous.figures import (
    ASKED_RATES,
    NO_VIDEO,
    Outcomes,
    measures,
    unseen_outcomes,
)
from tapjepa.fuse.figures.confusion import confusions
from tapjepa.fuse.figures.summary import BALANCED, MODEL, PAPER, Summary, Table, against_baseline
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.members import Selection
from tapjepa.fuse.results import METRIC_NAMES, Metric, MetricFigures, Results
from tapjepa.report import charts
from tapjepa.report.examples import choose_examples


def fusion_so_far(run: Run, settings: FusionSettings) -> Fusion:
    """A finished run's fusion; or, for a run that is still training, its latest epoch's."""
    if not run.replicas_that_are("unfinished"):
        return Fusion([run], settings)
    unweighted = {"replica_weights": {}, "epoch_weights": {}, "history": "off"}
    return Fusion([run], settings.model_copy(update=unweighted), [Selection.so_far(run)])


def write_report(fusion: Fusion, out: Path, data_roots: Sequence[Path]) -> None:
    """Write the page of one run. It shows frames if the videos are under `data_roots`."""
    _require_html(out)
    (selection,) = fusion.selections
    run, settings = selection.run, fusion.fit.settings
    content = {
        "title": run.name,
        "run": run,
        "selection": selection,
        "fields": run.classes.fields,
        "actions": fusion.held_out,
        "fusion": settings,
        "mixtures": fusion.ensemble().mixtures(settings),
        "curves": _curves(run, fusion) if run.has_probes else {},
        "settings": run.settings_under(fusion.settings),
        "defaults": Recipe().flat(),
    }
    if len(fusion.held_out):
        content |= _held_out_results(Summary(fusion), data_roots)
    if selection.is_continuous:
        content |= _continuous_content(*unseen_outcomes([selection], HOLDOUT))
    _render("run.html", content, out)


def write_results_report(
    title: str,
    folds: Sequence[Run],
    results: Results,
    baseline: Results,
    space: LabelSpace,
    out: Path,
) -> None:
    """Write the page of a cross-validation. `baseline` is the frequency baseline's results."""
    _require_html(out)
    content = {"title": title} | _results_content(results, baseline, space)
    if any(run.recipe.continuous.enabled for run in folds):
        selections = [Selection.of(run, run.recipe.fusion) for run in folds]
        content |= _continuous_content(*unseen_outcomes(selections, TEST))
    _render("results.html", content, out)


def _require_html(out: Path) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise TapJepaError(f"--out must end in .html, and {out} does not.")


def _render(template: str, content: dict[str, Any], out: Path) -> None:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    templates.tests["nan"] = math.isnan
    write_bytes(out, templates.get_template(template).render(content).encode())


def _curves(run: Run, fusion: Fusion) -> dict[str, bytes]:
    shown = set(run.replica_numbers) - set(run.replicas_that_are("diverged"))
    logs = {number: run.replicas[number].log(EpochEntry) for number in sorted(shown)}
    curves = {"Training loss": {n: [entry.loss for entry in log] for n, log in logs.items()}}
    # The first release logged no top-1.
    has_top1 = all(entry.top1 for log in logs.values() for entry in log)
    metric: Metric = leading_metric(fusion.space) if has_top1 else "mt5r"
    for field in run.classes.fields if len(fusion.held_out) else ():
        lines = {n: [getattr(entry, metric).get(field) for entry in log] for n, log in logs.items()}
        curves[f"Held-out {field} {METRIC_NAMES[metric]}"] = lines
    fused = fusion.settings.epochs(run.recipe.train.epoch_count)
    return {title: charts.by_epoch(title, lines, fused) for title, lines in curves.items()}


def _results_content(results: Results, baseline: Results, space: LabelSpace) -> dict[str, Any]:
    metric = leading_metric(space)
    leading = against_baseline(results, baseline, metric)
    return {
        "fields": space.fields,
        "actions": results.actions,
        "metric": METRIC_NAMES[metric],
        "tables": {
            f"{_heading(metric)} against the baseline": _capitalised(leading),
            "Every metric": _by_metric(results.figures()),
        },
        "participants": _by_participant(results, metric),
        "confusions": confusions(results, space),
    }


def _continuous_content(model: Outcomes, baseline: Outcomes) -> dict[str, Any]:
    if not len(model["video"]):
        return {}
    columns = {MODEL.capitalize(): measures(model), NO_VIDEO.capitalize(): measures(baseline)}
    curves = {
        name: [
            [found[f"{key}_at_{rate:g}"] for rate in ASKED_RATES]
            for key in ("false_alarms", "caught")
        ]
        for name, some in columns.items()
        if (found := {measure.key: measure.figure.value for measure in some})
    }
    return {"continuous": columns, "alerts_chart": charts.starts_caught(curves)}


def _held_out_results(summary: Summary, data_roots: Sequence[Path]) -> dict[str, Any]:
    fusion, results = summary.fusion, summary.results
    steps = [step for step in (PAPER, BALANCED) if step in summary.hits]
    is_success = results.hits(leading_metric(fusion.space))["action"]
    content = _results_content(results, summary.baseline, fusion.space)
    return content | {
        "tables": content["tables"] | _fusion_tables(summary),
        "unseen": fusion.annotations.unseen_participants,
        "history_note": summary.history_note(),
        "recall": {
            field: charts.recall_by_frequency(
                field, fusion.ensemble().classes, labels, {s: summary.hits[s][field] for s in steps}
            )
            for field, labels in results.actions.labels.items()
        },
        "examples": {
            "Successes": choose_examples(summary, is_success, data_roots),
            "Failures": choose_examples(summary, ~is_success, data_roots),
        },
    }


def _fusion_tables(summary: Summary) -> dict[str, Table]:
    results, annotations = summary.results, summary.fusion.annotations
    tables = {"MT5R after each step": _capitalised(summary.figures)}
    if summary.fusion.can_measure_history:
        tables["History's gain"] = _by_metric(results.figures(summary.results_without_history))
    if annotations.unseen_participants or any(annotations.tail_classes.values()):
        subsets = subset_figures(results.hits("mt5r"), results.actions, annotations)
        tables["MT5R by subset"] = {name.capitalize(): row for name, row in subsets.items()}
    return tables


def _capitalised(table: Table) -> Table:
    return {name.capitalize(): row for name, row in table.items()}


def _heading(metric: Metric) -> str:
    return METRIC_NAMES[metric].replace("top", "Top")


def _by_metric(figures: MetricFigures) -> Table:
    return {
        _heading(metric): {field: some[metric] for field, some in figures.items()}
        for metric in METRIC_NAMES
    }


def _by_participant(results: Results, metric: Metric) -> dict[str, dict[str, float]]:
    actions, hits, table = results.actions, results.hits(metric), {}
    participants = np.array(actions.participant_ids)
    for participant in sorted(set(actions.participant_ids)):
        rows = participants == participant
        table[participant] = {"actions": rows.sum()} | {
            str(field): class_mean(hits[field][rows], labels[rows])
            if metric == "mt5r"
            else 100 * hits[field][rows].mean()
            for field, labels in actions.labels.items()
        }
    return table
