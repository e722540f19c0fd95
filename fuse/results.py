"""A model's top-1, top-5 and MT5R, each by the ranking that suits it."""

from dataclasses import dataclass
from typing import Literal, Self

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import Actions, RowKey
from tapjepa.core.data.labels import Classes, FieldName, Labels
from tapjepa.core.scoring.metrics import (
    Figure,
    Hits,
    accuracy_figure,
    class_mean_figure,
    hits_of,
    top_labels,
)

Metric = Literal["top1", "top5", "mt5r"]
METRIC_NAMES: dict[Metric, str] = {"top1": "top-1", "top5": "top-5", "mt5r": "MT5R"}
MetricFigures = dict[FieldName, dict[Metric, Figure]]


@dataclass(frozen=True)
class Results:
    """The five best labels for some labelled actions."""

    actions: Actions
    plain: Labels
    """Likeliest first, for accuracy."""
    final: Labels
    """As the challenge file ranks, for class means: balanced, unless that is switched off."""

    @classmethod
    def by_frequency(cls, actions: Actions, classes: Classes) -> Self:
        """The baseline that always answers with the most frequent training classes."""
        best = top_labels(classes.priors[None], classes)
        top = {field: labels.repeat(len(actions), axis=0) for field, labels in best.items()}
        return cls(actions, top, top)

    def take(self, rows: Ints) -> Self:
        """The results of these rows."""
        plain, final = (
            {f: top[rows] for f, top in kind.items()} for kind in (self.plain, self.final)
        )
        return type(self)(self.actions.take(rows), plain, final)

    def among(self, keys: set[RowKey]) -> Self:
        """The results of the actions that have these keys."""
        return self.take(self.actions.rows_among(keys))

    def hits(self, metric: Metric) -> Hits:
        """Which rows a metric counts as right."""
        top = self.final if metric == "mt5r" else self.plain
        return hits_of(top, self.actions, among=1 if metric == "top1" else 5)

    def figures(self, minus: Results | None = None) -> MetricFigures:
        """Every field's metrics; or their paired differences from `minus`, on the same rows."""
        videos, figures = self.actions.video_ids, MetricFigures()
        for metric in METRIC_NAMES:
            hits, others = self.hits(metric), minus and minus.hits(metric)
            for field, labels in self.actions.labels.items():
                values = hits[field].astype(int) - others[field] if others else hits[field]
                figures.setdefault(field, {})[metric] = (
                    class_mean_figure(values, labels, videos)
                    if metric == "mt5r"
                    else accuracy_figure(values, videos)
                )
        return figures
