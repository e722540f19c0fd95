import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import recall_score, top_k_accuracy_score

import tapjepa
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.labels import Classes, LabelSpace
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.scoring.metrics import (
    accuracy_figure,
    class_mean,
    class_mean_figure,
    hits_of,
    top_labels,
)
from tapjepa.core.scoring.objectives import CrossEntropy, FocalLoss, focal_logit
from tapjepa.fuse.ensemble import Ensemble, Members
from tapjepa.fuse.ranking import Ranker
from tapjepa.fuse.tuning.settings import fit_fusion

FIELDS = ("verb", "noun", "action")


def counted(verbs, nouns, verb_classes, noun_classes):
    space = LabelSpace({"verb": [""] * verb_classes, "noun": [""] * noun_classes})
    return Classes.count(space, {"verb": np.array(verbs), "noun": np.array(nouns)})


def members(classes, logits, objective=FocalLoss):
    """For logits [replica, epoch, clip, class]."""
    replicas, epochs = logits.shape[:2]
    halves = logits.astype(np.float16)
    return Members(
        objective(classes),
        replicas,
        range(replicas),
        range(epochs),
        lambda h, e, r: halves[h, e, r],
    )


def sigmoid(logits):
    return 1 / (1 + np.exp(-logits.astype(np.float16).astype(float)))


def fused(ensemble, rows, settings=None):
    return ensemble.fuse(np.arange(rows), ensemble.mixtures(settings or FusionSettings()))


@given(st.integers(0, 999), st.integers(1, 4), st.integers(1, 4), st.integers(1, 300))
def test_equations_1_and_2_match_their_direct_statement(seed, replicas, epochs, clips):
    rng = np.random.default_rng(seed)
    classes = counted(rng.integers(3, size=9), rng.integers(4, size=9), 3, 4)
    logits = rng.normal(-2, 4, (replicas, epochs, clips, sum(classes.sizes)))
    alpha, beta = (
        {f: rng.uniform(0.01, 5, n).tolist() for f in FIELDS} for n in (replicas, epochs)
    )
    settings = FusionSettings(replica_weights=alpha, epoch_weights=beta)
    ours = classes.by_field(fused(Ensemble([members(classes, logits)]), clips, settings))
    for field, z in classes.by_field(logits).items():
        stage_1 = np.average(sigmoid(z), axis=0, weights=alpha[field])
        np.testing.assert_allclose(ours[field], np.average(stage_1, 0, beta[field]), rtol=1e-5)


def test_a_run_with_fewer_epochs_takes_the_last_epoch_weights():
    classes = counted([0], [0], 1, 1)
    long, short = np.ones((1, 2, 1, 3)) * [[[1]], [[2]]], np.full((1, 1, 1, 3), -3)
    ensemble = Ensemble([members(classes, long), members(classes, short)])
    settings = FusionSettings(epoch_weights={field: [1, 4] for field in FIELDS})
    expected = np.average(sigmoid(np.array([1, 2, -3])), weights=[1, 4, 4])
    np.testing.assert_allclose(fused(ensemble, 1, settings), [[expected] * 3], rtol=1e-5)


def test_runs_with_different_classes_are_aligned():
    first, second = counted([0, 1], [0, 0], 2, 1), counted([1, 1], [0, 1], 2, 2)
    a, b = np.array([[[[1, 2, 3, 4, 5]]]]), -np.array([[[[1, 2, 3, 4, 5, 6]]]]) / 2
    ensemble = Ensemble([members(first, a), members(second, b)])
    (_, _, _, only_first, shared), (*_, also, only_second) = sigmoid(a).ravel(), sigmoid(b).ravel()
    expected = [only_first, (shared + also) / 2, only_second]
    np.testing.assert_allclose(
        ensemble.classes.by_field(fused(ensemble, 1))["action"][0], expected, rtol=1e-5
    )


def test_runs_of_different_losses_are_averaged_as_probabilities():
    classes = Classes({"action": np.array([1, 1])}, [])
    focal = members(classes, focal_logit(np.float32([[[[0.9, 0.1]]]])))
    softmax = members(classes, np.log([[[[0.3, 0.7]]]]) + 2, CrossEntropy)
    ensemble = Ensemble([focal, softmax])
    ranking = Ranker(ensemble.objective).rank(fused(ensemble, 1), FusionSettings())
    np.testing.assert_allclose(ranking.probabilities[0], [0.6, 0.4], atol=0.002)


def test_an_action_without_a_clip_gets_the_prior_and_balance_leaves_it_alone():
    classes = counted([0, 0, 1], [0, 0, 0], 3, 1)
    ranking = Ranker(FocalLoss(classes)).rank(np.full((1, 6), np.nan, np.float32), FusionSettings())
    for scores in ranking:
        np.testing.assert_allclose(scores[0], [3 / 6, 2 / 6, 1 / 6, 1, 3 / 5, 2 / 5], rtol=1e-6)


def test_a_worked_example_of_balance():
    """Verb 2 is never trained. Every class is frequent enough for its rows to be 10,000 x prior."""
    classes = counted([0] * 8 + [1] * 2, [0] * 5 + [1] * 5, 3, 2)
    assert classes.pairs == [(0, 0), (0, 1), (1, 1)]
    verb, noun, action = [0.5, 0.2, 0.3], [0.6, 0.4], [0.5, 0.3, 0.2]
    verb_prior, noun_prior, action_prior = (
        [9 / 13, 3 / 13, 1 / 13],
        [0.5, 0.5],
        [6 / 13, 4 / 13, 3 / 13],
    )
    expected = [
        math.log(p / (10_000 * q))
        for p, q in zip(verb + noun, verb_prior + noun_prior, strict=True)
    ]
    expected[2] -= 1000
    for (v, n), own, prior in zip(classes.pairs, action, action_prior, strict=True):
        implied = verb[v] * noun[n] * prior / (verb_prior[v] * noun_prior[n])
        expected.append(math.log(math.sqrt(own * implied) / (10_000 * prior)))
    ranking = Ranker(CrossEntropy(classes)).rank(
        np.float32([verb + noun + action]), FusionSettings()
    )
    np.testing.assert_allclose(ranking.balanced[0], expected, atol=1e-3)
    np.testing.assert_allclose(tapjepa.balance([verb], [8, 2, 0])[0], expected[:3], atol=1e-3)


def test_balance_does_not_overrate_a_class_too_rare_to_have_less_than_one_row():
    scores = tapjepa.balance([[1 / 3] * 3], [10**8, 99, 9])[0]
    assert scores[2] - scores[1] == pytest.approx(0.0045, abs=1e-3)


@given(st.integers(0, 999), st.integers(7, 40), st.integers(1, 200))
def test_the_metrics_are_scikit_learns(seed, classes, rows):
    rng = np.random.default_rng(seed)
    labels = np.minimum(rng.geometric(0.2, rows) - 1, classes - 1)
    scores = rng.normal(size=(rows, classes)) + np.eye(classes)[labels]
    top1, top5 = (
        100 * top_k_accuracy_score(labels, scores, k=k, labels=range(classes)) for k in (1, 5)
    )
    in_five = (np.argsort(-scores)[:, :5] == labels[:, None]).any(axis=1)
    mt5r = 100 * recall_score(
        labels, np.where(in_five, labels, -1), labels=np.unique(labels), average="macro"
    )
    assert tapjepa.metrics(scores, labels) == pytest.approx(
        {"top1": top1, "top5": top5, "mt5r": mt5r}
    )


def test_intervals_are_over_videos_and_one_video_gives_none():
    hits = np.arange(2000) % 2 == 0
    by_rows = accuracy_figure(hits, [str(n) for n in range(2000)])
    assert by_rows == pytest.approx(
        (50, 50 - 196 * 0.5 / 2000**0.5, 50 + 196 * 0.5 / 2000**0.5), abs=0.3
    )
    by_videos = accuracy_figure(hits, [str(n % 20) for n in range(2000)])
    assert by_videos == pytest.approx((50, 30, 70), abs=5)
    assert str(class_mean_figure(hits, np.arange(2000) % 3, ["v"] * 2000)) == "50.00"


class World:
    """Long-tailed actions, each seen through Gaussian noise, so that the posterior is known."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.verbs, self.nouns = np.divmod(np.arange(400), 20)
        self.prior = 1 / ((self.verbs + 1) * (self.nouns + 1)) ** 1.2
        self.prior /= self.prior.sum()
        drawn = np.concatenate([np.arange(400), self.rng.choice(400, 60_000, p=self.prior)])
        self.classes = counted(self.verbs[drawn], self.nouns[drawn], 20, 20)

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
        logits = focal_logit(np.hstack([grid.sum(2), grid.sum(1), joint]).astype(np.float32))
        ids, videos = [str(i) for i in range(count)], [str(i // 10) for i in range(count)]
        labels = {"verb": self.verbs[true], "noun": self.nouns[true]}
        return Actions(ids, videos, videos, true, true, labels), logits

    def fit(self, actions, *replicas):
        ensemble = Ensemble([members(self.classes, np.stack(replicas)[:, None])])
        return fit_fusion(ensemble, actions, FusionSettings(), fused(ensemble, len(actions)))

    def recall(self, actions, logits, settings):
        ensemble = Ensemble([members(self.classes, logits[None, None])])
        ranking = Ranker(ensemble.objective).rank(fused(ensemble, len(actions)), settings)
        scores = ranking.balanced if settings.balance == "auto" else ranking.plain
        hits = hits_of(top_labels(scores, self.classes), actions)
        return np.array(
            [class_mean(hits[field], labels) for field, labels in actions.labels.items()]
        )


@pytest.mark.parametrize("sharpness", [1, 3], ids=["calibrated", "overconfident"])
@pytest.mark.parametrize("held_out", [0, 50, 1000])
def test_balance_beats_the_papers_ranking_with_any_hold_out(held_out, sharpness):
    world = World()
    fitted = world.fit(*world.sample(held_out, sharpness)).settings
    test = world.sample(8000, sharpness)
    assert (world.recall(*test, fitted) > world.recall(*test, FusionSettings(balance="off"))).all()


def test_the_papers_ranking_is_kept_where_it_is_better():
    world = World()
    assert max(world.fit(*world.sample(4000, prior_power=0)).settings.prior_power.values()) <= 0.25


def test_weights_are_fitted_only_where_they_win():
    world = World()
    (actions, good), (_, noise) = world.sample(3000), world.sample(3000)
    uneven, even = (world.fit(actions, good, other).settings for other in (noise, good + 0.01))
    for field in FIELDS:
        assert uneven.replica_weights[field][0] > 0.8
        assert min(uneven.replica_weights[field]) >= 0
        assert sum(uneven.replica_weights[field]) == pytest.approx(1)
        assert field not in even.replica_weights


def test_a_member_that_knows_nothing_gets_almost_no_weight():
    """The other member is the true posterior, so the likeliest mixture is that one alone."""
    world = World()
    actions, good = world.sample(3000)
    even_chances = np.concatenate([np.full(size, 1 / size, np.float32) for size in (20, 20, 400)])
    ignorant = np.broadcast_to(focal_logit(even_chances), good.shape)
    weights = world.fit(actions, good, ignorant).settings.replica_weights
    assert weights["action"][0] > 0.95


@pytest.mark.parametrize("rows", [300, 600, 900, 1500])
def test_a_folds_labels_never_shape_what_is_chosen_for_it(rows):
    """At these sizes the choices are close calls, so any leak tips one of them."""
    world = World()
    (actions, good), (_, noise) = world.sample(rows, prior_power=0.4), world.sample(rows)
    before = world.fit(actions, good, noise).out_of_fold
    videos = sorted(set(actions.video_ids))[::5]
    rivals = world.classes.by_field(noise)
    for field, labels in actions.annotated.items():
        labels[actions.in_videos(videos)] = rivals[field].argmax(1)[actions.in_videos(videos)]
    after = world.fit(actions, good, noise).out_of_fold
    assert all(before[video] == after[video] for video in videos)
    assert before != after


def test_a_confident_probes_best_five_keep_their_order():
    classes = Classes({"action": np.full(8, 10)}, [])
    logits = np.float16([[-900, -800, -700, -440, -330, -220, -110, 0]])
    ensemble = Ensemble([Members(CrossEntropy(classes), 1, [0], [1], lambda *_: logits)])
    ranking = Ranker(ensemble.objective).rank(fused(ensemble, 1), FusionSettings())
    for scores in (ranking.plain, ranking.balanced):
        assert np.argsort(-scores[0], kind="stable")[:5].tolist() == [7, 6, 5, 4, 3]
