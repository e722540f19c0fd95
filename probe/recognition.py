"""Labelling training clips with what is under way in them, so that probes can recognise a scan."""

import numpy as np

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import Actions

NOTHING = -1
"""The label of a clip that overlaps no action. It is left out of the loss."""


def actions_under_way(
    actions: Actions, cutoffs_ns: Ints, span_ns: int, rng: np.random.Generator
) -> Ints:
    """For each action's clip, the row of an action that overlaps it, or NOTHING.

    Where several do, each is drawn in proportion to its time in the clip.
    """
    chosen, draws = np.full(len(actions), NOTHING), rng.random(len(actions))
    for rows in actions.rows_by_video().values():
        starts, stops = actions.start_ns[rows], actions.take(rows).ends_ns()
        ends = cutoffs_ns[rows, None]
        overlaps = (np.minimum(stops, ends) - np.maximum(starts, ends - span_ns)).clip(min=0)
        totals = overlaps.cumsum(axis=1)
        picks = (totals > draws[rows, None] * totals[:, -1:]).argmax(axis=1)
        chosen[rows] = np.where(totals[:, -1] > 0, rows[picks], NOTHING)
    return chosen
