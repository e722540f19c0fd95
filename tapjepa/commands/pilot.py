"""`tapjepa pilot`: each arm's accuracy on a sample, beside what the whole job would cost."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from tapjepa.commands.check.estimates import describe_rates, format_flops
from tapjepa.commands.check.job_cost import JobCost, Rates
from tapjepa.commands.formats import as_json_text
from tapjepa.core.data.annotations import Annotations
from tapjepa.core.data.labels import LabelSpace
from tapjepa.core.recipe import Recipe
from tapjepa.core.scoring.metrics import Figure
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.request import Request
from tapjepa.core.system.console import format_bytes, format_table
from tapjepa.extract.options import Options
from tapjepa.extract.plan import Plan, encoder_width
from tapjepa.pilot.trial import Figures, Trial, arms_around, sample_of

COLUMNS = {
    "clip.resolution": "px",
    "backbone.depth": "depth",
    "backbone.predictor": "predictor",
    "backbone.products": "products",
    "cache.bits": "bits",
}


class Price(NamedTuple):
    """What extraction and one run would take, on the whole dataset."""

    flops: float
    bytes: int
    hours: float


class Row(NamedTuple):
    """One arm's results. `change` is its difference from the recipe as it was given."""

    recipe: Recipe
    figures: Figures
    change: Figures | None
    price: Price


class Report(NamedTuple):
    """What a pilot found. `sets` is None where the sample cannot tell the arms apart."""

    trial: Trial
    rates: Rates
    rows: list[Row]
    sets: list[str] | None
    reason: str


def pilot(
    request: Request, data_roots: list[Path], actions: int, rates: Rates, options: Options
) -> Report:
    """Try the arms around a request's recipe. Nothing is stored."""
    request = replace(request, annotations=_with_training_labels_alone(request.annotations))
    sample, arms = sample_of(request, actions), arms_around(request.recipe)
    prices = _prices_of(request, arms, rates)
    trial = Trial.run(request, arms, sample, data_roots, options)
    given = trial.arms[0]
    rows = [
        Row(arm, trial.figures(own), None if own is given else trial.figures(own, given), price)
        for arm, own, price in zip(arms, trial.arms, prices, strict=True)
    ]
    chosen, reason = trial.choose(sorted(range(len(arms)), key=prices.__getitem__))
    sets = None if chosen is None else _sets_towards(arms[chosen], request.recipe)
    return Report(trial, rates, rows, sets, reason)


def _prices_of(request: Request, arms: Sequence[Recipe], rates: Rates) -> list[Price]:
    """The price of each arm. All the arms must want the same clips as the request."""
    width, prices = encoder_width(request.recipe.backbone), []
    with tempfile.TemporaryDirectory() as nowhere:
        given = Plan.of(Path(nowhere), request, width)
        for arm in arms:
            plan = replace(
                given, request=replace(request, recipe=arm), layout=Layout.of(arm, width)
            )
            cost = JobCost.of(plan)
            seconds = max(cost.extraction(rates).values()) + max(cost.training(rates).values())
            flops = cost.extraction_flops + cost.training_flops
            prices.append(Price(flops, plan.needed_bytes, seconds / 3600))
    return prices


def _with_training_labels_alone(annotations: Annotations) -> Annotations:
    """Hide every label but train's. Other rows get the first class, so they are still priced."""
    splits = {
        split: replace(
            actions, annotated={f: np.zeros_like(n) for f, n in actions.annotated.items()}
        )
        for split, actions in annotations.splits.items()
    }
    splits["train"] = train = annotations.split("train")
    names = {f: annotations.space.names[f][: n.max() + 1] for f, n in train.annotated.items()}
    return replace(annotations, splits=splits, space=LabelSpace(names))


def _sets_towards(arm: Recipe, given: Recipe) -> list[str]:
    own = given.flat()
    return [f"{key}={_text(value)}" for key, value in arm.flat().items() if value != own[key]]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else orjson.dumps(value).decode()


def as_text(report: Report) -> str:
    """A table of the arms, and the advice."""
    trial, actions = report.trial, report.trial.actions
    header = [*COLUMNS.values(), "top-1", "change", "log-loss", "change", "FLOPs", "hours", "store"]
    table = [header]
    for recipe, figures, change, price in report.rows:
        settings = recipe.flat()
        table.append(
            [
                *(_text(settings[key]) for key in COLUMNS),
                f"{figures.top1.value:.1f}",
                signed(change.top1, 1) if change else "as given",
                f"{figures.log_loss.value:.2f}",
                signed(change.log_loss, 2) if change else "",
                format_flops(price.flops),
                f"{price.hours:,.3g}",
                format_bytes(price.bytes),
            ]
        )
    baseline = trial.figures(trial.baseline)
    fields = " and ".join(actions.annotated)
    lines = [
        f"The {fields} of {len(actions):,} training actions, cross-validated over their "
        f"{len(set(actions.video_ids)):,} videos. Changes are from the first row, with paired 95% "
        "intervals.",
        format_table(table, text_columns=len(COLUMNS)),
        f"Guessing by frequency gives a top-1 of {baseline.top1.value:.1f}, and a log-loss of "
        f"{baseline.log_loss.value:.2f}.\n"
        f"Costs are for the whole dataset and one run, with {describe_rates(report.rates)}.",
        _advice(report),
    ]
    return "\n\n".join(lines)


def signed(figure: Figure, digits: int) -> str:
    """A change and its interval, as in "+1.5 [-0.2, +3.1]"."""
    value, low, high = (f"{number:+.{digits}f}" for number in figure)
    return f"{value} [{low}, {high}]"


def _advice(report: Report) -> str:
    if report.sets is None:
        return (
            f"This sample cannot tell the arms apart: {report.reason}. Keep the recipe as it is, "
            "or try more --actions."
        )
    sets = " ".join(f"--set {assignment}" for assignment in report.sets)
    return f"Recommended: {sets or 'the recipe as it is'}\n{report.reason}"


def as_json(report: Report) -> str:
    """The arms and the advice as JSON."""

    def described(figures: Figures) -> dict[str, Any]:
        values = {name: figure.value for name, figure in figures._asdict().items()}
        return values | {"intervals": {n: list(f[1:]) for n, f in figures._asdict().items()}}

    trial = report.trial
    arms = [
        {
            "settings": {key: recipe.flat()[key] for key in COLUMNS},
            **described(figures),
            "difference": described(change) if change else None,
            **price._asdict(),
        }
        for recipe, figures, change, price in report.rows
    ]
    return as_json_text(
        {
            "actions": len(trial.actions),
            "videos": len(set(trial.actions.video_ids)),
            "arms": arms,
            "baseline": described(trial.figures(trial.baseline)),
            "conclusive": report.sets is not None,
            "recommended": report.sets or [],
            "advice": _advice(report),
        }
    )
