"""Weighing several kinds of evidence about a class, by the likelihood of held-out labels."""

from typing import NamedTuple

import numpy as np

from tapjepa.core.arrays import Doubles, Floats, Ints, Mask
from tapjepa.core.scoring.objectives import softmax

NEWTON_STEPS = 20


class Contests(NamedTuple):
    """The data of a sampled softmax: for each row, its true class and then some rivals.

    The rivals stand for all the other classes.
    """

    evidence: Floats
    """[row, class, 1 + feature]: the clip's own log probability, and further features."""
    offsets: Floats
    """[row, class]: the log of how many classes each rival stands for."""
    is_usable: Mask

    def log_likelihoods(self, weights: Floats, rows: Ints) -> Doubles:
        """The log-likelihood of each row's true class.

        Features that have no weight are left out.
        """
        scores = self.evidence[rows, :, : len(weights)] @ weights + self.offsets[rows]
        return np.asarray(np.log(softmax(scores)[:, 0].clip(min=1e-30)) * self.is_usable[rows])

    def fit(self, rows: Mask, ridge: Doubles) -> Floats:
        """The likeliest weights, by Newton's method, for as many features as `ridge` has rows.

        `ridge` is a quadratic penalty. It draws the weights a little towards using only the clip's
        own evidence.
        """
        rows, count = rows & self.is_usable, len(ridge)
        evidence, offsets = self.evidence[rows, :, :count], self.offsets[rows]
        flat, start = evidence.reshape(-1, count), np.eye(count, dtype=np.float32)[0]

        def cost_and_chances(weights: Floats) -> tuple[float, Floats]:
            chances = softmax((flat @ weights).reshape(offsets.shape) + offsets)
            penalty = (weights - start) @ ridge @ (weights - start) / 2
            return float(penalty - np.log(chances[:, 0].clip(min=1e-30)).sum(dtype="f8")), chances

        weights, (cost, chances) = start, cost_and_chances(start)
        for _ in range(NEWTON_STEPS):
            weighted = evidence * chances[..., None]
            expected = weighted.sum(axis=1)
            slope = (expected - evidence[:, 0]).sum(axis=0) + ridge @ (weights - start)
            curvature = weighted.reshape(-1, count).T @ flat - expected.T @ expected
            step = np.linalg.solve(curvature + ridge, slope).astype(np.float32)
            if step @ slope < 0.05:
                break
            while (tried := cost_and_chances(weights - step))[0] > cost and step @ slope > 0.01:
                step /= 2
            weights, (cost, chances) = weights - step, tried
        return np.asarray(weights)
