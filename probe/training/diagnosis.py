"""Telling when training has gone wrong: a replica has diverged, or a run has learnt nothing."""

import math
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple, Self

import numpy as np
import torch

from tapjepa.core.errors import StoreError
from tapjepa.core.scoring.metrics import accuracy_figure
from tapjepa.core.scoring.objectives import objective_for
from tapjepa.core.store.replicas import StepEntry
from tapjepa.core.store.runs import HOLDOUT, TEST, Run
from tapjepa.probe.training.schedule import Schedule
from tapjepa.probe.training.step import Stepper

SAMPLED_ACTIONS = 512
STEPS_TO_SETTLE = 8
"""Adam's first steps move every weight by the full rate, which may well raise the loss."""
MOST_SKIPS_IN_A_ROW = 30
"""Enough skipped steps for the loss scale to fall from its largest value to far below one."""
LEARNT_NOTHING_ADVICE = (
    "Check the labels and their times in `tapjepa report`. Then try more train.epochs, or a "
    "shorter clip.gap. `tapjepa pilot` tells whether other tokens show more."
)
TRY_FAST = " On few actions, the probes of `--recipe fast` learn more."


class UntrainedLosses(NamedTuple):
    """The mean loss of a clip under two untrained probes, against which divergence is judged."""

    at_zero_logits: float
    at_first_bias: float

    @classmethod
    def of(cls, stepper: Stepper, schedule: Schedule) -> Self:
        """Measure the two losses on a sample of the training labels."""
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
        if epoch_loss > 10 * self.at_zero_logits:
            return "its loss is ten times that of all-zero logits"
        # If the first batch happened to be easy, the loss of an untrained probe takes its place.
        first_loss = max(mean_loss(steps[:1]), self.at_first_bias, key=np.nan_to_num)
        if is_last and len(steps) >= STEPS_TO_SETTLE and epoch_loss > 2 * first_loss:
            return "its loss ended at over twice its first step's"
        return None


def mean_loss(steps: Sequence[StepEntry]) -> float:
    """The mean of the losses that are finite."""
    losses = [step.loss for step in steps if step.loss is not None and math.isfinite(step.loss)]
    return float(np.mean(losses)) if losses else math.nan


def learnt_nothing_note(runs: Sequence[Run], replicas: Sequence[Collection[int]]) -> str | None:
    """A warning for the user, if a run does not surely beat the frequency baseline.

    `runs` is one run or its folds, and `replicas` are the replicas to judge in each. The measure is
    the last epoch's held-out action top-1.
    """
    ours: list[np.ndarray] = []
    baseline: list[np.ndarray] = []
    videos: list[str] = []
    with suppress(StoreError):
        for run, numbers in zip(runs, replicas, strict=True):
            hits, guessed, own_videos = _hits(run, numbers)
            ours.append(hits)
            baseline.append(guessed)
            videos += own_videos
    if len(ours) < len(runs) or not videos:
        return None
    hits, guessed = np.concatenate(ours), np.concatenate(baseline)
    gain = accuracy_figure(hits - guessed, videos)
    if gain.value > 0 and (gain.low > 0 or math.isnan(gain.low)):
        return None
    verdict = "may have learnt nothing" if gain.value > 0 else "has learnt nothing"
    margin = f", and on {len(videos):,} actions that gain may be luck" if gain.value > 0 else ""
    is_fast = runs[0].recipe.probe.kind == "simple"
    advice = LEARNT_NOTHING_ADVICE + ("" if is_fast else TRY_FAST)
    return (
        f"Run {runs[0].name} {verdict}: its held-out top-1 is {100 * hits.mean():.1f}, where the "
        f"frequency baseline gets {100 * guessed.mean():.1f}{margin}.\n{advice}"
    )


def _hits(run: Run, replicas: Collection[int]) -> tuple[np.ndarray, np.ndarray, list[str]]:
    """The replicas' mean hits, the baseline's, and the video of each held-out action."""
    part, classes = TEST if run.recipe.train.folds else HOLDOUT, run.classes
    table, span = run.table(part), classes.spans["action"]
    rows = np.flatnonzero(~table.in_videos(run.videos_also_trained_on))
    true = classes.columns("action", table.labels["action"][rows])
    most_frequent = classes.counts["action"].argmax()
    offset = objective_for(run.recipe.train.loss, classes).offset()
    hits = []
    for replica in replicas:
        logits = run.scores(replica, run.recipe.train.epoch_count, part).read(rows) + offset
        hits.append(classes.or_priors(logits)[:, span].argmax(axis=1) == true)
    return np.mean(hits, axis=0), true == most_frequent, table.take(rows).video_ids
