"""Dividing the labelled actions anew, so that whole participants are kept out of training."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tapjepa.core.arrays import Mask
from tapjepa.core.data.annotations import Actions, Annotations, Split
from tapjepa.core.data.edits import renumbered
from tapjepa.core.data.labels import LabelSpace
from tapjepa.core.errors import TapJepaError, first_few


def fold_participants(annotations: Annotations, count: int) -> list[list[str]]:
    """The participants of train and validation, dealt out in the order of their names."""
    everyone = sorted(set(_labelled(annotations).participant_ids))
    if count > len(everyone):
        raise TapJepaError(
            f"train.folds is {count}, but there are only {len(everyone)} participants, or videos "
            f"where none is named: {first_few(everyone)}."
        )
    return [everyone[fold::count] for fold in range(count)]


def keeping_out(
    annotations: Annotations,
    participants: Sequence[str],
    split: Split,
    content_ids: Mapping[str, str],
) -> Annotations:
    """Train and validation together, with these participants' actions as `split`.

    The others' actions are train, except for those in a video that is kept out, or in a copy of it.
    """
    actions = _labelled(annotations)
    if unknown := sorted(set(participants) - set(actions.participant_ids)):
        known = first_few(sorted(set(actions.participant_ids)), most=10)
        raise TapJepaError(f"No action is by {first_few(unknown)}. The participants are {known}.")
    is_kept_out: Mask = np.isin(actions.participant_ids, participants)
    footage = np.array([content_ids.get(video, video.casefold()) for video in actions.video_ids])
    train = actions.take(np.flatnonzero(~np.isin(footage, footage[is_kept_out])))
    if not len(train):
        raise TapJepaError(
            f"Keeping out the videos of {first_few(participants)} leaves nothing to train on."
        )
    splits = {"train": train, split: actions.take(np.flatnonzero(is_kept_out))}
    return _with_trained_classes_first(replace(annotations, splits=splits))


def _labelled(annotations: Annotations) -> Actions:
    actions = Actions.joined([annotations.split("train"), annotations.split("validation")])
    return actions.take(np.argsort(actions.ids))


def _with_trained_classes_first(annotations: Annotations) -> Annotations:
    """Plain files number their classes from all their labels, and those kept out must move none."""
    if annotations.layout == "epic":
        return annotations
    names = {}
    for field, labels in annotations.splits["train"].annotated.items():
        known = annotations.space.names[field]
        trained = {known[label] for label in set(labels.tolist())}
        names[field] = sorted(trained) + sorted(set(known) - trained)
    space = LabelSpace(names)
    splits = {
        s: renumbered(rows, annotations.space, space) for s, rows in annotations.splits.items()
    }
    return replace(annotations, splits=splits, space=space)
