"""Choosing the videos that are kept out of training."""

import hashlib
import math
from collections.abc import Collection, Mapping
from fractions import Fraction
from typing import Literal

import numpy as np

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import Annotations, Split
from tapjepa.core.errors import TapJepaError

USUAL_FRACTION = 0.15


def holdout_split(annotations: Annotations) -> Split:
    """The split that the hold-out comes from: validation, or train for own data without one."""
    lacks_validation = "validation" not in annotations.splits
    return "train" if annotations.layout == "plain" and lacks_validation else "validation"


def holdout_fraction(annotations: Annotations, setting: float | Literal["auto"]) -> float:
    """The meaning of `train.holdout`.

    The challenge allows training on validation, and the paper does. One's own validation.csv is
    there to be scored.
    """
    if setting != "auto":
        return setting
    is_own_validation = annotations.layout == "plain" and "validation" in annotations.splits
    return 1.0 if is_own_validation else USUAL_FRACTION


def holdout_rows(annotations: Annotations, setting: float | Literal["auto"]) -> Ints:
    """The rows of whole videos. No seed moves them, and a larger hold-out holds a smaller one."""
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


def copies_of(
    trained: Collection[str], others: Collection[str], content_ids: Mapping[str, str]
) -> list[str]:
    """Those of the other videos that have another name than a trained one, and its content."""
    known = {content_ids[video] for video in trained if video in content_ids}
    return sorted(video for video in set(others) - set(trained) if content_ids.get(video) in known)


def videos_also_in_train(annotations: Annotations, split: Split) -> set[str]:
    """The videos of another split that have rows in train too. Files are found in any case."""
    if split == "train":
        return set()
    trained = {video.casefold() for video in set(annotations.split("train").video_ids)}
    return {
        video for video in set(annotations.split(split).video_ids) if video.casefold() in trained
    }
