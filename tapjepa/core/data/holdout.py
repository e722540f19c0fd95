"""Choosing what is kept out of training: some videos, some participants, or each fold in turn."""

import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Literal

import numpy as np

from tapjepa.core.arrays import Ints, Mask
from tapjepa.core.data.annotations import Actions, Annotations, Split
from tapjepa.core.data.edits import renumbered
from tapjepa.core.data.labels import LabelSpace
from tapjepa.core.errors import TapJepaError, first_few

USUAL_FRACTION = 0.15


def holdout_split(annotations: Annotations) -> Split:
    """The split that the hold-out comes from: validation, or train for own data without one."""
    lacks_validation = "validation" not in annotations.splits
    return "train" if annotations.layout == "plain" and lacks_validation else "validation"


def holdout_fraction(annotations: Annotations, setting: float | Literal["auto"]) -> float:
    """The fraction of videos that `train.holdout` holds out.

    With `auto`, most of EK-100's validation is trained on, as the challenge allows and the paper
    does. A user's own validation.csv is all held out, since it is there to be scored.
    """
    if setting != "auto":
        return setting
    is_own_validation = annotations.layout == "plain" and "validation" in annotations.splits
    return 1.0 if is_own_validation else USUAL_FRACTION


def fold_holdout_fraction(has_scan: bool) -> float:
    """The fraction of its training videos that a fold holds out.

    Only the scan's outputs need any, since they have no untuned settings to fall back on.
    """
    return USUAL_FRACTION if has_scan else 0


def holdout_rows(annotations: Annotations, setting: float | Literal["auto"]) -> Ints:
    """The held-out rows, which are whole videos.

    No seed changes the choice, and a larger hold-out contains every smaller one.
    """
    split, fraction = holdout_split(annotations), holdout_fraction(annotations, setting)
    actions = annotations.split(split)
    also_trained = videos_also_in_train(annotations, split)
    videos = sorted(
        set(actions.video_ids),
        key=lambda video: (video in also_trained, hashlib.sha256(video.encode()).digest()),
    )
    count = math.ceil(Fraction(str(fraction)) * len(videos))
    if split == "train":
        if fraction == 1:
            raise TapJepaError(
                "train.holdout=1 would leave nothing to train on: without a validation.csv, the "
                "hold-out comes from train.csv. Give a smaller value."
            )
        count = min(count, len(videos) - 1)
    return np.flatnonzero(actions.in_videos(videos[:count]))


def fold_participants(annotations: Annotations, count: int) -> list[list[str]]:
    """Each fold's participants, dealt from train and validation in the order of their names."""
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
    """Pool train and validation, and move these participants' actions to `split`.

    The other actions become train, unless their video is kept out or is a copy of a kept-out video.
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


def videos_also_in_train(annotations: Annotations, split: Split) -> set[str]:
    """The videos of a split that have rows in train too.

    Letter case is ignored, as it is when a video's file is searched for.
    """
    if split == "train":
        return set()
    trained = {video.casefold() for video in set(annotations.split("train").video_ids)}
    return {
        video for video in set(annotations.split(split).video_ids) if video.casefold() in trained
    }


def copies_of(
    trained: Collection[str], others: Collection[str], content_ids: Mapping[str, str]
) -> list[str]:
    """The videos of `others` that have a trained video's content under another name."""
    known = {content_ids[video] for video in trained if video in content_ids}
    return sorted(video for video in set(others) - set(trained) if content_ids.get(video) in known)


def _labelled(annotations: Annotations) -> Actions:
    actions = Actions.joined([annotations.split("train"), annotations.split("validation")])
    return actions.take(np.argsort(actions.ids))


def _with_trained_classes_first(annotations: Annotations) -> Annotations:
    """Renumber a plain dataset's classes, so that kept-out labels shift no trained class."""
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
