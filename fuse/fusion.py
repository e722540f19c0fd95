"""One or more trained runs, fused into one model."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np

from tapjepa.core.arrays import Floats, Ints
from tapjepa.core.data.annotations import Actions, Annotations
from tapjepa.core.data.labels import LabelSpace
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.scoring.metrics import top_labels
from tapjepa.core.store.runs import HOLDOUT, Part, Run
from tapjepa.fuse.blocks import in_threads
from tapjepa.fuse.continuous.fitting import ContinuousFit
from tapjepa.fuse.ensemble import Ensemble, Members
from tapjepa.fuse.history.recall import BLOCK_ROWS
from tapjepa.fuse.history.reranking import History
from tapjepa.fuse.members import (
    Selection,
    members_of,
    require_first_gap_kept,
    require_same_dataset,
    scan_of,
    without_balance,
)
from tapjepa.fuse.ranking import Ranker, Ranking
from tapjepa.fuse.results import Results
from tapjepa.fuse.tuning.settings import Fit, Remembered, fit_fusion


class Fusion:
    """Some runs' scores, fused under one set of settings. What the settings omit is fitted.

    `selections` say which of each run's replicas and epochs are fused. By default they are all that
    the settings ask for, and then the runs must be finished.
    """

    def __init__(
        self, runs: Sequence[Run], settings: FusionSettings, selections: Sequence[Selection] = ()
    ) -> None:
        require_same_dataset(runs, fused=True)
        require_first_gap_kept(runs)
        self.runs, self.settings = runs, settings
        self.selections = selections or [Selection.of(run, settings) for run in runs]
        self.recogniser = next((s for s in self.selections if s.can_recognise), None)
        if settings.history == "off":
            self.recogniser = None
        elif not self.recogniser and (settings.history_weights or settings.history == "on"):
            raise TapJepaError(
                "These fusion settings use history, and no run was trained with "
                "history.enabled=true. Add --set fusion.history=off."
            )
        continuous = next((s for s in self.selections if s.is_continuous), None)
        self.continuous = continuous and ContinuousFit(continuous)
        self._ensembles: dict[Part, Ensemble] = {}

    @property
    def annotations(self) -> Annotations:
        """The first run's annotations, with which the other runs agree."""
        return self.runs[0].annotations

    @property
    def space(self) -> LabelSpace:
        """The class names of the run that knows the most."""
        return max((run.annotations.space for run in self.runs), key=lambda space: sum(space.sizes))

    @cached_property
    def _scored_rows(self) -> list[Ints]:
        """For each run, its rows of the actions that all the runs scored and none trained on."""
        tables = [run.table(HOLDOUT) for run in self.runs]
        shared = set.intersection(*(set(table.row_keys) for table in tables))
        return [table.rows_among(shared) for table in tables]

    def actions(self, part: Part) -> Actions:
        """The actions of a part: the test split, or the actions that no run trained on."""
        actions = self.runs[0].table(Part(part.rows))
        return actions if part.rows == "test" else actions.take(self._scored_rows[0])

    @cached_property
    def held_rows(self) -> Ints:
        """Which untrained actions count as held out, because no run trained on their video."""
        trained_videos = set().union(*(run.videos_also_trained_on for run in self.runs))
        return np.flatnonzero(~self.actions(HOLDOUT).in_videos(trained_videos))

    @cached_property
    def held_out(self) -> Actions:
        """The actions on which fusion is fitted and judged."""
        return self.actions(HOLDOUT).take(self.held_rows)

    def ensemble(self, part: Part = HOLDOUT) -> Ensemble:
        """The members' logits for a part's actions."""
        if part not in self._ensembles:
            members = []
            for selection, scored in zip(self.selections, self._scored_rows, strict=True):
                rows = scored if part.rows == "holdout" else np.arange(len(self.actions(part)))
                stored = members_of(selection, part, rows)
                would_repeat = self.settings.balance == "auto" and selection.run.came_balanced
                members.append(without_balance(stored) if would_repeat else stored)
            self._ensembles[part] = Ensemble(self._with_added_runs_level(members))
        return self._ensembles[part]

    def _with_added_runs_level(self, members: list[Members]) -> list[Members]:
        """Make each added run count in every epoch, and weigh as much as a trained run."""
        epochs = max(len(some.epochs) for some in members)
        replicas = max(len(some.converged) for some in members)
        return [
            replace(some, epochs=[*some.epochs] * epochs, counts_for=replicas)
            if not selection.run.has_probes
            else some
            for selection, some in zip(self.selections, members, strict=True)
        ]

    @cached_property
    def paper_scores(self) -> Floats:
        """Equations 1 and 2 with the given weights, for the untrained actions."""
        ensemble = self.ensemble()
        return ensemble.fuse(np.arange(len(self._scored_rows[0])), ensemble.mixtures(self.settings))

    @cached_property
    def history(self) -> History | None:
        """What follows what in the recogniser's training labels, if history may be used."""
        if not self.recogniser:
            return None
        run = self.recogniser.run
        trained = [run.annotations.split(s).take(rows) for s, rows in run.training_rows.items()]
        return History.learn(self.ensemble().classes, trained, run.recipe.window.gap_ns)

    @property
    def can_measure_history(self) -> bool:
        """Whether there are enough held-out videos to score history out of fold.

        One video is scored. Fitting the weights needs a second video, and deciding whether to use
        them needs a third.
        """
        must_fit = not self.settings.history_weights
        must_decide = must_fit and self.settings.history != "on"
        fewest = 1 + must_fit + must_decide
        return bool(self.history) and len(set(self.held_out.video_ids)) >= fewest

    def recollections(self, part: Part, actions: Actions) -> Iterator[tuple[Ints, Floats]]:
        """What history recalls at each of these actions of a part, a block of rows at a time."""
        assert self.recogniser
        gap_ns = self.recogniser.run.recipe.window.gap_before("", part.view)
        return scan_of(self.recogniser, part, self.ensemble().classes).recollections(
            actions, gap_ns
        )

    @cached_property
    def fit(self) -> Fit:
        """The settings that are fitted on the held-out actions."""
        ensemble, rows, remembered = self.ensemble().of_rows(self.held_rows), self.held_rows, None
        if self.history:
            remembered = Remembered(
                self.history, partial(self.recollections, HOLDOUT, self.held_out)
            )
        fused = (
            self.paper_scores if len(rows) == len(self.paper_scores) else self.paper_scores[rows]
        )
        return fit_fusion(ensemble, self.held_out, self.settings, fused, remembered)

    def scores(self, part: Part) -> Floats:
        """The final scores [action, class], as the challenge file has them."""
        actions, is_balanced = self.actions(part), self.settings.balance == "auto"
        scores = np.empty((len(actions), sum(self.ensemble().classes.sizes)), np.float32)

        def keep(rows: Ints, ranking: Ranking) -> None:
            scores[rows] = ranking.balanced if is_balanced else ranking.plain

        self._rank(part, keep, with_history=True)
        return scores

    def results(self, part: Part, with_history: bool = True) -> Results:
        """The five best labels of each of a part's actions."""
        classes, count = self.ensemble().classes, len(self.actions(part))
        sizes = dict(zip(classes.fields, classes.sizes, strict=True))
        plain, final = (
            {field: np.zeros((count, min(5, size)), np.int64) for field, size in sizes.items()}
            for _ in range(2)
        )

        def keep(rows: Ints, ranking: Ranking) -> None:
            last = ranking.balanced if self.settings.balance == "auto" else ranking.plain
            for top, scores in ((plain, ranking.plain), (final, last)):
                for field, labels in top_labels(scores, classes).items():
                    top[field][rows] = labels

        self._rank(part, keep, with_history)
        return Results(self.actions(part), plain, final)

    def _rank(self, part: Part, keep: Callable[[Ints, Ranking], None], with_history: bool) -> None:
        """Hand every action's ranking to `keep`.

        A held-out action is ranked under settings that were fitted without its video.
        """
        actions, ensemble, fit = self.actions(part), self.ensemble(part), self.fit
        out_of_fold = fit.out_of_fold if part.rows == "holdout" else {}
        by_video = {v: out_of_fold.get(v, fit.settings) for v in set(actions.video_ids)}
        uses_history = with_history and any(s.history_weights for s in by_video.values())
        ranker = Ranker(ensemble.objective, self.history if uses_history else None)

        def rank_block(block: tuple[Ints, Floats | None]) -> None:
            rows, recalled = block
            settings = by_video[actions.video_ids[rows[0]]]
            if part == HOLDOUT and _weights_of(settings) == _weights_of(self.settings):
                fused = self.paper_scores[rows]
            else:
                fused = ensemble.fuse(rows, ensemble.mixtures(settings))
            keep(rows, ranker.rank(fused, settings, recalled))

        blocks: Iterable[tuple[Ints, Floats | None]] = (
            (some, None)
            for rows in actions.rows_by_video().values()
            for some in np.array_split(rows, math.ceil(len(rows) / BLOCK_ROWS))
        )
        in_threads(rank_block, self.recollections(part, actions) if uses_history else blocks)


def _weights_of(settings: FusionSettings) -> object:
    return settings.replica_weights, settings.epoch_weights
