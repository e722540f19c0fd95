"""Which clips a run trains on, with which targets, in what order, and at what rate."""

import math
from collections.abc import Iterator
from fractions import Fraction
from functools import cached_property
from itertools import count, cycle, islice

import numpy as np

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import Actions, Split
from tapjepa.core.data.moments import UNKNOWN
from tapjepa.core.data.windows import EVALUATION, ClipId, View, clip_seed
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import Recipe
from tapjepa.core.scoring.outputs import Output
from tapjepa.core.store.runs import Run
from tapjepa.core.store.tokens import TokenStore
from tapjepa.probe.models.shape import ProbeShape

GRID_PASSES, MOST_GRID_CLIPS_AN_ACTION = 4, 8


def epoch_views(recipe: Recipe, epochs: int) -> list[View]:
    """The view of each epoch. Plain epochs are spread evenly, and the draws take turns."""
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


def grid_clips_an_action(recipe: Recipe, actions: int, points: int) -> int:
    """How many clips of the scan's grid join each action in a batch.

    The number is enough for training to pass over the grid a few times.
    """
    wanted = math.ceil(GRID_PASSES * points / max(1, recipe.train.epoch_count * actions))
    return min(wanted, MOST_GRID_CLIPS_AN_ACTION)


class Schedule:
    """The batches of a run's epochs, which count from 1. `clip.row` indexes `targets`."""

    def __init__(self, run: Run, store: TokenStore) -> None:
        self.run, self.settings = run, run.recipe.train
        self._views = epoch_views(run.recipe, self.settings.epoch_count)
        self.clips = {view: run.training_clips(view, store) for view in dict.fromkeys(self._views)}
        for view, clips in self.clips.items():
            if not clips:
                raise TapJepaError(f"{store.path} has no clip to train on in {view.name}.")
        self._cutoffs: dict[tuple[Split, View], Ints] = {}
        actions = len(run.trained)
        self.grid_clips = [c._replace(row=actions + c.row) for c in run.grid_clips(store)]
        self._grid_ratio = grid_clips_an_action(run.recipe, actions, len(self.grid_clips))

    @property
    def all_clips(self) -> list[ClipId]:
        """Every clip that some epoch may train on."""
        return [clip for clips in self.clips.values() for clip in clips] + self.grid_clips

    @property
    def batch_clips(self) -> int:
        """The number of clips in a whole batch, counting the grid's clips."""
        return self.settings.batch_size * (1 + self._grid_ratio)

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
        grid = self._grid_from((epoch - 1) * len(clips) * self._grid_ratio)
        return [batch + list(islice(grid, len(batch) * self._grid_ratio)) for batch in batches]

    def _grid_from(self, position: int) -> Iterator[ClipId]:
        """The grid in one shuffle after another, so that the epochs see its clips equally often."""
        first, skipped = divmod(position, len(self.grid_clips))
        for number in count(first):
            rng = np.random.default_rng([self.settings.seed, number, *b"grid"])
            order = rng.permutation(len(self.grid_clips))[skipped if number == first else 0 :]
            yield from (self.grid_clips[place] for place in order.tolist())

    def targets(self, epoch: int) -> Ints:
        """The true classes [row, output], or UNKNOWN. A `start` column counts across the fields."""
        run = self.run
        targets = run.outputs.no_targets(len(run.trained))
        starts = run.classes.true_columns(run.trained.labels).T
        targets |= {Output("start", f): s for f, s in zip(run.classes.fields, starts, strict=True)}
        if run.recipe.continuous.enabled:
            return np.vstack([np.stack(list(targets.values()), axis=1), self._grid_targets])
        if run.recipe.history.enabled:
            splits = run.training_rows.items()
            seen = np.vstack([self._seen(split, epoch)[rows] for split, rows in splits]).T
            fields = run.classes.annotated.fields
            targets |= {Output("seen", f): some for f, some in zip(fields, seen, strict=True)}
        return np.stack(list(targets.values()), axis=1)

    @cached_property
    def _grid_targets(self) -> Ints:
        moments = self.run.moments(self.run.trained, self.run.grid)
        return np.stack(list(self.run.outputs.targets_at(moments).values()), axis=1)

    def _seen(self, split: Split, epoch: int) -> Ints:
        """[row, annotated field]: what is shown in the clip of each of a split's actions."""
        rows = self._rows_seen(split, epoch)
        labels = np.stack(list(self.run.annotations.split(split).annotated.values()), axis=1)
        return np.where(rows[:, None] == UNKNOWN, UNKNOWN, labels[rows])

    def _rows_seen(self, split: Split, epoch: int) -> Ints:
        actions, window = self.run.annotations.split(split), self.run.recipe.window
        view = self._views[epoch - 1]
        if (split, view) not in self._cutoffs:
            gaps = [window.gap_before(action_id, view) for action_id in actions.ids]
            self._cutoffs[split, view] = actions.start_ns - np.array(gaps)
        rng = np.random.default_rng([self.settings.seed, epoch, *split.encode()])
        return actions_seen(actions, self._cutoffs[split, view], window.span_ns, rng)


def actions_seen(
    actions: Actions, cutoffs_ns: Ints, span_ns: int, rng: np.random.Generator
) -> Ints:
    """For each action's clip, the row of an action that overlaps it, or UNKNOWN.

    If several actions overlap the clip, one is drawn, with odds in proportion to its time in the
    clip.
    """
    chosen, draws = np.full(len(actions), UNKNOWN), rng.random(len(actions))
    for rows in actions.rows_by_video().values():
        starts, stops = actions.start_ns[rows], actions.take(rows).ends_ns()
        ends = cutoffs_ns[rows, None]
        overlaps = (np.minimum(stops, ends) - np.maximum(starts, ends - span_ns)).clip(min=0)
        totals = overlaps.cumsum(axis=1)
        picks = (totals > draws[rows, None] * totals[:, -1:]).argmax(axis=1)
        chosen[rows] = np.where(totals[:, -1] > 0, rows[picks], UNKNOWN)
    return chosen


def tokens_to_keep(shape: ProbeShape, clips: list[ClipId], epoch: int) -> Ints | None:
    """The indices [clip, kept] that token dropout keeps, seeded by the clip and the epoch."""
    seen, size = len(shape.seen), shape.kept_tokens
    if size == seen:
        return None
    seeds = (clip_seed(shape.recipe.train.seed, clip.action_id, epoch) for clip in clips)
    kept = [np.random.default_rng(seed).permutation(seen)[:size] for seed in seeds]
    return np.array(kept, np.int64).reshape(len(clips), size)


def rate_factor(step: int, steps: int, warmup: float) -> float:
    """The factor on the peak rate at a step, from 0: a linear warm-up, then a cosine to zero."""
    rising = math.ceil(warmup * steps)
    if step < rising:
        return (step + 1) / rising
    return (1 + math.cos(math.pi * (step - rising) / (steps - rising))) / 2
