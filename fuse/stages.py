"""The paper's two fusion stages. Weights are numbers, or one for each class."""

import functools
from collections.abc import Iterable

import numpy as np

from tapjepa.core.data.classes import Floats
from tapjepa.core.store.runs import Logits


@functools.cache
def sigmoid_table() -> Floats:
    """The sigmoid of every 16-bit float, which is faster to look up than to compute."""
    with np.errstate(over="ignore", invalid="ignore"):
        logits = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float64)
        return np.asarray(1 / (1 + np.exp(-logits)), np.float32)


def look_up(table: Floats, logits: Logits) -> Floats:
    return table.take(logits.view(np.uint16), mode="wrap")


def fuse_replicas(logits: Iterable[Logits], weights: Iterable[Floats]) -> Floats:
    """Equation 1: one epoch's logits, [clip, class] for each replica, give [clip, class]."""
    return _weighted_sum((look_up(sigmoid_table(), replica) for replica in logits), weights)


def fuse_epochs(candidates: Iterable[Floats], weights: Iterable[Floats]) -> Floats:
    """Equation 2: the candidates, [clip, class] for each epoch, give [clip, class]."""
    return _weighted_sum(candidates, weights)


def _weighted_sum(arrays: Iterable[Floats], weights: Iterable[Floats]) -> Floats:
    terms = (array * weight for array, weight in zip(arrays, weights, strict=True))
    total: Floats = functools.reduce(np.ndarray.__iadd__, terms)
    return total
