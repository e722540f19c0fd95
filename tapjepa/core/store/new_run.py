"""Describing a new run: its rows, its hold-out, its classes and what it will be made from."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import numpy as np

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import Actions, Annotations
from tapjepa.core.data.edits import in_numbering_of
from tapjepa.core.data.holdout import (
    copies_of,
    fold_holdout_fraction,
    fold_participants,
    holdout_rows,
    holdout_split,
    keeping_out,
)
from tapjepa.core.data.labels import Classes, LabelSpace
from tapjepa.core.data.windows import View
from tapjepa.core.recipe import Recipe
from tapjepa.core.store import lineage, run_rows
from tapjepa.core.store.runs import WHOLE_DATASET, Run, RunDocument, dataset_digest, rows_trained_on
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work


def describe_run(
    work: Work,
    store: TokenStore | None,
    folder: Path,
    recipe: Recipe,
    views: Sequence[View],
    fold: int = 0,
) -> Run:
    """A new run, or one fold of a cross-validation, that would train on these views.

    Nothing is written.
    """
    content_ids = store.content_ids if store else {}
    recorded, held = _own_rows(work.annotations, recipe, fold, content_ids)
    annotations = run_rows.with_test(recorded, in_numbering_of(recorded, work.annotations))
    split = "train" if recipe.train.folds else holdout_split(recorded)
    rows = rows_trained_on(recorded, split, held)
    trained = Actions.joined([recorded.split(name).take(some) for name, some in rows.items()])

    origin, space = run_rows.facts_of(recorded), recorded.space
    if recipe.train.splits_anew:
        origin[WHOLE_DATASET] = dataset_digest(run_rows.without_test(work.annotations))
        if recorded.layout == "plain":
            # Only the classes that the run trains on get a column.
            space = LabelSpace(
                {f: space.names[f][: n.max() + 1] for f, n in trained.annotated.items()}
            )
    if store:
        videos: set[str] = set()
        for view in set(views):
            videos.update(compress(trained.video_ids, work.request.usable(trained, view, {})))
        if recipe.continuous.enabled:
            videos.update(set(trained.video_ids) - work.request.skipped_videos)
        origin |= store.fingerprint | lineage.clip_facts(store.editions(videos))
    stored = RunDocument(
        recipe=recipe,
        classes=Classes.count(space, trained.annotated),
        holdout_split=split,
        holdout_rows=held.tolist(),
        trained_on_validation=not set(work.annotations.split("validation").ids).isdisjoint(
            trained.ids
        ),
        left_out_videos=sorted(work.request.skipped_videos),
        origin=origin,
        copied_videos=copies_of(
            set(trained.video_ids), recorded.split(split).take(held).video_ids, content_ids
        ),
    )
    return Run(work, store, folder, stored, recorded, annotations)


def _own_rows(
    annotations: Annotations, recipe: Recipe, fold: int, content_ids: dict[str, str]
) -> tuple[Annotations, Ints]:
    """The splits that a run records, and the rows of its hold-out."""
    settings = recipe.train
    if settings.holdout_participants:
        own = keeping_out(annotations, settings.holdout_participants, "validation", content_ids)
        return own, np.arange(len(own.split("validation")))
    if not settings.folds:
        return run_rows.without_test(annotations), holdout_rows(annotations, settings.holdout)
    participants = fold_participants(annotations, settings.folds)[fold]
    own = keeping_out(annotations, participants, "test", content_ids)
    fraction = fold_holdout_fraction(bool(recipe.scan))
    return own, holdout_rows(replace(own, layout="plain"), fraction)
