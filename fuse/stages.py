"""The paper's two fusion stages. Each takes several sets of weights, to try them in one pass."""

import functools
from collections.abc import Iterable

import numpy as np

from tapjepa.core.arrays import Floats


def fuse_replicas(scores: Floats, weights: Floats) -> Floats:
    """Equation 1: scores [replica, clip, class] and weights [set, replica] give a sum a set."""
    return np.tensordot(weights, scores, axes=1)


def fuse_epochs(candidates: Iterable[Floats], weights: Floats) -> Floats:
    """Equation 2: each epoch's candidates [set, clip, class], and weights [set, epoch]."""
    pairs = zip(candidates, weights.T, strict=True)
    terms = (candidate * weight[:, None, None] for candidate, weight in pairs)
    total: Floats = functools.reduce(np.ndarray.__iadd__, terms)
    return total
