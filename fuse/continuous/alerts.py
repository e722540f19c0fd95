"""Alerts: when one fires, and the threshold that gives a rate of false alarms."""

import math
from collections.abc import Sequence

import numpy as np

from tapjepa.core.arrays import Doubles, Floats, Ints, Mask
from tapjepa.core.data.annotations import NEVER
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import Recipe

THRESHOLDS = np.linspace(0, 1, 201)
USUAL_FALSE_ALARMS = 2.0


class Alarm:
    """The alerts of one video, at each of several thresholds.

    An alert covers the two gaps after its cut-off, and no other fires until those have passed. So
    no two alerts can claim one start, and an alert is false exactly when no start comes in time.
    """

    def __init__(self, thresholds: Doubles, soon_ns: int) -> None:
        self._thresholds, self._soon_ns = thresholds, soon_ns
        self._quiet_until_ns = np.full(len(thresholds), -NEVER)

    def fires(self, cutoff_ns: int, starts_soon: float) -> Mask:
        """For each threshold, whether this moment has an alert."""
        fired: Mask = (starts_soon > self._thresholds) & (cutoff_ns >= self._quiet_until_ns)
        self._quiet_until_ns[fired] = cutoff_ns + self._soon_ns
        return fired


def alerts_of(
    video_ids: Sequence[str], cutoffs_ns: Ints, starts_soon: Floats, soon_ns: int
) -> Mask:
    """[moment, threshold] for whole videos, each in the order of time."""
    fired = np.zeros((len(video_ids), len(THRESHOLDS)), bool)
    alarms = {video: Alarm(THRESHOLDS, soon_ns) for video in set(video_ids)}
    for row, video in enumerate(video_ids):
        fired[row] = alarms[video].fires(int(cutoffs_ns[row]), float(starts_soon[row]))
    return fired


def false_alarm_rates(
    fired: Mask, is_soon: Mask, starts_soon: Floats, minutes: float
) -> list[float]:
    """False alarms a minute at each threshold, from held-out alerts. They never rise with it.

    A few videos have few false alarms, so the count is averaged with the number that the alerts'
    own probabilities lead one to expect. One standard error is added, to err on the quiet side.
    """
    falseness = (~is_soon + (1 - starts_soon)) / 2
    counts = falseness @ fired
    rates = (counts + np.sqrt(counts)) / minutes if minutes else np.full(len(THRESHOLDS), 1e9)
    return list(np.maximum.accumulate(rates[::-1])[::-1].tolist())


def threshold_for(
    rates: Sequence[float], false_alarms: float, recipe: Recipe, step_ns: int | None
) -> float:
    """The threshold for predictions that are a step apart, where `rates` are those of the scan.

    More predictions are more chances for a false alarm, until they come so close together that
    they say the same.
    """
    assert recipe.scan
    same_ns, stride_ns = 3 * recipe.soon_ns / 4, recipe.scan.number
    chances = max(stride_ns, same_ns) / max(step_ns or stride_ns, same_ns)
    return float(THRESHOLDS[threshold_place([rate * chances for rate in rates], false_alarms)])


def threshold_place(rates: Sequence[float], false_alarms: float) -> int:
    """The place of the lowest threshold that keeps within a rate. The highest never fires."""
    if not 0 <= false_alarms < math.inf:
        raise TapJepaError(f"False alarms a minute must be 0 or more, not {false_alarms}.")
    within = (place for place, rate in enumerate(rates) if rate <= false_alarms)
    return next(within, len(rates) - 1) if false_alarms else len(rates) - 1
