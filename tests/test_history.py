"""History: what is remembered, that it never looks ahead, and when it is used."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.data.labels import Classes, LabelSpace
from tapjepa.core.data.moments import UNKNOWN
from tapjepa.core.data.windows import View
from tapjepa.core.recipe import FusionSettings, Recipe
from tapjepa.core.scoring.objectives import CrossEntropy
from tapjepa.core.store.request import Request
from tapjepa.core.store.runs import HOLDOUT, TEST, Part, open_runs
from tapjepa.fuse.ensemble import Ensemble
from tapjepa.fuse.figures.summary import Summary
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.history.recall import HALF_LIVES_NS, Scan
from tapjepa.fuse.history.reranking import SMOOTHING_ACTIONS, History
from tapjepa.fuse.tuning.history_weights import sample_rivals
from tapjepa.fuse.tuning.settings import Remembered, fit_fusion
from tapjepa.probe.training.schedule import Schedule, actions_seen
from tests import colours
from tests.conftest import copy_of
from tests.test_edits import edit
from tests.test_fusion import fused, members
from tests.test_prediction import assert_gives, frames_of
from tests.toys import Toy, cli, flip_a_bit, printed, printed_json, sets
from tests.videos import numbered, steady, write_video

SECOND = 10**9
HISTORY = ("history.enabled=true", "history.stride=1")


def table(videos, starts, stops=None, labels=None):
    starts = (np.array(starts) * SECOND).round().astype(int)
    stops = np.full(len(starts), -1) if stops is None else (np.array(stops) * SECOND).astype(int)
    annotated = {} if labels is None else {"action": np.array(labels)}
    return Actions([f"a{n}" for n in range(len(starts))], videos, videos, starts, stops, annotated)


def recalled_by(scan, actions, gap_ns=SECOND):
    rows, recalled = map(np.concatenate, zip(*scan.recollections(actions, gap_ns), strict=True))
    return recalled[np.argsort(rows)]


@given(st.integers(0, 999))
def test_what_is_remembered_is_the_faded_mean_of_the_scan_up_to_the_cut_off(seed):
    rng, classes = np.random.default_rng(seed), Classes({"action": np.ones(3, int)}, [])
    videos, cutoffs = ["a"] * 30 + ["b"] * 30, np.tile(np.arange(1, 31), 2) * 4.0
    seen = rng.dirichlet(np.ones(3), 60).astype(np.float32)
    scan = Scan(classes, table(videos, cutoffs + 1), (cutoffs * SECOND).astype(int), seen)
    actions = table(list(rng.choice(["a", "b"], 80)), rng.integers(1, 130, 80))
    for ours, video, start in zip(
        recalled_by(scan, actions), actions.video_ids, actions.start_ns, strict=True
    ):
        ages = start / SECOND - 1 - cutoffs
        weights = (
            0.5 ** (ages.clip(min=0) * SECOND / HALF_LIVES_NS[:, None])
            * (ages >= 0)
            * (np.array(videos) == video)
        )
        expected = weights @ seen / weights.sum(axis=1, keepdims=True).clip(min=1e-300)
        np.testing.assert_allclose(ours, expected, atol=1e-5)


def test_sampled_rivals_stand_for_the_probability_of_all_the_other_classes():
    rng = np.random.default_rng(0)
    chances, true = rng.dirichlet(np.ones(1000), 200), rng.integers(1000, size=200)
    picked, offsets = sample_rivals(np.log(chances).astype(np.float32), true, rng)
    assert picked[:, 0].tolist() == true.tolist()
    totals = (np.take_along_axis(chances, picked, 1) * np.exp(offsets)).sum(axis=1)
    assert totals.mean() == pytest.approx(1, abs=0.03)


def test_a_worked_example_of_what_follows_what():
    """Class 1 follows class 0 three times. In video d, class 0 begins too late to be seen."""
    starts, stops = [0, 10] * 3 + [9.25, 10], [5, 15] * 3 + [9.75, 15]
    actions = table(list("aabbccdd"), starts, stops, [0, 1] * 4)
    classes = Classes.count(LabelSpace({"action": ["x", "y"]}), actions.annotated)
    lifts, prior = np.exp(History.learn(classes, [actions], SECOND).log_lifts), 0.5
    chances = (np.array([0, 3]) + SMOOTHING_ACTIONS * prior) / (3 + SMOOTHING_ACTIONS)
    np.testing.assert_allclose(lifts, [[chances / prior, [1, 1]]] * len(HALF_LIVES_NS), rtol=1e-5)


def test_a_training_clip_is_labelled_with_an_action_that_overlaps_it():
    """Every clip covers 6 to 10 s: a quarter is in action 0 and half in 1, which has no stop."""
    starts, stops = [2, 8, 30, *[40] * 2000], [7, -1 / SECOND, 31, *[41] * 2000]
    actions, rng = table(["v"] * len(starts), starts, stops), np.random.default_rng(0)
    cutoffs = np.full(len(starts), 10 * SECOND)
    cutoffs[:3] = np.array([2, 20, 39]) * SECOND
    chosen = actions_seen(actions, cutoffs, 4 * SECOND, rng)
    assert chosen[:3].tolist() == [UNKNOWN, 1, UNKNOWN]
    assert np.bincount(chosen[3:]) / 2000 == pytest.approx([1 / 3, 2 / 3], abs=0.04)


def fit_on_errands(seed, shuffled):
    """Each video favours a few classes. The clip's own model knows little, and is miscalibrated."""
    rng, count, size = np.random.default_rng(seed), 30, 12
    labels = np.concatenate(
        [rng.choice(size, count, p=rng.dirichlet(np.full(size, 0.3))) for _ in range(20)]
    )
    videos = [f"v{n:02}" for n in range(20) for _ in range(count)]
    actions = table(videos, np.tile(np.arange(count) * 4 + 2, 20), labels=labels)
    trained, held = actions.take(np.arange(300)), actions.take(np.arange(300, 600))
    classes = Classes.count(LabelSpace({"action": [""] * size}), trained.annotated)
    seen = np.eye(size, dtype=np.float32)[held.labels["action"]]
    if shuffled:
        seen = np.roll(seen, count * rng.integers(1, 10), axis=0)
    scan = Scan(classes, held, held.start_ns + 2 * SECOND, seen)
    logits = 3 * (rng.normal(size=(300, size)) + np.eye(size)[held.labels["action"]])
    ensemble = Ensemble([members(classes, logits[None, None], CrossEntropy)])
    remembered = Remembered(
        History.learn(classes, [trained], SECOND), lambda: scan.recollections(held, SECOND)
    )
    return held, lambda: fit_fusion(
        ensemble, held, FusionSettings(), fused(ensemble, 300), remembered
    )


def test_auto_uses_true_history_and_leaves_off_history_shuffled_between_videos():
    def times_used(shuffled):
        return sum(
            bool(fit_on_errands(seed, shuffled)[1]().settings.history_weights) for seed in range(20)
        )

    assert times_used(shuffled=True) <= 1
    assert times_used(shuffled=False) >= 19


def test_a_folds_labels_never_shape_its_own_history_weights():
    held, fit = fit_on_errands(0, shuffled=False)
    before = fit().out_of_fold
    held.annotated["action"][held.in_videos(["v10", "v15"])] = 3
    after = fit().out_of_fold
    assert before["v10"].history_weights
    assert [before[video] == after[video] for video in ("v10", "v15", "v11")] == [True, True, False]


@pytest.fixture(scope="module")
def errands(tmp_path_factory, checkpoint):
    """Each action is done 8 times running, and in half of the scenes nothing can be seen.

    As in real use, two of validation's videos are trained on, and an action has its cut-off on the
    scan's grid.
    """
    folder = tmp_path_factory.mktemp("errands")
    splits = {"train": 6, "validation": 7, "test": 1}
    data = colours.make_colours(folder / "data", scenes=32, run_length=8, hidden=0.5, splits=splits)
    settings = ("train.batch_clips=16", "train.holdout=0.7")
    toy = Toy(data, folder / "work", checkpoint, (*colours.SETTINGS, *settings))
    edit(toy, "test", lambda rows: [[r[0], 2, *r[2:]] if r[1] == "1.875" else r for r in rows])
    cli(*toy.extract())
    return toy


@pytest.fixture(scope="module")
def remembering(errands, tmp_path_factory):
    toy = copy_of(errands, tmp_path_factory.mktemp("remembering"))
    cli(*toy.extract(*HISTORY))
    cli(*toy.train())
    return toy


def test_a_store_gains_history_by_extracting_only_the_scan(errands, remembering):
    with pytest.raises(TapJepaError, match="in the views scan1"):
        cli(*errands.train(*HISTORY))
    old, new = errands.chunks(), remembering.chunks()
    assert old.items() <= new.items()
    added = [name.rpartition("/")[0] for name in new.keys() - old.keys()]
    assert {name: added.count(name) for name in added} == {
        "validation/scan1": 7 * 31,
        "test/scan1": 31,
    }
    assert "Clips to extract: 248" in printed(*errands.extract(*HISTORY, verb="check"))


def test_a_clip_is_trained_on_the_action_that_follows_it_and_the_one_that_it_shows(remembering):
    """With no stop times, a clip lies wholly within the action that is two before its own."""
    (run,) = open_runs(remembering.work, ["default"])
    schedule, labels = Schedule(run, run.store), {}
    for split in ("train", "validation"):
        for video, start, verb, noun in colours.read_rows(remembering.annotations / f"{split}.csv")[
            1
        ]:
            labels[video, float(start)] = [colours.VERBS.index(verb), colours.NOUNS.index(noun)]
    clips = [clip for batch in schedule.batches(1) for clip in batch]
    moments = [(clip.video_id, clip.start_ns / SECOND) for clip in clips]
    assert len(set(moments)) == len(moments) == 8 * 32
    targets = schedule.targets(1)[[clip.row for clip in clips]]
    assert (targets[:, :2] - [0, len(colours.VERBS)]).tolist() == [labels[m] for m in moments]
    assert targets[:, 3:].tolist() == [
        labels.get((video, start - 2), [UNKNOWN] * 2) for video, start in moments
    ]


def test_history_gains_and_the_table_the_comparison_and_the_report_say_so(
    remembering, tmp_path, no_workers
):
    (row,) = remembering.compare()
    (without,) = remembering.top1(*sets("fusion.history=off"))
    gain = row["history_gain"]
    assert gain["metrics"]["action"]["top1"] == pytest.approx(
        row["metrics"]["action"]["top1"] - without
    )
    assert gain["metrics"]["action"]["top1"] > 10
    assert gain["intervals"]["action"]["top1"][0] > 0
    text = printed("submission", "--work", remembering.work, "--out", tmp_path / "a.zip")
    assert "history's gain" in text
    assert "History is used: it wins" in text
    cli("report", "--work", remembering.work, "--out", page := tmp_path / "a.html")
    assert "History&#39;s gain" in page.read_text()
    assert any(f"Remembered: {verb} " in page.read_text() for verb in colours.VERBS)


def test_a_model_remembers_as_the_pipeline_does_from_a_file_or_a_stream(remembering, tmp_path):
    cli("export", "--work", remembering.work, "--out", tmp_path / "model")
    model, video = tapjepa.load_model(tmp_path / "model", device="cpu"), remembering.video("test0")
    written = remembering.submit(*sets("fusion.balance=off"))["results"]
    predictions = model.predict(video, [22.875, 6.875, 2])
    assert_gives(predictions, [written[f"test0@{at}"] for at in (22.875, 6.875, 2)], 0.01)
    _, rows = colours.read_rows(remembering.annotations / "test.csv")
    assert (
        max(predictions[1].remembered["noun"], key=predictions[1].remembered["noun"].get)
        == rows[5][3]
    )
    assert list(model.watch(frames_of(video), every=2.5)) == model.predict(video, every=2.5)

    cli(
        "export",
        "--work",
        remembering.work,
        "--out",
        tmp_path / "slim",
        "--average",
        "--device=cpu",
    )
    line = ["predict", video, "--at=6.875", "--model", tmp_path / "slim", "--device=cpu"]
    assert printed_json(*line, "--picture", tmp_path / "p.png")[0]["remembered"]
    flip_a_bit(tmp_path / "slim/history.npy")
    with pytest.raises(TapJepaError, match=r"history\.npy is missing or damaged"):
        cli(*line)


def features_of(toy, part):
    (run,) = open_runs(toy.work, ["default"])
    fusion = Fusion([run], run.recipe.fusion)
    actions, found = fusion.actions(part), {}
    for rows, recalled in fusion.recollections(part, actions):
        features = fusion.history.features(recalled)
        found |= {actions.ids[row]: features[:, place] for place, row in enumerate(rows)}
    return found


def test_no_later_pixel_and_no_other_held_out_time_or_label_changes_a_feature(
    errands, tmp_path, no_workers
):
    """The scan clip that ends at 5 s serves an action at 6 s, but not one a frame earlier.

    At a gap of 2 s, it no longer serves the action at 6 s.
    """
    longer_gap = Part("holdout", View("gap", 2 * SECOND))

    def extracted_with(name, last_kept_frame, others):
        data = shutil.copytree(errands.data, tmp_path / name / "data")
        toy = replace(errands, data=data, work=tmp_path / name / "work")
        edit(toy, "train", lambda rows: rows[::8])
        trained_on = {"validation": [["validation1", 3, "cut", "box", 4]], "test": []}
        for split, video in (("validation", "validation0"), ("test", "test0")):
            rows = [
                [video, 6, *others[0][1:]],
                [video, 5.875, *others[0][1:]],
                *([video, *row] for row in others),
                *trained_on[split],
            ]
            colours.write_rows(
                toy.annotations / f"{split}.csv", ["video", "start", "verb", "noun", "stop"], rows
            )
            write_video(
                toy.video(video),
                steady(8, 12),
                params="qp=0",
                picture=lambda n: numbered(
                    n if n <= last_kept_frame else 999, 90 * (n > last_kept_frame)
                ),
            )
        brief = ("train.epochs=1", "train.batch_clips=4", "probe.replicas=1")
        cli(*toy.extract(*HISTORY, *brief, "train.holdout=0.5", "clip.extra_gaps=2"))
        cli(*toy.train())
        at_longer_gap = {"longer gap": features_of(toy, longer_gap)["validation0@6"]}
        return features_of(toy, HOLDOUT) | features_of(toy, TEST) | at_longer_gap

    usual = [[3, "cut", "box", 20], [11, "open", "cup", 12]]
    whole = extracted_with("whole", 999, usual)
    after_40 = extracted_with("40", 40, [[1.5, "wash", "egg", ""], [4.5, "cut", "door", 5]])
    after_39 = extracted_with("39", 39, usual)
    for video in ("validation0", "test0"):
        exact, earlier = f"{video}@6", f"{video}@5.875"
        assert np.allclose(whole[exact], after_40[exact], atol=1e-5)
        assert np.allclose(whole[earlier], after_39[earlier], atol=1e-5)
        assert np.abs(whole[exact] - after_39[exact]).max() > 1e-3
    assert np.allclose(whole["longer gap"], after_39["longer gap"], atol=1e-5)


def test_the_scan_is_sharded_verified_compacted_and_redone_like_any_clips(
    remembering, tmp_path, no_workers
):
    toy = copy_of(remembering, tmp_path)
    shutil.rmtree(toy.work / "tokens.zarr/test/scan1")
    flip_a_bit(toy.work / "tokens.zarr/validation/scan1/c.7.0")
    with pytest.raises(TapJepaError, match="32 clips"):
        toy.verify()
    for shard in ("0/2", "1/2"):
        cli(*toy.extract(), "--shard", shard)
    assert toy.chunks() == remembering.chunks()
    cli("compact", "--work", toy.work, "--out", tmp_path / "small", *sets("cache.bits=4"))
    assert replace(toy, work=tmp_path / "small").chunks().keys() == toy.chunks().keys()

    colours.write_scenes(toy.video("test0"), np.arange(32) % 12)
    cli(*toy.extract(), "--redo=test0")
    cli(*toy.train())
    name = "replica0/epoch6.test-scan1.npy"
    assert toy.scores()[name] != remembering.scores()[name]

    path = toy.annotations / "train.csv"
    header, rows = colours.read_rows(path)
    colours.write_rows(path, [*header, "stop"], [[*row, float(row[1]) + 0.5] for row in rows])
    cli(*toy.extract())
    with pytest.raises(TapJepaError, match="the train stop times changed"):
        toy.submit()


def test_with_one_label_ones_own_probe_and_a_hold_out_from_train(errands, tmp_path, no_workers):
    toy = replace(copy_of(errands, tmp_path), annotations_name="one_label", work=tmp_path / "alone")
    for split in ("validation", "test"):
        (toy.annotations / f"{split}.csv").unlink()
    cli(*toy.extract(*HISTORY, "train.holdout=0.25", "probe.replicas=1", "train.epochs=2"))
    cli(*toy.train("probe.module=tests.own_probes:MeanProbe", "train.loss=cross_entropy"))
    assert sum("scan1" in name for name in toy.chunks()) == 2 * 31
    # The four videos that are trained on have ten of the twelve labels.
    assert np.load(toy.work / "runs/default/replica0/epoch2.holdout-scan1.npy").shape == (62, 10)
    assert "History is used, as asked" in printed(
        "submission", "--work", toy.work, *sets("fusion.history=on")
    )


def test_the_scan_of_ek100_is_under_23000_clips(shared):
    recipe = Recipe().with_sets(["history.enabled=true"])
    clips = Request(recipe, read_annotations(shared / "data/annotations")).clips({})
    assert 20_000 < sum(clip.view.kind == "scan" for clip in clips) <= 23_000


def test_no_gain_is_claimed_from_too_few_held_out_videos(remembering):
    runs = open_runs(remembering.work, ["default"])
    fusion = Fusion(runs, runs[0].recipe.fusion)
    fusion.held_rows = np.flatnonzero(fusion.actions(HOLDOUT).in_videos(["validation0"]))
    table = str(Summary(fusion))
    assert "History is left off. It takes 3 held-out videos" in table
    assert "history's gain" not in table
