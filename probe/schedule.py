"""Which clips a run trains on, in what order, and at what rate."""

import hashlib
import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

import numpy as np

from tapjepa.core.data.annotations import Actions, Ints, Split
from tapjepa.core.data.classes import Classes, field_labels
from tapjepa.core.data.windows import View
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import FIELDS, Recipe, TrainSettings
from tapjepa.core.store.runs import Run
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work


def holdout_rows(validation: Actions, share: float) -> Ints:
    """The rows of whole videos. No seed moves them, and a larger share holds a smaller one."""
    videos = sorted(set(validation.video_ids), key=lambda v: hashlib.sha256(v.encode()).digest())
    held = videos[: math.ceil(Fraction(str(share)) * len(videos))]
    return np.flatnonzero(np.isin(validation.video_ids, held))


def describe_run(work: Work, name: str, recipe: Recipe) -> Run:
    annotations = work.annotations
    train, validation = annotations.split("train"), annotations.split("validation")
    held = holdout_rows(validation, recipe.train.holdout)
    verbs = np.concatenate([train.verbs, np.delete(validation.verbs, held)])
    nouns = np.concatenate([train.nouns, np.delete(validation.nouns, held)])
    classes = Classes.count(verbs, nouns, len(annotations.verb_names), len(annotations.noun_names))
    return Run(work, name, recipe, classes, held, len(held) < len(validation), work.skipped_videos)


@dataclass(frozen=True)
class Schedule:
    settings: TrainSettings
    draws: list[list[View]]
    """For each draw, the clips of the training actions that have one."""
    columns: dict[Split, Ints]
    """The logit columns [row, field] of each action's labels."""

    @classmethod
    def of(cls, run: Run, store: TokenStore) -> Self:
        held_rows = set(run.holdout_rows.tolist())
        draws = [
            [
                view
                for view in store.stored_views("train", draw)
                + store.stored_views("validation", draw)
                if view.video_id not in run.left_out_videos
                and (view.split == "train" or view.row not in held_rows)
            ]
            for draw in range(min(run.recipe.cache.draws, run.recipe.train.epochs))
        ]
        if not all(draws):
            raise TapJepaError(f"{store.path} has no clip to train on in draw {draws.index([])}.")
        classes, columns = run.classes, {}
        for split, actions in run.work.annotations.splits.items():
            labels = field_labels(actions.verbs, actions.nouns)
            fields = [classes.columns(f, labels[f]) + classes.offsets[f] for f in FIELDS]
            columns[split] = np.stack(fields, axis=1)
        return cls(run.recipe.train, draws, columns)

    @property
    def clips(self) -> int:
        return sum(map(len, self.draws))

    def views(self, epoch: int) -> list[View]:
        """Epochs count from 1, and each takes the next draw."""
        return self.draws[(epoch - 1) % len(self.draws)]

    def steps_until(self, epoch: int) -> int:
        """The number of steps taken when an epoch is over."""
        size = self.settings.batch_clips
        return sum(math.ceil(len(self.views(done)) / size) for done in range(1, epoch + 1))

    def batches(self, epoch: int) -> list[list[View]]:
        """The global batches of an epoch, from a shuffle of all its clips."""
        views, size = self.views(epoch), self.settings.batch_clips
        order = np.random.default_rng([self.settings.seed, epoch]).permutation(len(views)).tolist()
        return [[views[i] for i in order[at : at + size]] for at in range(0, len(views), size)]

    def labels(self, views: list[View]) -> Ints:
        rows = [self.columns[view.split][view.row] for view in views]
        return np.array(rows, np.int64).reshape(-1, len(FIELDS))


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """A linear warm-up, then a cosine decay to zero. Steps count from 0."""
    rising = math.ceil(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
