from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.windows import EVALUATION, View
from tapjepa.core.recipe import Recipe


def window(*sets):
    return Recipe().with_sets(sets).window


def actions_at(*seconds):
    ids, starts = (
        [f"a{n}" for n in range(len(seconds))],
        (np.array(seconds) * 1e9).round().astype(int),
    )
    return Actions(ids, ["v"] * len(ids), ids, starts, starts, {})


@pytest.mark.parametrize("gap", [1, 0.25, 3])
def test_training_gaps_follow_the_papers_distribution_and_scale_with_the_gap(gap):
    own = window(f"clip.gap={gap}")
    gaps = np.array([own.gap_before(f"P01_01_{n}", View("draw", n % 4)) for n in range(4000)]) / gap
    assert 0 < gaps.min() < 0.06e9
    assert 1.69e9 < gaps.max() < 1.75e9
    assert gaps.mean() == pytest.approx(0.875e9, rel=0.03)


@given(st.sampled_from([3, 7.5, 8, 29.97, 30]), st.integers(0, 10**13))
def test_instants_are_never_before_the_exact_ones_nor_a_nanosecond_after(fps, cutoff):
    instants = window(f"clip.fps={fps}").instants_ns(cutoff)
    exact = [cutoff - k * 10**9 / Fraction(str(fps)) for k in range(31, -1, -1)]
    assert instants[-1] == cutoff
    assert all(0 <= ours - theirs < 1 for ours, theirs in zip(instants, exact, strict=True))


@given(
    st.lists(st.floats(0, 6).map(lambda s: round(s, 2)), min_size=1), st.sampled_from([0.3, 1, 2])
)
def test_a_clip_has_a_frame_exactly_when_its_cut_off_is_not_before_the_first(starts, gap):
    own, actions = window(f"clip.gap={gap}"), actions_at(*starts)
    for view in (EVALUATION, View("draw", 1), View("gap", 5 * 10**8)):
        cutoffs = actions.start_ns - [own.gap_before(name, view) for name in actions.ids]
        assert np.array_equal(own.has_frame(actions, view, {}), cutoffs >= 0)
        assert np.array_equal(own.has_frame(actions, view, {"v": 10**9}), cutoffs >= 10**9)


def test_the_scan_is_a_grid_from_zero_up_to_the_last_cut_off():
    for last_start, cutoffs in ((13, [4, 8, 12]), (12.99, [4, 8]), (3, [])):
        points = window().scan_points(actions_at(2.5, last_start), 4 * 10**9, {})
        assert (points.start_ns / 1e9 - 1).tolist() == cutoffs


@pytest.mark.parametrize("name", ["evaluation", "draw12", "gap0.25", "gap20", "scan3.25"])
def test_a_view_is_found_from_its_name(name):
    assert View.named(name).name == name
