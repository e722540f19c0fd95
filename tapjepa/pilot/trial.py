"""A pilot's trial: the sample, the arms, how each arm did, and which to choose."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tapjepa.core.arrays import Doubles, Ints
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.holdout import holdout_rows, holdout_split
from tapjepa.core.data.windows import EVALUATION
from tapjepa.core.errors import TapJepaError
from tapjepa.core.nn.devices import choose_device
from tapjepa.core.recipe import Recipe
from tapjepa.core.scoring.metrics import Figure, accuracy_figure
from tapjepa.core.store.layout import PATCH_PIXELS
from tapjepa.core.store.request import Request
from tapjepa.core.system.console import progress
from tapjepa.extract.options import Options
from tapjepa.extract.plan import backbone_architecture
from tapjepa.extract.row_checks import check_rows
from tapjepa.extract.survey import survey
from tapjepa.extract.video.sources.source import find_sources
from tapjepa.pilot.probes import CrossValidation, Outcomes
from tapjepa.pilot.tokens import narrowed_tokens

DEPTHS, BITS = (0.5, 0.67, 0.75, 0.83, 1.0), (1, 2, 4)
LOWER_RESOLUTION = 2 / 3
TOLERATED_POINTS = 1.5
"""The top-1 that a cheaper arm may lose against the best."""


def sample_of(request: Request, count: int) -> Actions:
    """A random sample of the training actions that have a clip and are not held out.

    No label affects the choice.
    """
    actions = request.annotations.split("train")
    usable = request.usable(actions, EVALUATION, {})
    if people := request.recipe.train.holdout_participants:
        theirs = actions.take(np.flatnonzero(np.isin(actions.participant_ids, people)))
        usable &= ~actions.in_videos(theirs.video_ids)
    elif holdout_split(request.annotations) == "train":
        usable[holdout_rows(request.annotations, request.recipe.train.holdout)] = False
    rows = np.random.default_rng(request.recipe.cache.seed).permutation(np.flatnonzero(usable))
    sample = actions.take(np.sort(rows[:count]))
    if len(set(sample.video_ids)) < 2:
        raise TapJepaError(
            "The pilot cross-validates over videos, so it needs training actions from at least "
            "two that are not held out."
        )
    return sample


def arms_around(recipe: Recipe) -> list[Recipe]:
    """The recipe and its variants: each depth and bit width, no predictor, two resolutions.

    The lower resolution stands for the cheapest job, so it takes the fastest products too.
    """
    pixels = PATCH_PIXELS * round(recipe.clip.resolution * LOWER_RESOLUTION / PATCH_PIXELS)
    passes: list[dict[str, object]] = [{}]
    if pixels >= 2 * PATCH_PIXELS:
        passes.append({"clip.resolution": pixels, "backbone.products": "auto"})
    total = backbone_architecture(recipe.backbone).encoder.depth
    depths = {
        recipe.updated({"backbone.depth": depth}).backbone.blocks(total): depth
        for depth in (*DEPTHS, recipe.backbone.depth)
    }
    every_token = {"probe.tokens": "both"} if recipe.probe.tokens == "predictor" else {}
    arms = [recipe]
    for settings, depth, bits in product(passes, sorted(depths.values()), BITS):
        tokens = {"backbone.depth": depth, "backbone.predictor": False, "cache.bits": bits}
        if (arm := recipe.updated({**settings, **tokens, **every_token})) != recipe:
            arms.append(arm)
    return arms


class Figures(NamedTuple):
    """Top-1 in percent and log-loss in nats, with 95% intervals over videos."""

    top1: Figure
    log_loss: Figure


class Recommendation(NamedTuple):
    """The arm to take, if the sample gives grounds for one."""

    arm: int | None
    reason: str


@dataclass(frozen=True)
class Trial:
    """The outcomes of each arm, and of the frequency baseline, on the same actions."""

    actions: Actions
    arms: list[Outcomes]
    baseline: Outcomes

    @classmethod
    def run(
        cls,
        request: Request,
        arms: Sequence[Recipe],
        sample: Actions,
        data_roots: Sequence[Path],
        options: Options,
    ) -> Self:
        """Encode the sample, and cross-validate small probes on each arm's tokens."""
        device, videos = choose_device(options.device), set(sample.video_ids)
        candidates = find_sources(data_roots, videos, request.annotations)
        surveyed = survey(candidates, videos, {}, options)
        check_rows(request, candidates, surveyed, {}, options).require_none()
        surveyed.require_no_failures()
        tokens, with_clips = narrowed_tokens(arms, sample, surveyed, options)
        rows = np.array(with_clips)
        folds, outcomes = CrossValidation(sample.take(rows), device), []
        with progress("Probing", len(arms), "arm") as bar:
            for own in tokens:
                outcomes.append(folds.outcomes(own, rows))
                bar.update()
        return cls(sample.take(rows), outcomes, folds.by_frequency())

    def take(self, rows: Ints) -> Self:
        """The outcomes on some of the actions."""
        *arms, baseline = (
            Outcomes(some.top1[rows], some.log_loss[rows]) for some in [*self.arms, self.baseline]
        )
        return type(self)(self.actions.take(rows), arms, baseline)

    def figures(self, outcomes: Outcomes, minus: Outcomes | None = None) -> Figures:
        """An arm's figures; or their paired differences from the figures of `minus`."""

        def figure(values: Doubles) -> Figure:
            return accuracy_figure(values, self.actions.video_ids)

        top1, log_loss = np.subtract(outcomes, minus) if minus else outcomes
        # `accuracy_figure` multiplies by 100, and the log-loss is not a percentage.
        return Figures(figure(top1), figure(log_loss / 100))

    def is_surely_worse(self, outcomes: Outcomes, than: Outcomes) -> bool:
        """Whether either paired interval lies wholly on the worse side."""
        change = self.figures(outcomes, minus=than)
        return change.top1.high < 0 or change.log_loss.low > 0

    def choose(self, cheapest_first: Sequence[int]) -> Recommendation:
        """The cheapest arm that is near the best in top-1, and not surely worse than the best."""
        best = max(self.arms, key=lambda arm: (arm.top1.mean(), -arm.log_loss.mean()))
        if not self.figures(best, minus=self.baseline).top1.low > 0:
            return Recommendation(None, "no arm surely beats guessing the most frequent class")
        level = [n for n in cheapest_first if not self.is_surely_worse(self.arms[n], than=best)]
        if len(level) == len(self.arms):
            return Recommendation(None, "no arm is surely worse than the best")
        least = best.top1.mean() - TOLERATED_POINTS / 100
        reason = (
            f"It is the cheapest arm within {TOLERATED_POINTS} points of the best top-1. The "
            f"sample cannot tell {len(level) - 1} of the other {len(self.arms) - 1} arms from the "
            "best, so a smaller difference than the intervals may be luck."
        )
        return Recommendation(next(n for n in level if self.arms[n].top1.mean() >= least), reason)
