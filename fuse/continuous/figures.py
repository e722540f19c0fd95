"""Scoring continuous anticipation as it is used: over whole videos that were not trained on."""

from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tapjepa.core.arrays import Doubles, Mask
from tapjepa.core.data.moments import IDLE, UNKNOWN
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.scoring.metrics import Figure, widening
from tapjepa.core.store.runs import HOLDOUT, Part
from tapjepa.fuse.continuous.alerts import alerts_of, threshold_place
from tapjepa.fuse.continuous.fitting import Calibration, ContinuousFit, Watched
from tapjepa.fuse.continuous.outlook import Outlook
from tapjepa.fuse.members import Selection

ASKED_RATES = (0.5, 1.0, 2.0, 4.0)
NO_VIDEO = "no video"
RESAMPLES = 200
CALIBRATION_BINS = 10

Outcomes = dict[str, NDArray[Any]]
"""Columns with a row for each moment. A number is NaN where the truth is not known."""
Statistic = Callable[[Doubles], float]
"""It takes a weight for each moment, which is how often a resample has that moment's video."""


class Measure(NamedTuple):
    """One line of the figures."""

    key: str
    title: str
    digits: int
    figure: Figure

    def __str__(self) -> str:
        value, low, high = (f"{number:.{self.digits}f}" for number in self.figure)
        if np.isnan(self.figure.value):
            return "-"
        return value if np.isnan(self.figure.low) else f"{value} [{low}, {high}]"


def unseen_outcomes(selections: Sequence[Selection], part: Part) -> tuple[Outcomes, Outcomes]:
    """The outcomes of a run or of its folds, and those of a baseline that sees no video.

    The baseline knows the training labels and the time since the video began. A video is scored
    only if neither the probes nor the calibration that scores it have seen it.
    """
    model, baseline = (
        _joined([_of_part(ContinuousFit(selection, is_blind), part) for selection in selections])
        for is_blind in (False, True)
    )
    return model, _with_random_alerts(baseline, model, selections[0].run.recipe.soon_ns)


def _of_part(fit: ContinuousFit, part: Part) -> Outcomes:
    """What was said at every moment of a part, and what was true."""
    run, every = fit.selection.run, [_outcomes(fit, *some) for some in fit.calibrated(part)]
    videos = run.calibration_videos
    if part != HOLDOUT:
        seen = {*run.trained.video_ids, *run.table(HOLDOUT).video_ids}
        videos = set(run.table(part).video_ids) - seen
    elif len(videos) < 2:
        videos = set()  # No other video could calibrate the one that is scored.
    return among(_joined(every), "video", videos)


def _joined(several: Sequence[Outcomes]) -> Outcomes:
    """The moments of one after those of another."""
    return {name: np.concatenate([some[name] for some in several]) for name in several[0]}


def among(outcomes: Outcomes, column: str, values: Collection[str]) -> Outcomes:
    """The moments of some videos, or of some participants."""
    rows = np.isin(outcomes[column], list(values))
    return {name: some[rows] for name, some in outcomes.items()}


def _outcomes(fit: ContinuousFit, watched: Watched, calibration: Calibration) -> Outcomes:
    run, moments = fit.selection.run, watched.moments
    recipe, actions = run.recipe, moments.actions
    assert recipe.scan
    outlook = Outlook(run.outputs, watched.evidence, calibration.weights)
    fired, soon = fit.alerts(watched, calibration.weights)
    waits, horizon = moments.wait_ns / SECOND_NS, recipe.continuous.horizon
    videos, places, counts = np.unique(moments.video_ids, return_inverse=True, return_counts=True)
    rows_of = actions.rows_by_video()
    own_rows = [rows_of[video] for video in videos]
    (median,) = outlook.wait_seconds([0.5]).T
    outcomes = {
        "video": videos[places],
        "participant": np.array([actions.participant_ids[rows[0]] for rows in own_rows])[places],
        "minutes": np.full(len(places), recipe.scan.number / SECOND_NS / 60),
        "starts": (np.array(list(map(len, own_rows))) / counts)[places],
        "soon": soon,
        "is soon": _where(moments.sees_ahead(recipe.soon_ns), moments.wait_ns <= recipe.soon_ns),
        "lead": _where(moments.wait_ns <= recipe.soon_ns, waits),
        "is within": _where(moments.sees_ahead(recipe.horizon_ns), waits <= horizon),
        "wait error": np.abs(median - waits.clip(max=horizon)),
        "alerts": fired[:, [threshold_place(calibration.false_alarms, r) for r in ASKED_RATES]],
        "cutoff": moments.cutoffs_ns,
    }
    questions: tuple[Literal["now", "next"], ...] = ("now", "next")
    for question, rows in zip(questions, (moments.now, moments.next), strict=True):
        probabilities = outlook.actions(question)
        true = run.classes.columns("action", actions.labels["action"])[rows.clip(min=0)]
        true[rows == IDLE] = probabilities.shape[1] - 1
        outcomes[question] = probabilities.max(axis=1)
        outcomes[f"is {question}"] = _where(rows != UNKNOWN, probabilities.argmax(axis=1) == true)
    return outcomes


def _where(is_known: Mask, values: NDArray[Any]) -> Doubles:
    return np.where(is_known, values, np.nan)


def _with_random_alerts(baseline: Outcomes, model: Outcomes, soon_ns: int) -> Outcomes:
    """A baseline of the same moments, whose alerts are at random and are as often false."""
    draws = np.random.default_rng(0).random(len(model["lead"]), np.float32)
    fired = alerts_of(model["video"].tolist(), model["cutoff"], draws, soon_ns)
    is_false = np.isnan(model["lead"])
    ours, theirs = model["alerts"][is_false].sum(axis=0), fired[is_false].sum(axis=0)
    return baseline | {"alerts": fired[:, np.abs(theirs[:, None] - ours).argmin(axis=0)]}


def measures(outcomes: Outcomes) -> list[Measure]:
    """Every figure, with a 95% interval from a bootstrap over the videos."""
    error, is_within = outcomes["wait error"], outcomes["is within"]
    inside, outside = (partial(_mean, _where(is_within == side, error)) for side in (1, 0))
    lines: list[tuple[str, str, int, Statistic]] = [
        ("now_top1", "Now, top-1 %", 1, partial(_mean, 100 * outcomes["is now"])),
        ("next_top1", "Next, top-1 %", 1, partial(_mean, 100 * outcomes["is next"])),
        ("soon_auroc", "Starts soon, AUROC", 3, _auroc(outcomes["soon"], outcomes["is soon"])),
    ]
    for name, title in (("soon", "Starts soon"), ("now", "Now"), ("next", "Next")):
        statistic = _calibration_error(outcomes[name], outcomes[f"is {name}"])
        lines.append((f"{name}_calibration_error", f"{title}, calibration error", 3, statistic))
    lines += [
        ("wait_in_mae", "Wait within the horizon, inMAE s", 2, inside),
        ("wait_out_mae", "Wait beyond it, outMAE s", 2, outside),
        ("wait_w_mae", "Their mean, wMAE s", 2, lambda w: (inside(w) + outside(w)) / 2),
    ]
    is_true = ~np.isnan(outcomes["lead"])
    for rate, fired in zip(ASKED_RATES, outcomes["alerts"].T, strict=True):
        false = partial(_ratio, fired & ~is_true, outcomes["minutes"])
        caught = partial(_ratio, 100 * (fired & is_true), outcomes["starts"])
        lead = partial(_mean, _where(fired, outcomes["lead"]))
        lines += [
            (f"false_alarms_at_{rate:g}", f"Asked for {rate:g}: false alarms a minute", 2, false),
            (f"caught_at_{rate:g}", f"Asked for {rate:g}: starts caught %", 1, caught),
            (f"lead_at_{rate:g}", f"Asked for {rate:g}: mean lead s", 2, lead),
        ]
    videos, places = np.unique(outcomes["video"], return_inverse=True)
    even = np.full(len(videos), 1 / len(videos))
    resamples = np.random.default_rng(0).multinomial(len(videos), even, RESAMPLES)
    return [
        Measure(key, title, digits, _figure(statistic, resamples, places, _largest(title)))
        for key, title, digits, statistic in lines
    ]


def _largest(title: str) -> float:
    """The largest value that a figure of this title can have."""
    if title.endswith("%"):
        return 100.0
    return 1.0 if title.endswith(("AUROC", "calibration error")) else np.inf


def _figure(
    statistic: Statistic, resamples: NDArray[Any], places: NDArray[Any], largest: float
) -> Figure:
    value, videos = statistic(np.ones(len(places))), resamples.shape[1]
    if videos < 2 or np.isnan(value):
        return Figure(value)
    others = np.array([statistic(counts[places].astype(float)) for counts in resamples])
    ends = np.nanpercentile(others, [2.5, 97.5])
    below, above = (np.abs(ends - np.nanmean(others)) * widening(videos)).tolist()
    return Figure(value, max(0.0, value - below), min(largest, value + above))


def _ratio(above: NDArray[Any], below: NDArray[Any], weights: Doubles) -> float:
    total = float(below @ weights)
    return float(above @ weights) / total if total else np.nan


def _mean(values: Doubles, weights: Doubles) -> float:
    is_known = ~np.isnan(values)
    return _ratio(np.where(is_known, values, 0), is_known, weights)


def _auroc(probabilities: NDArray[Any], truth: Doubles) -> Statistic:
    """How often a true moment has a higher probability than a false one. A tie counts as half."""
    ranks = np.unique(probabilities, return_inverse=True)[1]

    def auroc(weights: Doubles) -> float:
        true, false = (np.bincount(ranks, weights * (truth == side)) for side in (1, 0))
        pairs = float(true.sum() * false.sum())
        return float(true @ (false.cumsum() - false / 2)) / pairs if pairs else np.nan

    return auroc


def _calibration_error(probabilities: NDArray[Any], truth: Doubles) -> Statistic:
    """The mean distance from stated to observed frequency, over equal bins of the stated one."""
    bins = np.minimum(probabilities * CALIBRATION_BINS, CALIBRATION_BINS - 1).astype(np.int64)
    is_known = ~np.isnan(truth)
    excess = np.where(is_known, probabilities - truth, 0)

    def error(weights: Doubles) -> float:
        total = float(is_known @ weights)
        return float(np.abs(np.bincount(bins, excess * weights)).sum()) / total if total else np.nan

    return error
