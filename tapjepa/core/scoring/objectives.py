"""The probability that a score trained with focal loss implies, and the way back."""

import numpy as np

from tapjepa.core.data.classes import Floats

ALPHA, GAMMA = 0.25, 2


def log_probability(scores: Floats) -> Floats:
    """log P, where P is the probability of a class at which the loss is least for this score."""
    p = scores.clip(1e-12, 1 - 1e-7)
    q = 1 - p
    if_true = ALPHA * q**GAMMA * (1 / p - GAMMA * np.log(p) / q)
    if_false = (1 - ALPHA) * p**GAMMA * (1 / q - GAMMA * np.log1p(-p) / p)
    result: Floats = -np.log1p(if_true / if_false)
    return result


def logit_of(probabilities: Floats) -> Floats:
    logits = np.linspace(-9, 3, 1201, dtype=np.float32)
    implied = log_probability(1 / (1 + np.exp(-logits)))
    return np.interp(np.log(probabilities), implied, logits).astype(np.float32)
