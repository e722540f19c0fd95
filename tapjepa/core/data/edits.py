"""What has changed between two versions of a dataset's annotations."""

from collections import Counter, defaultdict
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple

import numpy as np

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import Actions, Annotations, Split
from tapjepa.core.data.labels import FieldName, LabelSpace
from tapjepa.core.errors import first_few

Moment = tuple[str, int]
"""A video and a start."""


class _Row(NamedTuple):
    moment: Moment
    split: Split
    stop_ns: int
    labels: tuple[int, ...]
    participant: str


def describe_edits(old: Annotations, new: Annotations) -> str:
    """The edits in words, as in "2 rows added (a, b); 1 row retimed (c)"; or "" if none."""
    if old.splits.keys() == new.splits.keys() and all(
        _are_equal(actions, new.splits[split]) for split, actions in old.splits.items()
    ):
        return ""
    before, after = _rows_by_id(old), _rows_by_id(in_numbering_of(old, new))
    kept = [(name, row, after[name]) for name, row in before.items() if after.get(name, row) != row]
    edits = {
        ("row", "added"): after.keys() - before.keys(),
        ("row", "deleted"): before.keys() - after.keys(),
        ("row", "retimed"): {name for name, was, now in kept if was.moment != now.moment},
        ("row", "moved"): {name for name, was, now in kept if was.split != now.split},
        ("row", "relabelled"): {name for name, was, now in kept if was.labels != now.labels},
        ("stop time", "changed"): {name for name, was, now in kept if was.stop_ns != now.stop_ns},
        ("participant", "changed"): {
            name
            for name, was, now in kept
            if was.participant != now.participant and was.moment == now.moment
        },
        ("video", "added"): new.video_ids - old.video_ids,
        ("video", "dropped"): old.video_ids - new.video_ids,
    }
    return "; ".join(
        f"{len(names):,} {noun}{'s' * (len(names) > 1)} {verb} ({first_few(sorted(names), most=3)})"
        for (noun, verb), names in edits.items()
        if names
    )


def in_numbering_of(old: Annotations, new: Annotations) -> Annotations:
    """The new annotations, renumbered: old classes keep their numbers, and new classes follow.

    Plain files number their classes by name, so one new name can move all the numbers.
    """
    if old.space.fields != new.space.fields or old.space == new.space:
        return new
    names = {}
    for field, new_names in new.space.names.items():
        old_names = old.space.names[field]
        if new.layout == "epic":
            names[field] = new_names + old_names[len(new_names) :]
        else:
            renamed = _renamed_classes(old, new, field)
            names[field] = list(
                dict.fromkeys([*(renamed.get(n, n) for n in old_names), *new_names])
            )
    space = LabelSpace(names)
    if new.layout == "epic":
        return replace(new, space=space)
    splits = {split: renumbered(actions, new.space, space) for split, actions in new.splits.items()}
    return replace(new, splits=splits, space=space)


def renumbered(actions: Actions, own: LabelSpace, other: LabelSpace) -> Actions:
    """The actions, with their labels translated from one label space to another."""
    return replace(actions, annotated=own.translate(actions.annotated, other))


def corrected(actions: Actions, old: Annotations, new: Annotations) -> Actions:
    """Some of the old rows, with the labels and stop times that the new annotations give them.

    The old and the new annotations must number their classes alike. A row that is gone stays as it
    was.
    """
    before, after = _labelled_rows_by_moment(old), _labelled_rows_by_moment(new)
    values = []
    for name, row in zip(actions.ids, _rows(actions, "train"), strict=True):
        was, now = before[row.moment], after.get(row.moment, {})
        # Ids may be made up by counting the rows of one moment, and shift if that count does.
        own = now.get(name, row) if len(was) == len(now) else row
        values.append((own.stop_ns, *own.labels))
    table = np.array(values, np.int64).reshape(len(actions), 1 + len(actions.annotated))
    stops, *labels = table.T.copy()
    return replace(
        actions, stop_ns=stops, annotated=dict(zip(actions.annotated, labels, strict=True))
    )


def _renamed_classes(old: Annotations, new: Annotations, field: FieldName) -> dict[str, str]:
    """The new name of each renamed class.

    A class counts as renamed if its name has gone, and all its rows and no others now share a new
    name.
    """
    old_names, new_names = old.space.names[field], new.space.names[field]
    gone, arrived = set(old_names) - set(new_names), set(new_names) - set(old_names)
    if not (gone and arrived):
        return {}
    place, after = list(old.space.names).index(field), _rows_by_id(new)
    pairs = {
        (old_names[row.labels[place]], new_names[after[name].labels[place]])
        for name, row in _rows_by_id(old).items()
        if row.labels and name in after and after[name].labels
    }
    old_uses, new_uses = Counter(was for was, _ in pairs), Counter(now for _, now in pairs)
    return {
        was: now
        for was, now in pairs
        if was in gone and now in arrived and old_uses[was] == new_uses[now] == 1
    }


def _are_equal(old: Actions, new: Actions) -> bool:
    def numbers(actions: Actions) -> list[Ints]:
        return [actions.start_ns, actions.stop_ns, *actions.annotated.values()]

    def names(actions: Actions) -> list[list[str]]:
        return [actions.ids, actions.video_ids, actions.participant_ids]

    return names(old) == names(new) and np.array_equal(numbers(old), numbers(new))


def _rows(actions: Actions, split: Split) -> list[_Row]:
    moments = zip(actions.video_ids, actions.start_ns.tolist(), strict=True)
    columns = [labels.tolist() for labels in actions.annotated.values()]
    labels = zip(*columns, strict=True) if columns else repeat(())
    stops = actions.stop_ns.tolist()
    return list(map(_Row, moments, repeat(split), stops, labels, actions.participant_ids))


def _rows_by_id(annotations: Annotations) -> dict[str, _Row]:
    rows: dict[str, _Row] = {}
    for split, actions in annotations.splits.items():
        rows.update(zip(actions.ids, _rows(actions, split), strict=True))
    return rows


def _labelled_rows_by_moment(annotations: Annotations) -> dict[Moment, dict[str, _Row]]:
    rows: dict[Moment, dict[str, _Row]] = defaultdict(dict)
    for name, row in _rows_by_id(annotations).items():
        if row.labels:
            rows[row.moment][name] = row
    return rows
