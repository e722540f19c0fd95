"""Top-k accuracy and mean top-5 recall (MT5R), with their intervals. All are in percent."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapjepa.core.arrays import Doubles, Ints, Logits, Mask
from tapjepa.core.data.annotations import Actions, Annotations
from tapjepa.core.data.labels import Classes, FieldName, Labels, LabelSpace

Subset = Literal["overall", "unseen", "tail"]
FEW_CLASSES = 50
"""With this many classes, five blind guesses are right one time in ten."""
RESAMPLES = 1000
NORMAL_975 = 1.96
STUDENT_975 = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447)
"""Student's quantiles for 1 to 6 degrees of freedom. For more, a series is within 0.5%."""

Hits = Mapping[FieldName, Mask]
"""For each field, whether each row's label is among its best classes."""


class Figure(NamedTuple):
    """A percentage and the ends of its 95% interval. What cannot be known is NaN."""

    value: float
    low: float = np.nan
    high: float = np.nan

    def __str__(self) -> str:
        if np.isnan(self.value):
            return "-"
        interval = "" if np.isnan(self.low) else f" [{self.low:.1f}, {self.high:.1f}]"
        return f"{self.value:.2f}{interval}"


Figures = dict[Subset, dict[FieldName, Figure]]


def leading_metric(space: LabelSpace) -> Literal["top1", "mt5r"]:
    """The metric to show first. Where few actions are possible, any five guesses do well."""
    return "top1" if math.prod(space.sizes) <= FEW_CLASSES else "mt5r"


def top_columns(scores: Logits, count: int = 5) -> Ints:
    """The best columns of scores [clip, class], best first. Ties go to the lower column."""
    count = min(count, scores.shape[1])
    threshold = np.partition(scores, -count, axis=1)[:, -count, None]
    chosen = scores >= threshold
    for row in np.flatnonzero(chosen.sum(axis=1) > count):
        tied = np.flatnonzero(scores[row] == threshold[row])
        chosen[row, tied[count - chosen[row].sum() :]] = False
    columns = np.nonzero(chosen)[1].reshape(len(scores), count)
    order = np.argsort(-np.take_along_axis(scores, columns, 1), axis=1, kind="stable")
    return np.take_along_axis(columns, order, 1)


def top_labels(scores: Logits, classes: Classes) -> Labels:
    """Each field's five best labels [clip, 5], best first."""
    return {f: classes.labels[f][top_columns(part)] for f, part in classes.by_field(scores).items()}


def hits_of(top: Labels, actions: Actions, among: int = 5) -> Hits:
    """Whether each action's label is among its first few top labels."""
    truth = actions.labels
    return {f: np.asarray((top[f][:, :among] == truth[f][:, None]).any(axis=1)) for f in top}


def class_recall(hits: NDArray[Any], labels: Ints) -> tuple[Ints, Doubles]:
    """The classes present, and for each class the fraction of its rows that are hits."""
    present, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return present, np.bincount(index, hits.astype(float)) / counts


def class_mean(hits: NDArray[Any], labels: Ints) -> float:
    """Recall, averaged over the classes present. With top-5 hits, this is MT5R."""
    return 100 * float(class_recall(hits, labels)[1].mean()) if len(labels) else np.nan


def class_mean_figure(hits: NDArray[Any], labels: Ints, videos: Sequence[str]) -> Figure:
    """`class_mean` with a bootstrap over videos. A difference of hits gives a paired interval."""
    estimate = class_mean(hits, labels)
    video, label = (np.unique(column, return_inverse=True)[1] for column in (videos, labels))
    count = len(set(videos))
    if count < 2:
        return Figure(estimate)
    totals = np.zeros((2, count, label.max() + 1))
    np.add.at(totals[0], (video, label), hits)
    np.add.at(totals[1], (video, label), 1)
    resamples = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    found, rows = resamples @ totals
    means = 100 * (found / np.maximum(rows, 1)).sum(axis=1) / (rows > 0).sum(axis=1)
    # A resample loses rare classes, which shifts its mean, so only the spread is kept.
    spread = np.abs(np.percentile(means, [2.5, 97.5]) - means.mean()) * widening(count)
    below, above = np.maximum(spread, NORMAL_975 * _error_of_independent_rows(hits, label)).tolist()
    least = 0.0 if hits.dtype == bool else -100.0
    return Figure(estimate, max(estimate - below, least), min(estimate + above, 100.0))


def widening(videos: int) -> float:
    """The factor that makes a bootstrap over few videos as wide as Student's interval."""
    z, freedom = NORMAL_975, videos - 1
    series = z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)
    student = STUDENT_975[freedom - 1] if freedom <= len(STUDENT_975) else series
    # With two videos even the furthest resamples are only √2 standard errors out.
    reach = math.sqrt(2) if videos == 2 else z
    return student / reach * math.sqrt(videos / freedom)


def _error_of_independent_rows(hits: NDArray[Any], label: Ints) -> float:
    """The standard error of a class mean if rows were independent.

    It is a floor for the bootstrap's error, which is too low where videos agree by luck.
    """
    rows = np.bincount(label)
    deviations = hits - (np.bincount(label, hits.astype(float)) / rows)[label]
    return 100 * math.sqrt((np.bincount(label, deviations**2) / rows**2).sum()) / len(rows)


def accuracy_figure(hits: NDArray[Any], videos: Sequence[str]) -> Figure:
    """The mean of hits over rows, which is the class mean if all rows are of one class."""
    return class_mean_figure(hits, np.zeros(len(hits), np.int64), videos)


def subset_figures(
    hits: Hits, actions: Actions, annotations: Annotations, minus: Hits | None = None
) -> Figures:
    """MT5R overall, on the unseen participants and on the tail; or its change from `minus`.

    Every row counts, even if its action never occurs in training.
    """
    tail = {
        field: np.isin(labels, annotations.tail_classes.get(field, []))
        for field, labels in actions.annotated.items()
    }
    tail["action"] = np.logical_or.reduce(list(tail.values()))
    unseen = np.isin(actions.participant_ids, annotations.unseen_participants)
    videos = np.array(actions.video_ids)
    figures: Figures = {"overall": {}, "unseen": {}, "tail": {}}
    for field, labels in actions.labels.items():
        values = hits[field].astype(int) - minus[field] if minus else hits[field]
        for subset, rows in zip(figures, (np.ones_like(unseen), unseen, tail[field]), strict=True):
            figure = class_mean_figure(values[rows], labels[rows], videos[rows].tolist())
            figures[subset][field] = figure
    return figures
