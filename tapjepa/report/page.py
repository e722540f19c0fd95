"""One self-contained HTML page about a run."""

import base64
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tapjepa.core.data.labels import FieldName
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import FusionSettings, Recipe
from tapjepa.core.scoring.metrics import Figure, class_mean, subset_figures
from tapjepa.core.store.replicas import EpochEntry
from tapjepa.core.store.runs import Run
from tapjepa.core.system.files import write_bytes
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.members import Selection
from tapjepa.fuse.results import METRIC_NAMES, MetricFigures, Results
from tapjepa.fuse.summary import BALANCED, PAPER, Summary
from tapjepa.report import charts
from tapjepa.report.examples import choose_examples

Table = dict[str, dict[FieldName, Figure]]


def fusion_so_far(run: Run, settings: FusionSettings) -> Fusion:
    """A finished run's fusion; or that of the latest epoch, for one that is still training."""
    if not run.replicas_that_are("unfinished"):
        return Fusion([run], settings)
    unweighted = {"replica_weights": {}, "epoch_weights": {}, "history": "off"}
    return Fusion([run], settings.model_copy(update=unweighted), [Selection.so_far(run)])


def write_report(fusion: Fusion, out: Path, data_roots: Sequence[Path]) -> None:
    """Write the page of one run. It shows frames if the videos are under `data_roots`."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise TapJepaError(f"--out must end in .html, and {out} does not.")
    (selection,) = fusion.selections
    run, settings = selection.run, fusion.fit.settings
    content = {
        "run": run,
        "selection": selection,
        "fields": run.classes.fields,
        "actions": fusion.held_out,
        "fusion": settings,
        "mixtures": fusion.ensemble().mixtures(settings),
        "curves": {} if run.stored.imported else _curves(run, fusion),
        "settings": run.recipe.model_copy(update={"fusion": fusion.settings}).flat(),
        "defaults": Recipe().flat(),
    }
    if len(fusion.held_out):
        content |= _held_out_results(Summary(fusion), data_roots)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    templates.tests["nan"] = math.isnan
    write_bytes(out, templates.get_template("report.html").render(content).encode())


def _curves(run: Run, fusion: Fusion) -> dict[str, bytes]:
    shown = set(run.replica_numbers) - set(run.replicas_that_are("diverged"))
    logs = {number: run.replicas[number].log(EpochEntry) for number in sorted(shown)}
    curves = {"Training loss": {n: [entry.loss for entry in log] for n, log in logs.items()}}
    for field in run.classes.fields if len(fusion.held_out) else ():
        lines = {n: [entry.mt5r.get(field) for entry in log] for n, log in logs.items()}
        curves[f"Held-out {field} MT5R"] = lines
    fused = fusion.settings.epochs(run.recipe.train.epochs)
    return {title: charts.by_epoch(title, lines, fused) for title, lines in curves.items()}


def _held_out_results(summary: Summary, data_roots: Sequence[Path]) -> dict[str, Any]:
    fusion, results = summary.fusion, summary.results
    steps, final = (
        [step for step in (PAPER, BALANCED) if step in summary.hits],
        results.hits("mt5r"),
    )
    return {
        "tables": _tables(summary),
        "history_note": summary.history_note(),
        "recall": {
            field: charts.recall_by_frequency(
                field, fusion.ensemble().classes, labels, {s: summary.hits[s][field] for s in steps}
            )
            for field, labels in results.actions.labels.items()
        },
        "participants": _by_participant(results),
        "examples": {
            "Successes": choose_examples(summary, final["action"], data_roots),
            "Failures": choose_examples(summary, ~final["action"], data_roots),
        },
    }


def _tables(summary: Summary) -> dict[str, Table]:
    results, annotations = summary.results, summary.fusion.annotations
    tables = {
        "The whole fusion": _by_metric(results.figures()),
        "MT5R after each step": {step.capitalize(): row for step, row in summary.figures.items()},
    }
    if summary.fusion.can_measure_history:
        tables["History's gain"] = _by_metric(results.figures(summary.results_without_history))
    if annotations.unseen_participants or any(annotations.tail_classes.values()):
        subsets = subset_figures(results.hits("mt5r"), results.actions, annotations)
        tables["MT5R by subset"] = {name.capitalize(): row for name, row in subsets.items()}
    return tables


def _by_metric(figures: MetricFigures) -> Table:
    return {
        name.replace("top", "Top"): {field: some[metric] for field, some in figures.items()}
        for metric, name in METRIC_NAMES.items()
    }


def _by_participant(results: Results) -> dict[str, dict[str, float]]:
    actions, hits, table = results.actions, results.hits("mt5r"), {}
    participants = np.array(actions.participant_ids)
    for participant in sorted(set(actions.participant_ids)):
        rows = participants == participant
        table[participant] = {"actions": rows.sum()} | {
            str(field): class_mean(hits[field][rows], labels[rows])
            for field, labels in actions.labels.items()
        }
    return table
