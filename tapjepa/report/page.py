"""One self-contained HTML page about a run."""

import base64
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from tapjepa.core.data.classes import field_labels
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import FIELDS
from tapjepa.core.scoring.metrics import Hits, mt5r
from tapjepa.core.system.files import write_bytes
from tapjepa.fuse.holdout import BALANCED, PAPER, Holdout
from tapjepa.report import charts
from tapjepa.report.examples import choose_examples


def write_report(holdout: Holdout, out: Path, data_roots: Sequence[Path]) -> None:
    if out.suffix.lower() not in (".html", ".htm"):
        raise TapJepaError(f"--out must end in .html, and {out} does not.")
    (run,) = holdout.runs
    settings = holdout.fit.settings
    content = {
        "run": run,
        "fields": FIELDS,
        "actions": holdout.actions,
        "fusion": settings,
        "mixtures": holdout.ensemble.mixtures(settings),
        "fused_epochs": settings.epochs(run.recipe.train.epochs),
        "curves": _curves(holdout),
    }
    if len(holdout.actions):
        content |= _held_out_results(holdout, data_roots)
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    templates.filters["base64"] = lambda data: base64.b64encode(data).decode()
    templates.tests["nan"] = math.isnan
    write_bytes(out, templates.get_template("report.html").render(content).encode())


def _curves(holdout: Holdout) -> dict[str, bytes]:
    (run,) = holdout.runs
    logs = {replica: run.log(replica, "epochs") for replica in run.sound_replicas()}
    curves = {"Training loss": {r: [epoch["loss"] for epoch in log] for r, log in logs.items()}}
    for field in FIELDS if len(holdout.actions) else ():
        curves[f"Held-out {field} MT5R"] = {
            replica: [epoch["mt5r"][field] for epoch in log] for replica, log in logs.items()
        }
    fused = holdout.settings.epochs(run.recipe.train.epochs)
    return {title: charts.by_epoch(title, lines, fused) for title, lines in curves.items()}


def _held_out_results(holdout: Holdout, data_roots: Sequence[Path]) -> dict[str, Any]:
    labels = field_labels(holdout.actions.verbs, holdout.actions.nouns)
    steps = [step for step in (PAPER, BALANCED) if step in holdout.hits]
    final = holdout.hits[steps[-1]]
    return {
        "figures": holdout.figures,
        "final": steps[-1],
        "recall": {
            field: charts.recall_by_frequency(
                field,
                holdout.ensemble.classes,
                labels[field],
                {step: holdout.hits[step][field] for step in steps},
            )
            for field in FIELDS
        },
        "participants": _by_participant(holdout, final),
        "examples": {
            "Successes": choose_examples(holdout, final["action"], data_roots),
            "Failures": choose_examples(holdout, ~final["action"], data_roots),
        },
    }


def _by_participant(holdout: Holdout, hits: Hits) -> dict[str, dict[str, float]]:
    actions, results = holdout.actions, {}
    labels = field_labels(actions.verbs, actions.nouns)
    for participant in sorted(set(actions.participant_ids)):
        rows = np.array(actions.participant_ids) == participant
        results[participant] = {"actions": rows.sum()} | {
            str(field): mt5r(hits[field][rows], labels[field][rows]) for field in FIELDS
        }
    return results
