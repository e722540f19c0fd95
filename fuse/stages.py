"""The paper's two fusion stages."""

import functools
from collections.abc import Iterable

import numpy as np

from tapjepa.core.arrays import Floats


def fuse_replicas(scores: Floats, weights: Floats) -> Floats:
    """Equation 1: scores [replica, clip, class] and weights [set, replica] give a sum a set."""
    return np.tensordot(weights, scores, axes=1)


def fuse_epochs(candidates: Iterable[Floats], weights: Floats) -> Floats:
    """Equation 2: each epoch's candidates [..., class] and weights [epoch] give their sum."""
    pairs = zip(candidates, weights, strict=True)
    terms = (candidate * weight for candidate, weight in pairs)
    total: Floats = functools.reduce(np.ndarray.__iadd__, terms)
    return total
