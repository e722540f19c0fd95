"""Telling a replica that has diverged from one that merely met a bad batch."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch

from tapjepa.core.store.replicas import StepEntry
from tapjepa.probe.schedule import Schedule
from tapjepa.probe.step import Stepper

SAMPLED_ACTIONS = 512
STEPS_TO_SETTLE = 8
"""Adam's first steps move every weight by the full rate, which may well raise the loss."""
MOST_SKIPS_IN_A_ROW = 30
"""Enough for the loss scale to fall from its largest value to far below one."""


class Yardsticks(NamedTuple):
    """The loss of a clip for probes that know nothing."""

    undecided: float
    """At logits of zero."""
    first_bias: float

    @classmethod
    def of(cls, stepper: Stepper, schedule: Schedule) -> Self:
        """Measured on a sample of the training labels."""
        runner, targets = stepper.runner, schedule.targets(1)
        clips = [clip for batch in schedule.batches(1) for clip in batch][:SAMPLED_ACTIONS]
        sample = torch.from_numpy(targets[[clip.row for clip in clips]])
        zeros = np.zeros(sum(runner.shape.sizes), np.float32)
        biased = zeros.copy()
        biased[runner.shape.outputs.start_columns] = runner.objective.first_bias()
        losses = []
        for logits in (zeros, biased):
            rows = torch.from_numpy(logits).repeat(len(sample), 1).to(runner.device)
            losses.append(float(stepper.loss_of(rows, sample.to(runner.device))) / len(sample))
        return cls(*losses)

    def fault(self, steps: Sequence[StepEntry], epoch_loss: float, is_last: bool) -> str | None:
        """Why a replica with these steps so far has diverged, or None if it has not."""
        skipped = [step.skipped for step in steps]
        is_stuck = sum(skipped[-MOST_SKIPS_IN_A_ROW:]) == MOST_SKIPS_IN_A_ROW
        if is_stuck or (is_last and sum(skipped) > len(steps) / 2):
            return "its gradients are not finite"
        if epoch_loss > 10 * self.undecided:
            return "its loss is ten times that of all-zero logits"
        # A first batch of only frequent classes has a low loss by luck, which must not count.
        first_loss = max(mean_loss(steps[:1]), self.first_bias, key=np.nan_to_num)
        if is_last and len(steps) >= STEPS_TO_SETTLE and epoch_loss > 2 * first_loss:
            return "its loss ended at over twice its first step's"
        return None


def mean_loss(steps: Sequence[StepEntry]) -> float:
    """The mean of the losses that are finite."""
    losses = [step.loss for step in steps if step.loss is not None and math.isfinite(step.loss)]
    return float(np.mean(losses)) if losses else math.nan
