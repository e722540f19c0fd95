"""Sigmoid focal loss (paper, section 2.3)."""

import torch.nn.functional as F
from torch import Tensor

from tapjepa.core.scoring.objectives import ALPHA, GAMMA


def focal_loss(logits: Tensor, columns: Tensor) -> Tensor:
    """The sum over clips and classes, for logits [B, classes] and true columns [B, fields]."""
    # With a true class's sign flipped, each term is the loss of a class that should be false.
    wrongness = logits.scatter(1, columns, -logits.gather(1, columns))
    terms = wrongness.sigmoid() ** GAMMA * F.softplus(wrongness)
    return (1 - ALPHA) * terms.sum() + (2 * ALPHA - 1) * terms.gather(1, columns).sum()
