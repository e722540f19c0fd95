"""Keeping the order of logits that are too near or too far apart for a softmax."""

import math

import numpy as np

from tapjepa.core.arrays import Doubles, Floats, Logits
from tapjepa.core.data.labels import FieldName
from tapjepa.core.scoring.objectives import Objective, softmax

LEAST_STEP, LARGEST_STEP, LARGEST_DEPTH = 2e-5, 14.0, 58.0
"""Fusion works on 32-bit probabilities down to exp(-69), and logits in these bounds stay apart.

A step is from one logit to the next lower, and a depth is from the row's best. The largest step
is more than class balance makes up for.
"""


def kept_apart(logits: Doubles) -> Doubles:
    """Respace logits [..., class] so that fusion can tell them apart. Order and ties are kept."""
    order = np.argsort(-logits, axis=-1)
    falling = np.take_along_axis(logits, order, -1)
    steps = -np.diff(falling, axis=-1, prepend=falling[..., :1])
    depths = steps.clip(max=LARGEST_STEP).cumsum(axis=-1).clip(max=LARGEST_DEPTH)
    least = LEAST_STEP * (steps > 0).cumsum(axis=-1)
    depths = np.maximum.accumulate(depths - least, axis=-1) + least
    result = np.empty_like(logits)
    np.put_along_axis(result, order, -depths, -1)
    return result


def ordered_softmax(objective: Objective, field: FieldName, logits: Logits) -> Floats:
    """A softmax objective's scores [..., class], whose best five never underflow to a tie."""
    scores = objective.scores(field, logits)
    in_range = np.count_nonzero(scores > math.exp(-LARGEST_DEPTH), axis=-1)
    # A row with no clip is NaN, so none of its scores is in range.
    is_steep = (in_range > 0) & (in_range < min(5, scores.shape[-1]))
    if is_steep.any():
        steep = logits[is_steep] + objective.offset()[objective.classes.spans[field]]
        scores[is_steep] = softmax(kept_apart(steep.astype(np.float64)).astype(np.float32))
    return scores
