import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.classes import Classes, field_labels
from tapjepa.core.recipe import FIELDS, FusionSettings
from tapjepa.core.scoring.metrics import hits_of, mt5r, top_labels
from tapjepa.core.scoring.objectives import logit_of
from tapjepa.fuse.balance import UNTUNED, final_scores
from tapjepa.fuse.ensemble import Ensemble, Members
from tapjepa.fuse.fitting import fit_fusion


def members(classes, logits):
    """For logits [replica, epoch, clip, class]."""
    replicas, epochs = logits.shape[:2]
    halves = logits.astype(np.float16)
    return Members(
        classes, replicas, range(replicas), range(epochs), lambda h, e, r: halves[h, e, r]
    )


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits.astype(np.float16).astype(float)))


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 4), st.integers(1, 300))
def test_equations_1_and_2_match_their_direct_statement(seed, replicas, epochs, clips):
    rng = np.random.default_rng(seed)
    classes = Classes.count(rng.integers(3, size=9), rng.integers(4, size=9), 3, 4)
    logits = rng.normal(-2, 4, (replicas, epochs, clips, sum(classes.sizes)))
    alpha, beta = (
        {f: rng.uniform(0.01, 5, n).tolist() for f in FIELDS} for n in (replicas, epochs)
    )
    ensemble = Ensemble([members(classes, logits)])
    mixtures = ensemble.mixtures(FusionSettings(replica_weights=alpha, epoch_weights=beta))
    fused = classes.by_field(ensemble.fuse(np.arange(clips), mixtures))
    for field, z in classes.by_field(logits).items():
        stage_1 = np.average(sigmoid(z), axis=0, weights=alpha[field])
        np.testing.assert_allclose(fused[field], np.average(stage_1, 0, beta[field]), rtol=1e-5)


def test_runs_with_different_classes_are_aligned():
    first = Classes.count(np.array([0, 1]), np.array([0, 0]), 2, 1)
    second = Classes.count(np.array([1, 1]), np.array([0, 1]), 2, 2)
    a, b = np.array([[[[1, 2, 3, 4, 5]]]]), -np.array([[[[1, 2, 3, 4, 5, 6]]]]) / 2
    ensemble = Ensemble([members(first, a), members(second, b)])
    fused = ensemble.fuse(np.arange(1), ensemble.mixtures(FusionSettings()))
    (_, _, _, only_first, shared), (*_, also, only_second) = sigmoid(a).ravel(), sigmoid(b).ravel()
    expected = [only_first, (shared + also) / 2, only_second]
    np.testing.assert_allclose(ensemble.classes.by_field(fused)["action"][0], expected, rtol=1e-5)


def test_an_action_without_a_clip_gets_the_prior_and_balance_leaves_it_alone():
    classes = Classes.count(np.array([0, 0, 1]), np.array([0, 0, 0]), 3, 1)
    scores = final_scores(np.full((1, 6), np.nan, np.float32), classes, UNTUNED)
    np.testing.assert_allclose(scores[0], [3 / 6, 2 / 6, 1 / 6, 1, 3 / 5, 2 / 5], rtol=1e-6)


class World:
    """Long-tailed actions, each seen through Gaussian noise, so that the posterior is known."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.verbs, self.nouns = np.divmod(np.arange(400), 20)
        self.prior = 1 / ((self.verbs + 1) * (self.nouns + 1)) ** 1.2
        self.prior /= self.prior.sum()
        drawn = np.concatenate([np.arange(400), self.rng.choice(400, 60_000, p=self.prior)])
        self.classes = Classes.count(self.verbs[drawn], self.nouns[drawn], 20, 20)

    def sample(self, count, sharpness=1.0, prior_power=1.0):
        """Actions in videos of 10, and the logits of a probe that may be overconfident."""
        true = self.rng.choice(400, count, p=self.prior)
        verb, noun = (
            1.2 * (self.rng.normal(size=(count, 20)) + 1.2 * np.eye(20)[labels[true]])
            for labels in (self.verbs, self.nouns)
        )
        joint = np.exp(verb[:, self.verbs] + noun[:, self.nouns]) * self.prior**prior_power
        joint = joint**sharpness / (joint**sharpness).sum(axis=1, keepdims=True)
        grid = joint.reshape(count, 20, 20)
        logits = logit_of(np.hstack([grid.sum(2), grid.sum(1), joint]).astype(np.float32))
        ids, videos = [str(i) for i in range(count)], [str(i // 10) for i in range(count)]
        return Actions(ids, videos, videos, true, self.verbs[true], self.nouns[true]), logits

    def recall(self, actions, logits, settings):
        scores = fit_fusion(self.ensemble(logits), actions, settings).out_of_fold
        hits = hits_of(top_labels(scores, self.classes), actions)
        labels = field_labels(actions.verbs, actions.nouns)
        return np.array([mt5r(hits[field], labels[field]) for field in FIELDS])

    def ensemble(self, *replicas):
        return Ensemble([members(self.classes, np.stack(replicas)[:, None])])


@pytest.mark.parametrize("sharpness", [1, 3], ids=["calibrated", "overconfident"])
@pytest.mark.parametrize("held_out", [0, 50, 1000])
def test_balance_beats_the_papers_ranking_with_any_hold_out(held_out, sharpness):
    world = World()
    actions, logits = world.sample(held_out, sharpness)
    fitted = fit_fusion(world.ensemble(logits), actions, FusionSettings()).settings
    test = world.sample(8000, sharpness)
    assert (world.recall(*test, fitted) > world.recall(*test, FusionSettings(balance="off"))).all()


def test_the_papers_ranking_is_kept_where_it_is_better():
    world = World()
    actions, logits = world.sample(4000, prior_power=0)
    fitted = fit_fusion(world.ensemble(logits), actions, FusionSettings()).settings
    assert max(fitted.prior_power.values()) <= 0.25


def test_weights_are_fitted_only_where_they_win():
    world = World()
    (actions, good), (_, noise) = world.sample(3000), world.sample(3000)
    uneven = fit_fusion(world.ensemble(good, noise), actions, FusionSettings()).settings
    even = fit_fusion(world.ensemble(good, good + 0.01), actions, FusionSettings()).settings
    for field in FIELDS:
        assert uneven.replica_weights[field][0] > 0.8
        assert min(uneven.replica_weights[field]) >= 0
        assert sum(uneven.replica_weights[field]) == pytest.approx(1)
        assert field not in even.replica_weights


def test_a_rows_own_label_never_shapes_its_out_of_fold_scores():
    world = World()
    actions, logits = world.sample(300, prior_power=0.4)
    before = fit_fusion(world.ensemble(logits), actions, FusionSettings()).out_of_fold
    fold = np.isin(actions.video_ids, sorted(set(actions.video_ids))[::5])
    actions.verbs[fold], actions.nouns[fold] = 19, 19
    after = fit_fusion(world.ensemble(logits), actions, FusionSettings()).out_of_fold
    assert np.array_equal(before[fold], after[fold])
    assert not np.array_equal(before, after)
