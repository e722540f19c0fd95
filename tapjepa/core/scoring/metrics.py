"""Mean top-5 recall (MT5R), as the official evaluator computes it, and its intervals."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from tapjepa.core.data.annotations import Actions, Annotations, Ints, Mask
from tapjepa.core.data.classes import Classes, Floats, field_labels
from tapjepa.core.recipe import FIELDS, FieldName

Subset = Literal["overall", "unseen", "tail"]
SUBSETS: tuple[Subset, ...] = get_args(Subset)
RESAMPLES = 1000

Hits = Mapping[FieldName, Mask]
"""For each field, whether each row's label is in its top 5."""
Figure = tuple[float, float, float]
"""A percentage and the ends of its 95% interval. All are NaN where no row counts."""
Figures = dict[Subset, dict[FieldName, Figure]]


def top_columns(scores: NDArray[np.floating], count: int = 5) -> Ints:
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


def top_labels(scores: Floats, classes: Classes) -> dict[FieldName, Ints]:
    return {f: classes.labels[f][top_columns(part)] for f, part in classes.by_field(scores).items()}


def hits_of(top: Mapping[FieldName, Ints], actions: Actions) -> Hits:
    truth = field_labels(actions.verbs, actions.nouns)
    return {
        field: np.asarray((top[field] == truth[field][:, None]).any(axis=1)) for field in FIELDS
    }


def class_recall(hits: NDArray[np.generic], labels: Ints) -> tuple[Ints, NDArray[np.float64]]:
    """The classes present, and the top-5 recall of each."""
    present, index, counts = np.unique(labels, return_inverse=True, return_counts=True)
    return present, np.bincount(index, hits.astype(float)) / counts


def mt5r(hits: NDArray[np.generic], labels: Ints) -> float:
    return 100 * float(class_recall(hits, labels)[1].mean()) if len(labels) else np.nan


def with_interval(hits: NDArray[np.generic], labels: Ints, videos: NDArray[np.str_]) -> Figure:
    """MT5R with a bootstrap over videos. A difference of two sets of hits gives a paired one."""
    if not len(labels):
        return np.nan, np.nan, np.nan
    video, label = (np.unique(column, return_inverse=True)[1] for column in (videos, labels))
    count = video.max() + 1
    totals = np.zeros((2, count, label.max() + 1))
    np.add.at(totals[0], (video, label), hits)
    np.add.at(totals[1], (video, label), 1)
    resamples = np.random.default_rng(0).multinomial(count, np.full(count, 1 / count), RESAMPLES)
    found, rows = resamples @ totals
    means = 100 * (found / np.maximum(rows, 1)).sum(axis=1) / (rows > 0).sum(axis=1)
    # A resample loses rare classes, which shifts its mean, so only the spread is kept.
    estimate = mt5r(hits, labels)
    low, high = np.percentile(means, [2.5, 97.5]) - means.mean() + estimate
    return estimate, max(float(low), 0.0 if hits.dtype == bool else -100.0), min(float(high), 100.0)


def nine_figures(
    hits: Hits, actions: Actions, annotations: Annotations, minus: Hits | None = None
) -> Figures:
    """Every row counts, also one whose action never occurs in training."""
    labels, videos = field_labels(actions.verbs, actions.nouns), np.array(actions.video_ids)
    tail_verb = np.isin(actions.verbs, annotations.tail_verbs)
    tail_noun = np.isin(actions.nouns, annotations.tail_nouns)
    tail = {"verb": tail_verb, "noun": tail_noun, "action": tail_verb | tail_noun}
    unseen = np.isin(actions.participant_ids, annotations.unseen_participants)
    figures: Figures = {subset: {} for subset in SUBSETS}
    for field in FIELDS:
        values = hits[field].astype(int) - minus[field] if minus else hits[field]
        for subset, rows in zip(SUBSETS, (np.ones_like(unseen), unseen, tail[field]), strict=True):
            figures[subset][field] = with_interval(values[rows], labels[field][rows], videos[rows])
    return figures


def format_figure(figure: Figure) -> str:
    return "-" if np.isnan(figure[0]) else "{:.2f} [{:.1f}, {:.1f}]".format(*figure)


def format_table(title: str, rows: Mapping[Any, Mapping[FieldName, Figure]]) -> str:
    lines = [[title, *FIELDS]]
    lines += [[name, *(format_figure(row[f]) for f in FIELDS)] for name, row in rows.items()]
    width = max(len(line[0]) for line in lines)
    return "\n".join(f"{name:<{width}}" + "".join(f"{c:>22}" for c in row) for name, *row in lines)
