"""The truth about a moment, the tracker, alerts and their figures, against plain arithmetic."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.labels import Classes
from tapjepa.core.data.moments import IDLE, UNKNOWN, Moments
from tapjepa.core.recipe import Recipe
from tapjepa.core.scoring.outputs import Output, Outputs
from tapjepa.fuse.continuous.alerts import THRESHOLDS, alerts_of, threshold_for
from tapjepa.fuse.continuous.figures import measures
from tapjepa.fuse.continuous.outlook import (
    WAIT,
    EvidenceGatherer,
    Outlook,
    fit_weights,
    usual_probabilities,
)
from tapjepa.fuse.continuous.routine import Routine, Tracker

SECOND = 10**9
RECIPE = Recipe().with_sets(["continuous.enabled=true", "history.stride=1"])
OUTPUTS = Outputs(RECIPE, Classes({"action": np.ones(3, int)}, []))


def moments_of(rows, seconds):
    """One video's rows (start, stop or None, label), at every second."""
    starts = np.array([round(start * SECOND) for start, _, _ in rows])
    stops = np.array([-1 if stop is None else round(stop * SECOND) for _, stop, _ in rows])
    names, labels = ["v"] * len(rows), {"action": np.array([label for _, _, label in rows])}
    actions, ends = Actions(names, names, names, starts, stops, labels), {"v": seconds * SECOND}
    points = RECIPE.window.table(actions, RECIPE.scan, ends)
    return Moments.of(actions, points, SECOND, ends, 5 * SECOND)


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 20)), min_size=1, max_size=8))
def test_now_next_and_the_wait_are_those_of_a_plain_search_among_overlapping_rows(halves):
    rows = [(start / 2, (start + length) / 2, 0) for start, length in halves]
    moments = moments_of(rows, 45)
    assert (moments.cutoffs_ns // SECOND).tolist() == list(range(1, 45))
    for time, now, following, wait in zip(
        range(1, 45), moments.now, moments.next, moments.wait_ns, strict=True
    ):
        under_way = [(start, n) for n, (start, stop, _) in enumerate(rows) if start <= time <= stop]
        later = [(start, n) for n, (start, _, _) in enumerate(rows) if start > time]
        assert now == (max(under_way)[1] if under_way else IDLE)
        assert following == (min(later)[1] if later else UNKNOWN)
        assert wait == (min(later)[0] - time) * SECOND if later else wait > 10**6 * SECOND


def test_a_missing_stop_and_the_end_of_a_video_leave_targets_unknown():
    targets = OUTPUTS.targets_at(moments_of([(2.5, None, 1), (4, 5.5, 0), (8, None, 2)], 16))
    none, u = 3, UNKNOWN
    assert targets[Output("now", "action")].tolist() == [
        *(none, none, 1, 0, 0, none, none),
        *(2, 2, 2, 2, 2, 2, u, u),
    ]
    assert targets[Output("next", "action")].tolist() == [1, 1, 0, 2, 2, 2, 2] + [u] * 8
    # Each class has six bins of a second. From 12 s on, the video ends before the horizon does.
    bins = [1, 0, 0, 3, 2, 1, 0, 5, 5, 5, 5]
    waits = [
        6 * now + bin for now, bin in zip([3, 3, 1, 0, 0, 3, 3, 2, 2, 2, 2], bins, strict=True)
    ]
    assert targets[Output("wait", "action")].tolist() == [*waits, u, u, u, u]
    assert set(targets[Output("start", "action")]) == {u}


def test_the_tracker_times_the_next_start_from_how_long_the_action_has_lasted():
    """Class 0 lasts 3 s and class 1 lasts 8 s. A clip shows only which is under way."""
    rows = [
        (11 * n + at, 11 * n + to, c) for n in range(60) for at, to, c in ((1, 4, 0), (4, 12, 1))
    ]
    routine = Routine.learn(moments_of(rows, 662), "action", 3, 5 * SECOND)
    tracker, soon = Tracker(routine, 5 * SECOND, overlap=1), {}
    for time in range(2, 45):
        under_way = int((time - 1) % 11 >= 3)
        seen = routine.usual_wait * np.where(np.arange(4) == under_way, 1, 1e-9)[:, None]
        found = tracker.look(time * SECOND, seen, is_on_grid=True)
        assert (found.now.argmax(), found.next.argmax()) == (under_way, 1 - under_way)
        assert [some.sum() for some in found] == pytest.approx([1, 1, 1], abs=1e-4)
        soon[time] = found.wait[:, :2].sum()
    assert max(soon[38], soon[39], soon[40]) < 0.1 < 0.5 < soon[44]


def test_clips_that_overlap_by_half_count_half_each():
    rows = [(4 * n, 4 * n + 3, n % 3) for n in range(1, 9)]
    routine = Routine.learn(moments_of(rows, 40), "action", 3, 5 * SECOND)
    seen = usual_probabilities({"action": routine})
    seen[Output("wait", "action")] = (routine.usual_wait * [9, 3, 1, 1, 1, 0.2]).ravel()

    def tracked(stride, *cutoffs):
        recipe = RECIPE.with_sets(["clip.frames=8", f"history.stride={stride}"])
        gatherer = EvidenceGatherer(Outputs(recipe, OUTPUTS.classes), {"action": routine})
        return [gatherer.evidence(int(at * SECOND), seen)[WAIT][:, 2] for at in cutoffs][-1]

    assert tracked(0.5, 6, 6.5) == pytest.approx(tracked(1, 6), abs=0.01)


def test_weights_recover_how_much_too_sure_the_evidence_is():
    rng = np.random.default_rng(0)
    true = rng.dirichlet(np.ones(11), 4000)
    targets = {WAIT: (true.cumsum(axis=1) > rng.random((4000, 1))).argmax(axis=1)}
    kinds = np.stack([4 * np.log(true), rng.normal(size=true.shape)], axis=-1).astype("f4")
    weights = fit_weights({WAIT: kinds}, targets, np.ones(4000, bool))
    assert weights["wait"] == pytest.approx([0.25, 0], abs=0.05)


def test_calibration_corrects_a_probe_that_always_expects_too_long_a_wait():
    routine = Routine.learn(
        moments_of([(4 * n, None, 0) for n in range(9)], 40), "action", 3, 5 * SECOND
    )
    seen = usual_probabilities({"action": routine}) | {Output("wait", "action"): np.ones(24) / 24}
    evidence = EvidenceGatherer(OUTPUTS, {"action": routine}).evidence(SECOND, seen)[WAIT]
    targets = np.repeat(range(6), [3200, 1600, 800, 400, 200, 100])
    many = {WAIT: np.tile(evidence.astype("f4"), (len(targets), 1, 1))}
    weights = fit_weights(many, {WAIT: targets}, np.ones(len(targets), bool))
    assert Outlook(OUTPUTS, many, weights).starts_soon()[0] == pytest.approx(480 / 630, abs=0.02)
    unfitted = fit_weights(many, {WAIT: targets}, np.zeros(len(targets), bool))
    assert Outlook(OUTPUTS, many, unfitted).starts_soon()[0] == pytest.approx(2 / 6, abs=1e-3)


def test_percentiles_and_starts_soon_follow_from_the_bins():
    chances = np.array([0.2, 0.2, 0, 0.2, 0, 0.4]) + 1e-9
    outlook = Outlook(OUTPUTS, {WAIT: np.log(chances, dtype="f4")[None, :, None]}, {"wait": [1]})
    assert outlook.starts_soon() == pytest.approx([0.4], abs=1e-5)
    assert outlook.wait_seconds([0.1, 0.5, 0.9])[0] == pytest.approx([0.5, 3.5, 5], abs=1e-4)


@given(st.integers(0, 999))
def test_alerts_are_two_gaps_apart_and_none_that_is_due_is_missing(seed):
    rng = np.random.default_rng(seed)
    cutoffs, soon = np.tile(np.arange(40) * SECOND // 2, 2), rng.random(80).astype("f4")
    fired = alerts_of(["a"] * 40 + ["b"] * 40, cutoffs, soon, 2 * SECOND)
    place = rng.integers(len(THRESHOLDS))
    for rows in (np.arange(40), np.arange(40, 80)):
        alerts = [row for row in rows if fired[row, place]]
        assert all(later - earlier >= 4 for earlier, later in pairwise(alerts))
        due = [row for row in rows if soon[row] > THRESHOLDS[place]]
        assert set(alerts) <= set(due)
        assert all(any(0 <= row - alert < 4 for alert in alerts) for row in due)


def test_the_threshold_rises_when_predictions_come_more_often_than_the_scan():
    rates, slow = (10 * (1 - THRESHOLDS)).tolist(), RECIPE.with_sets(["history.stride=4"])
    assert threshold_for(rates, 2.01, slow, 4 * SECOND) == pytest.approx(0.8)
    assert threshold_for(rates, 2.01, slow, 2 * SECOND) == pytest.approx(0.9)
    assert threshold_for(rates, 0, slow, None) == 1


def test_the_figures_are_those_of_scikit_learn_and_of_counting():
    rng = np.random.default_rng(0)
    soon = rng.integers(1, 10, 600) / 10 + 0.01
    is_soon, fired = (rng.random(600) < soon**2).astype(float), soon > 0.8
    is_within, error = (np.arange(600) < 200).astype(float), np.repeat([1.0, 2, 4], 200)
    outcomes = {"video": np.arange(600) % 6, "minutes": np.full(600, 1 / 60), "wait error": error}
    outcomes |= {"starts": np.full(600, 0.5), "lead": np.where(is_soon, 1.5, np.nan)}
    outcomes |= {"is within": is_within, "alerts": np.tile(fired[:, None], 4)}
    for name in ("soon", "now", "next"):
        outcomes |= {name: soon, f"is {name}": is_soon}
    outcomes["is next"] = np.where(soon > 0.5, is_soon, np.nan)
    found = {measure.key: measure.figure.value for measure in measures(outcomes)}
    gaps = [abs(p - is_soon[soon == p].mean()) * (soon == p).mean() for p in set(soon)]
    expected = {
        "now_top1": 100 * is_soon.mean(),
        "next_top1": 100 * is_soon[soon > 0.5].mean(),
        "soon_auroc": roc_auc_score(is_soon, soon),
        "soon_calibration_error": sum(gaps),
        "wait_in_mae": 1,
        "wait_out_mae": 3,
        "wait_w_mae": 2,
        "false_alarms_at_2": (1 - is_soon)[fired].sum() / 10,
        "caught_at_2": 100 * is_soon[fired].sum() / 300,
        "lead_at_2": 1.5,
    }
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    outcomes["video"] = is_soon
    assert measures(outcomes)[0].figure[1:] == (0, 100)
