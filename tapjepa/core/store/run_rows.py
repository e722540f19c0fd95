"""The rows that a run was made from, which it keeps however the annotations are edited."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

import numpy as np

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import SPLITS, Annotations, Split
from tapjepa.core.data.edits import corrected, in_numbering_of
from tapjepa.core.data.labels import Classes
from tapjepa.core.errors import StoreError, first_few
from tapjepa.core.store import lineage
from tapjepa.core.store.documents import Document
from tapjepa.core.store.lineage import Facts, judge_overlap
from tapjepa.core.store.work import Work

ROWS_FILE = "rows.json"


class RowsDocument(Document, frozen=True):
    """rows.json: train and validation as they were when a run began."""

    if_lost: ClassVar[str] = "Restore it from a backup, or name a new run with --run."

    annotations: Annotations


def without_test(annotations: Annotations) -> Annotations:
    """The annotations without the test split, as most runs record them.

    A run's test scores always follow today's test split.
    """
    splits = dict(annotations.splits)
    splits.pop("test", None)
    return replace(annotations, splits=splits)


def facts_of(annotations: Annotations) -> Facts:
    """The digests by which a run knows its rows."""
    facts: Facts = {}
    for split, actions in annotations.splits.items():
        facts |= lineage.action_facts(split, actions) | lineage.label_facts(split, actions)
        facts |= lineage.stop_facts(split, actions)
    return facts


def save_rows(folder: Path, recorded: Annotations, is_new: bool) -> None:
    """Record a run's rows. An existing record is kept, and only its spare copy is renewed."""
    path = folder / ROWS_FILE
    is_recorded = RowsDocument.was_written(path) and not is_new
    (RowsDocument.read(path) if is_recorded else RowsDocument(annotations=recorded)).write(path)


def open_rows(
    work: Work, folder: Path, origin: Facts, classes: Classes, is_split_anew: bool
) -> tuple[Annotations, Annotations]:
    """A run's rows twice: as they were recorded, and with today's labels and test split.

    Class names are today's too. Until the folder's annotations are edited, they serve as both
    results, and no other file is read.
    """
    today = work.annotations
    if not is_split_anew and not _differences(origin, classes, today):
        return _own_splits(today, origin), with_test(_own_splits(today, origin), today)
    if is_split_anew or RowsDocument.was_written(folder / ROWS_FILE):
        recorded = RowsDocument.read(folder / ROWS_FILE).annotations
    else:
        recorded = work.former_request().annotations
    require_unchanged(folder.name, _differences(origin, classes, recorded))
    if recorded.space.fields != today.space.fields:
        require_unchanged(folder.name, ["the labels have other fields"])
    recorded = _own_splits(recorded, origin)
    today = in_numbering_of(recorded, today)
    splits = {split: corrected(rows, recorded, today) for split, rows in recorded.splits.items()}
    return recorded, with_test(replace(today, splits=splits), today)


def relabelled(
    recorded: Annotations, now: Annotations, trained: dict[Split, Ints], with_stops: bool
) -> list[str]:
    """Describe the corrections to a run's training labels since it began.

    Stop times count only `with_stops`, because only a scan reads them.
    """
    changes = []
    for split, rows in trained.items():
        old, new = recorded.split(split), now.split(split)
        columns = {"labels": (list(old.annotated.values()), list(new.annotated.values()))}
        if with_stops:
            columns["stop times"] = [old.stop_ns], [new.stop_ns]
        for name, (before, after) in columns.items():
            differs = np.not_equal(np.array(before), after).any(axis=0)
            if ids := [old.ids[row] for row in rows[differs[rows]]]:
                changes.append(f"the {split} {name} changed ({first_few(ids, most=3)})")
    return changes


def require_unchanged(name: str, changes: list[str]) -> None:
    """Refuse a run as stale, if there is any reason to."""
    if changes:
        raise StoreError(
            f"Run {name} is stale: {first_few(changes, '; ')}. Name a new run with --run, or go "
            "back to what this one was made from."
        )


def _differences(origin: Facts, classes: Classes, annotations: Annotations) -> list[str]:
    """How some annotations differ from a run's rows. They must name every class of the run."""
    both = {split: annotations.split(split) for split in SPLITS}
    changes = judge_overlap(origin, facts_of(replace(annotations, splits=both))).changes
    for field, counts in classes.annotated.counts.items():
        if len(annotations.space.names.get(field, [])) < len(counts):
            changes.append(f"there are fewer {field} classes")
    return changes


def _own_splits(annotations: Annotations, origin: Facts) -> Annotations:
    """The annotations, less any split that was added after the run began."""
    splits = {
        split: actions
        for split, actions in annotations.splits.items()
        if lineage.action_facts(split, actions).keys() <= origin.keys()
    }
    return replace(annotations, splits=splits)


def with_test(own: Annotations, today: Annotations) -> Annotations:
    """A run's own splits plus today's test split. A fold keeps its own test split instead."""
    if "test" in own.splits or "test" not in today.splits:
        return own
    return replace(own, splits=own.splits | {"test": today.splits["test"]})
