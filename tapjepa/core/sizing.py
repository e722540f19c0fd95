"""What the settings that are `auto` mean, for a dataset of a given size."""

import math
from typing import Any

from tapjepa.core.data.annotations import Annotations
from tapjepa.core.data.holdout import holdout_fraction, holdout_split
from tapjepa.core.recipe import USUAL_BATCH, USUAL_EPOCHS, Recipe

STEPS_AN_EPOCH, BATCH_LIMITS = 32, (8, USUAL_BATCH)
STEPS, MOST_EPOCHS = 1600, 100
WIDTH_LIMITS = (128, 512)


def sized(recipe: Recipe, annotations: Annotations, token_width: int) -> Recipe:
    """The recipe with each `auto` of training stated outright, as a run keeps it.

    It depends on how many actions there are, and on no label.
    """
    train, fraction = recipe.train, holdout_fraction(annotations, recipe.train.holdout)
    actions = len(annotations.split("train")) + len(annotations.split("validation"))
    if train.folds:
        actions -= actions // train.folds
    elif not train.holdout_participants:
        actions -= round(fraction * len(annotations.split(holdout_split(annotations))))
    batch = train.batch_clips
    if batch == "auto":
        batch = _power_of_two(actions / STEPS_AN_EPOCH, *BATCH_LIMITS)
    epochs = round(STEPS / max(1, math.ceil(actions / batch)))
    meanings: dict[str, Any] = {
        "train.holdout": fraction,
        "train.batch_clips": batch,
        "train.epochs": min(max(epochs, USUAL_EPOCHS), MOST_EPOCHS),
        "probe.width": min(_power_of_two(4 * math.sqrt(actions), *WIDTH_LIMITS), token_width),
        "probe.action_head": "composed" if annotations.space.has_pairs else "own",
    }
    given = recipe.flat()
    return recipe.updated({key: value for key, value in meanings.items() if given[key] == "auto"})


def _power_of_two(near: float, least: int, most: int) -> int:
    return int(2 ** round(math.log2(min(max(near, least), most))))
