"""Reranking classes by what is remembered. All classes share a few weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from tapjepa.core.arrays import Floats
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.labels import Classes, FieldName, split_codes
from tapjepa.core.errors import TapJepaError
from tapjepa.fuse.balance import is_pair
from tapjepa.fuse.memory import HALF_LIVES_NS

SMOOTHING_ACTIONS = 10.0

HistoryWeights = Mapping[FieldName, Floats]
"""For each field: the weight of the clip's own evidence, and then those of the features."""


@dataclass(frozen=True)
class History:
    """What tends to follow what, as learnt from the training labels."""

    classes: Classes
    lifts: Floats
    """[half-life, earlier annotated class, class]: how much likelier than usual it follows."""

    @classmethod
    def learn(cls, classes: Classes, trained: Iterable[Actions], gap_ns: int) -> Self:
        """Each action counts what went on before its cut-off, faded as the memory fades it."""
        earlier_spans = classes.annotated.spans
        shape = (sum(classes.sizes), len(HALF_LIVES_NS), sum(classes.annotated.sizes))
        counts = np.zeros(shape, np.float32)
        for actions in trained:
            columns = classes.true_columns(actions.labels)
            for rows in actions.rows_by_video().values():
                video = actions.take(rows)
                is_class = np.zeros((len(rows), shape[2]), np.float32)
                np.put_along_axis(is_class, columns[rows, : len(earlier_spans)], 1, axis=1)
                before = (_faded_durations(video, gap_ns) @ is_class).swapaxes(0, 1)
                for row, own in zip(columns[rows], before, strict=True):
                    counts[row] += own
        counts = counts.transpose(1, 2, 0)
        totals = counts[..., classes.spans[classes.fields[0]]].sum(axis=-1, keepdims=True)
        lifts = (counts / classes.priors + SMOOTHING_ACTIONS) / (totals + SMOOTHING_ACTIONS)
        return cls(classes, np.ascontiguousarray(lifts, np.float32))

    def features(self, recalled: Floats) -> dict[FieldName, Floats]:
        """For each field, [feature, row, class], from memories [row, half-life, class]."""
        recalled = recalled.swapaxes(0, 1)
        kinds = [np.log1p(recalled / self.classes.priors), recalled]
        for span in self.classes.annotated.spans.values():
            expected = recalled[..., span] @ self.lifts[:, span]
            kinds.append(np.log(expected, out=np.zeros_like(expected), where=expected > 0))
        return self.classes.by_field(np.concatenate(kinds))

    def rerank(self, log_p: Floats, recalled: Floats, weights: HistoryWeights) -> Floats:
        """Log probabilities [row, class] that take history into account."""
        features, reranked = self.features(recalled), np.empty_like(log_p)
        for field, span in self.classes.spans.items():
            sources = feature_sources(field, self.classes)
            wanted = 1 + sum(len(features[source]) for source in sources)
            if len(weights.get(field, ())) != wanted:
                raise TapJepaError(f"fusion.history_weights.{field} needs {wanted} values.")
            scores = weights[field][0] * log_p[:, span]
            own_weights = np.split(weights[field][1:], len(sources))
            for (source, columns), some in zip(sources.items(), own_weights, strict=True):
                scores += np.tensordot(some, features[source], axes=1)[:, columns]
            scores -= scores.max(axis=1, keepdims=True)
            reranked[:, span] = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
        return reranked


def feature_sources(field: FieldName, classes: Classes) -> dict[FieldName, np.ndarray]:
    """The fields whose features a field's classes take, and which column each class takes."""
    sources = {field: np.arange(len(classes.counts[field]))}
    if is_pair(field, classes):
        sources["verb"], sources["noun"] = split_codes(classes.labels["action"])
    return sources


def _faded_durations(video: Actions, gap_ns: int) -> Floats:
    """[half-life, action, earlier action]: each one's part of the faded time before a cut-off."""
    cutoffs = (video.start_ns - gap_ns)[:, None]
    ages = [(cutoffs - times).clip(min=0) for times in (video.ends_ns(), video.start_ns)]
    at_end, at_start = (np.exp2(-(age / HALF_LIVES_NS[:, None, None]).astype("f4")) for age in ages)
    faded = (at_end - at_start).clip(min=0)
    return np.asarray(faded / faded.sum(axis=-1, keepdims=True).clip(min=1e-20))
