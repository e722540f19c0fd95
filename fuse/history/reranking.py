"""Reranking classes by what is remembered. All classes share a few weights."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from tapjepa.core.arrays import Floats
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.labels import Classes, FieldName
from tapjepa.core.errors import TapJepaError
from tapjepa.fuse.history.recall import HALF_LIVES_NS

SMOOTHING_ACTIONS = 10.0
PRESENCE_GAIN = 5.0

HistoryWeights = Mapping[FieldName, Floats]
"""For each field: the weight of the clip's own evidence, and then each feature's weight."""


@dataclass(frozen=True)
class History:
    """What tends to follow what, as learnt from the training labels."""

    classes: Classes
    log_lifts: Floats
    """[half-life, earlier annotated class, class]: log(P(class | earlier class) / P(class))."""

    @classmethod
    def learn(cls, classes: Classes, trained: Iterable[Actions], gap_ns: int) -> Self:
        """Learn the lifts from training labels.

        For each action, count what went on before its cut-off, faded as `Memory` fades it.
        """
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
        return cls(classes, np.ascontiguousarray(np.log(lifts), np.float32))

    def features(self, recalled: Floats) -> Floats:
        """The features [feature, row, class] of memories [row, half-life, class].

        At each half-life a class gets one feature for its own presence, relative to its prior. It
        gets one more for each annotated field: its mean log lift from what was seen in that field.
        """
        recalled = recalled.swapaxes(0, 1)
        kinds = [np.log1p(PRESENCE_GAIN * recalled / self.classes.priors)]
        for span in self.classes.annotated.spans.values():
            # Squaring lets what was clearly seen outweigh the recogniser's many faint guesses.
            votes = np.square(recalled[..., span])
            votes /= votes.sum(axis=-1, keepdims=True).clip(min=1e-20)
            kinds.append(votes @ self.log_lifts[:, span])
        return np.concatenate(kinds)

    def rerank(self, log_p: Floats, recalled: Floats, weights: HistoryWeights) -> Floats:
        """Log probabilities [row, class] that take history into account."""
        evidence = np.concatenate([log_p[None], self.features(recalled)])
        reranked = np.empty_like(log_p)
        for field, span in self.classes.spans.items():
            if len(weights.get(field, ())) != len(evidence):
                raise TapJepaError(f"fusion.history_weights.{field} needs {len(evidence)} values.")
            scores = np.einsum("f,frc->rc", weights[field], evidence[..., span])
            scores -= scores.max(axis=1, keepdims=True)
            reranked[:, span] = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
        return reranked


def _faded_durations(video: Actions, gap_ns: int) -> Floats:
    """Each earlier action's share of the faded time before each action's cut-off.

    The shape is [half-life, action, earlier action].
    """
    cutoffs = (video.start_ns - gap_ns)[:, None]
    ages = [(cutoffs - times).clip(min=0) for times in (video.ends_ns(), video.start_ns)]
    at_end, at_start = (np.exp2(-(age / HALF_LIVES_NS[:, None, None]).astype("f4")) for age in ages)
    faded = (at_end - at_start).clip(min=0)
    return np.asarray(faded / faded.sum(axis=-1, keepdims=True).clip(min=1e-20))
