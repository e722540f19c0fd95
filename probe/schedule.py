"""Which clips a run trains on, with which targets, in what order, and at what rate."""

import math
from fractions import Fraction
from itertools import cycle

import numpy as np

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import Split
from tapjepa.core.data.windows import EVALUATION, ClipId, View, clip_seed
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.runs import Run
from tapjepa.core.store.tokens import TokenStore
from tapjepa.probe.cost import ProbeShape
from tapjepa.probe.recognition import NOTHING, actions_under_way


def epoch_views(recipe: Recipe, epochs: int) -> list[View]:
    """The view of each epoch. The plain ones are spread evenly, and the draws take turns."""
    if not recipe.cache.draws:
        return [EVALUATION] * epochs
    plain = Fraction(str(recipe.train.plain_epochs)) if recipe.cache.plain else 0
    draws, last = cycle(recipe.draws), recipe.train.epoch_count
    views = []
    for epoch in range(1, epochs + 1):
        # Counted back from the last epoch, which is plain.
        is_plain = math.ceil((last - epoch + 1) * plain) > math.ceil((last - epoch) * plain)
        views.append(EVALUATION if is_plain else next(draws))
    return views


class Schedule:
    """The batches of a run's epochs, which count from 1."""

    def __init__(self, run: Run, store: TokenStore) -> None:
        self.run, self.settings = run, run.recipe.train
        self._views = epoch_views(run.recipe, self.settings.epoch_count)
        self.clips = {view: run.training_clips(view, store) for view in dict.fromkeys(self._views)}
        for view, clips in self.clips.items():
            if not clips:
                raise TapJepaError(f"{store.path} has no clip to train on in {view.name}.")
        self._cutoffs: dict[tuple[Split, View], Ints] = {}

    def steps_until(self, epoch: int) -> int:
        """The number of steps taken when an epoch is over."""
        size = self.run.recipe.train.batch_size
        return sum(math.ceil(len(self.clips[view]) / size) for view in self._views[:epoch])

    def batches(self, epoch: int) -> list[list[ClipId]]:
        """The whole batches of an epoch, from a shuffle of all its clips."""
        clips, size = self.clips[self._views[epoch - 1]], self.run.recipe.train.batch_size
        order = np.random.default_rng([self.settings.seed, epoch]).permutation(len(clips)).tolist()
        batches = [[clips[i] for i in order[at : at + size]] for at in range(0, len(clips), size)]
        if self.run.recipe.probe.module and len(batches[-1]) == 1 and len(batches[0]) > 2:
            # Batch normalisation cannot train on one clip.
            batches[-1].append(batches[-2].pop())
        return batches

    def targets(self, epoch: int) -> Ints:
        """[trained action, field]: the true columns, then any labels to recognise."""
        columns = [self.run.classes.true_columns(self.run.trained.labels)]
        if self.run.recipe.history.enabled:
            splits = self.run.training_rows.items()
            columns.append(np.vstack([self._recognised(s, epoch)[rows] for s, rows in splits]))
        return np.hstack(columns)

    def _recognised(self, split: Split, epoch: int) -> Ints:
        """[row, annotated field]: what is under way in the clip of each of a split's actions."""
        rows = self._under_way(split, epoch)
        labels = np.stack(list(self.run.annotations.split(split).annotated.values()), axis=1)
        return np.where(rows[:, None] == NOTHING, NOTHING, labels[rows])

    def _under_way(self, split: Split, epoch: int) -> Ints:
        actions, window = self.run.annotations.split(split), self.run.recipe.window
        view = self._views[epoch - 1]
        if (split, view) not in self._cutoffs:
            gaps = [window.gap_before(action_id, view) for action_id in actions.ids]
            self._cutoffs[split, view] = actions.start_ns - np.array(gaps)
        rng = np.random.default_rng([self.settings.seed, epoch, *split.encode()])
        return actions_under_way(actions, self._cutoffs[split, view], window.span_ns, rng)


def tokens_to_keep(shape: ProbeShape, clips: list[ClipId], epoch: int) -> Ints | None:
    """Indices [clip, kept] under token dropout, which follow the clip and not the process."""
    seen, count = len(shape.seen), shape.kept_tokens
    if count == seen:
        return None
    seeds = (clip_seed(shape.recipe.train.seed, clip.action_id, epoch) for clip in clips)
    kept = [np.random.default_rng(seed).permutation(seen)[:count] for seed in seeds]
    return np.array(kept, np.int64).reshape(len(clips), count)


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """A linear warm-up, then a cosine decay to zero. Steps count from 0."""
    rising = math.ceil(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
