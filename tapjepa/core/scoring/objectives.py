"""Training objectives: the loss, the first bias, and the way from logits to probabilities.

Fusion uses the objectives too, so torch is imported only by the losses.
"""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
lazy from torch import Tensor
lazy from torch.nn.functional import softplus

from tapjepa.core.arrays import Floats, Logits
from tapjepa.core.data.labels import Classes, FieldName
from tapjepa.core.recipe import Loss

ALPHA, GAMMA = 0.25, 2
LEAST_PROBABILITY = 1e-30


@dataclass(frozen=True)
class Objective(ABC):
    """What a run's logits mean."""

    classes: Classes

    def first_bias(self) -> Floats:
        """The logits [class] at which a probe starts."""
        return np.zeros_like(self.classes.priors)

    def offset(self) -> Floats:
        """What is added to a probe's logits [class] before the loss sees them."""
        return np.zeros_like(self.classes.priors)

    @abstractmethod
    def loss(self, logits: Tensor, columns: Tensor) -> Tensor:
        """Each clip's loss, from offset logits [B, class], given the true columns [B, field]."""

    @abstractmethod
    def scores(self, field: FieldName, logits: Logits) -> Floats:
        """What fusion averages, from one field's logits [..., class]."""

    @abstractmethod
    def log_probability(self, scores: Floats) -> Floats:
        """The log of the probability that each score, or mean of scores, stands for."""

    def probabilities(self, field: FieldName, logits: Logits) -> Floats:
        """Probabilities from one field's logits [..., class], which may not quite sum to one."""
        return np.exp(self.log_probability(self.scores(field, logits)))


class FocalLoss(Objective):
    """Sigmoid focal loss (paper, section 2.3).

    Its sigmoids are not probabilities: a class that is right 1% of the time scores well above 0.01.
    `log_probability` converts them.
    """

    def first_bias(self) -> Floats:
        """The logits of the priors. From zero, the first steps would only push every logit down."""
        return focal_logit(self.classes.priors)

    def loss(self, logits: Tensor, columns: Tensor) -> Tensor:
        """Each clip's loss, in which every class of every field is a yes-or-no question."""
        # With a true class's sign flipped, each term is the loss of a class that should be false.
        wrongness = logits.scatter(1, columns, -logits.gather(1, columns))
        terms = wrongness.sigmoid() ** GAMMA * softplus(wrongness)
        return (1 - ALPHA) * terms.sum(1) + (2 * ALPHA - 1) * terms.gather(1, columns).sum(1)

    def scores(self, field: FieldName, logits: Logits) -> Floats:
        """Sigmoids."""
        return _look_up(_sigmoid_table(), logits)

    def log_probability(self, scores: Floats) -> Floats:
        """The log of the true probability under which each score would minimise the loss."""
        return focal_log_probability(scores)

    def probabilities(self, field: FieldName, logits: Logits) -> Floats:
        """The probabilities that the logits stand for, in one table look-up."""
        return _look_up(_focal_probability_table(), logits)


class CrossEntropy(Objective):
    """A softmax over each field."""

    def loss(self, logits: Tensor, columns: Tensor) -> Tensor:
        """The negative log-likelihood of each field's label."""
        total = -logits.gather(1, columns).sum(1)
        for span in self.classes.spans.values():
            total = total + logits[:, span].logsumexp(1)
        return total

    def scores(self, field: FieldName, logits: Logits) -> Floats:
        """Probabilities."""
        return softmax(logits + self.offset()[self.classes.spans[field]])

    def log_probability(self, scores: Floats) -> Floats:
        """The log of the scores, which are probabilities already."""
        return np.asarray(np.log(scores.clip(min=LEAST_PROBABILITY)))

    def probabilities(self, field: FieldName, logits: Logits) -> Floats:
        """The scores themselves."""
        return self.scores(field, logits)


class BalancedSoftmax(CrossEntropy):
    """Cross-entropy with the log prior added, so that a probe's own logits treat classes alike."""

    def offset(self) -> Floats:
        """The log prior. Adding it back also turns the logits into true probabilities."""
        return np.log(self.classes.priors)


def objective_for(loss: Loss, classes: Classes) -> Objective:
    """The objective that `train.loss` names."""
    if loss == "focal":
        return FocalLoss(classes)
    return BalancedSoftmax(classes) if loss == "balanced_softmax" else CrossEntropy(classes)


def softmax(logits: Logits) -> Floats:
    """The fp32 softmax over the last axis."""
    exact = logits.astype(np.float32)
    exact -= exact.max(axis=-1, keepdims=True)
    np.exp(exact, out=exact)
    exact /= exact.sum(axis=-1, keepdims=True)
    return exact


def focal_log_probability(scores: Floats) -> Floats:
    """log P, where P is the probability of a class at which focal loss is least for this score."""
    p = scores.clip(1e-12, 1 - 1e-7)
    q = 1 - p
    if_true = ALPHA * q**GAMMA * (1 / p - GAMMA * np.log(p) / q)
    if_false = (1 - ALPHA) * p**GAMMA * (1 / q - GAMMA * np.log1p(-p) / p)
    result: Floats = -np.log1p(if_true / if_false)
    return result


def focal_logit(probabilities: Floats) -> Floats:
    """The logits at which focal loss is least for classes of these probabilities."""
    logits = np.linspace(-9, 3, 1201, dtype=np.float32)
    implied = focal_log_probability(1 / (1 + np.exp(-logits)))
    return np.interp(np.log(probabilities), implied, logits).astype(np.float32)


@functools.cache
def _sigmoid_table() -> Floats:
    """The sigmoid of every 16-bit float, which is faster to look up than to compute."""
    with np.errstate(over="ignore", invalid="ignore"):
        logits = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float64)
        return np.asarray(1 / (1 + np.exp(-logits)), np.float32)


@functools.cache
def _focal_probability_table() -> Floats:
    return np.exp(focal_log_probability(_sigmoid_table()))


def _look_up(table: Floats, logits: Logits) -> Floats:
    return table.take(logits.astype(np.float16, copy=False).view(np.uint16), mode="wrap")
