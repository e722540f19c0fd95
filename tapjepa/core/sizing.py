"""What the settings that are `auto` mean, for a dataset of a given size."""

import math
from typing import Any

from tapjepa.core.data.annotations import Annotations
from tapjepa.core.data.holdout import fold_holdout_fraction, holdout_fraction, holdout_split
from tapjepa.core.recipe import USUAL_BATCH, Recipe

STEPS_AN_EPOCH, BATCH_LIMITS = 32, (8, USUAL_BATCH)
STEPS, FEWEST_EPOCHS, MOST_EPOCHS = 1600, 8, 100
HIGHEST_RATE, ACTIONS_AT_THAT_RATE = 5e-3, 600
"""With more actions, the rate falls as their square root."""
WIDTH_LIMITS = (128, 512)


def sized(recipe: Recipe, annotations: Annotations, token_width: int) -> Recipe:
    """The recipe with each `auto` of training replaced by a value, as a run stores it.

    The values depend on how many actions there are, and on no label.
    """
    train, fraction = recipe.train, holdout_fraction(annotations, recipe.train.holdout)
    actions = len(annotations.split("train")) + len(annotations.split("validation"))
    if train.folds:
        actions -= actions // train.folds
        actions -= round(fold_holdout_fraction(bool(recipe.scan)) * actions)
    elif train.holdout_participants:
        everyone = (
            annotations.split("train").participant_ids
            + annotations.split("validation").participant_ids
        )
        actions = sum(participant not in train.holdout_participants for participant in everyone)
    else:
        actions -= round(fraction * len(annotations.split(holdout_split(annotations))))
    batch = train.batch_clips
    if batch == "auto":
        batch = _power_of_two(actions / STEPS_AN_EPOCH, *BATCH_LIMITS)
    epochs = round(STEPS / max(1, math.ceil(actions / batch)))
    rate = HIGHEST_RATE / math.sqrt(max(1, actions / ACTIONS_AT_THAT_RATE))
    meanings: dict[str, Any] = {
        "train.holdout": fraction,
        "train.batch_clips": batch,
        "train.epochs": min(max(epochs, FEWEST_EPOCHS), MOST_EPOCHS),
        "train.learning_rate": float(f"{rate:.2g}"),
        "probe.kind": "simple" if recipe.probe.blocks == 1 else "attentive",
        "probe.width": min(_power_of_two(4 * math.sqrt(actions), *WIDTH_LIMITS), token_width),
        "probe.action_head": "composed" if annotations.space.has_pairs else "own",
    }
    given = recipe.flat()
    return recipe.updated({key: value for key, value in meanings.items() if given[key] == "auto"})


def _power_of_two(near: float, least: int, most: int) -> int:
    return int(2 ** round(math.log2(min(max(near, least), most))))
