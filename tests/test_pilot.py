"""`tapjepa pilot`: its table, its advice, and what it may not look at or leave behind."""

import json

import numpy as np
import pytest
import torch

from tapjepa import TapJepaError
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.request import Request
from tapjepa.extract.backbone.networks import Encoder
from tapjepa.extract.plan import Room
from tapjepa.pilot import probes
from tapjepa.pilot.probes import CrossValidation, Outcomes
from tapjepa.pilot.trial import Trial, sample_of
from tests import colours
from tests.toys import SETTINGS, files_in, printed, sets


@pytest.fixture(autouse=True)
def few_steps(monkeypatch):
    monkeypatch.setattr(probes, "FEWEST_STEPS", 1)
    monkeypatch.setattr(probes, "EPOCHS", 8)


def pilot(toy, *arguments):
    settings = sets(f"backbone.checkpoint={toy.checkpoint}", *SETTINGS, "clip.resolution=48")
    inputs = ["--data", toy.data, "--annotations", toy.annotations]
    return printed("pilot", *inputs, *settings, "--device=cpu", *arguments)


def actions_of(labels, videos):
    names, zeros = [f"v{n % videos}" for n in range(len(labels))], np.zeros(len(labels), int)
    return Actions(names, names, names, zeros, zeros, {"action": labels})


def test_one_pass_a_resolution_gives_every_arm_and_writes_nothing(learner, tmp_path, monkeypatch):
    """Of the 72 training actions, two come before their video has a picture."""
    _, rows = colours.read_rows(learner.annotations / "train.csv")
    labels = [4 * colours.VERBS.index(row[2]) + colours.NOUNS.index(row[3]) for row in rows[:12]]
    colours.write_scenes(learner.video("train0"), labels, sound_alone=2)
    monkeypatch.chdir(tmp_path)
    before, seen, forward = files_in(tmp_path), [], Encoder.forward

    def counted(self, pixels, *rest):
        seen.extend([pixels.shape[2]] * len(pixels))
        return forward(self, pixels, *rest)

    monkeypatch.setattr(Encoder, "forward", counted)
    found = json.loads(pilot(learner, "--json"))
    assert seen == [48] * 70 + [32] * 70
    assert files_in(tmp_path) == before
    given, *others = found["arms"]
    assert given["difference"] is None
    assert len({tuple(arm["settings"].values()) for arm in others}) == 2 * 2 * 3
    assert given["top1"] == 100 > 50 > found["baseline"]["top1"]
    for arm in others:
        assert arm["difference"]["top1"] == pytest.approx(arm["top1"] - given["top1"])
    # 132 labelled actions in three views, 12 of test in one; 8 tokens of 32 channels in 1 bit.
    assert min(arm["bytes"] for arm in others) == (132 * 3 + 12) * (8 * 8 + 256 + 181 + 4)
    assert max(arm["flops"] for arm in others) < given["flops"]


def test_only_training_labels_and_videos_are_looked_at(learner):
    before = pilot(learner, "--actions=20")
    assert "20 training actions" in before
    for split in ("validation", "test"):
        header, rows = colours.read_rows(path := learner.annotations / f"{split}.csv")
        colours.write_rows(path, header, [[*row[:2], f"v{row[1]}", "box"] for row in rows])
        for video in learner.data.glob(f"{split}*.mp4"):
            video.unlink()
    assert pilot(learner, "--actions=20") == before


def test_without_a_validation_file_the_held_out_videos_stay_out(learner):
    (learner.annotations / "validation.csv").unlink()
    annotations = read_annotations(learner.annotations)
    sample = sample_of(Request(Recipe().updated({"train.holdout": 0.5}), annotations), 999)
    assert (len(set(sample.video_ids)), len(sample)) == (3, 36)
    with pytest.raises(TapJepaError, match="at least two"):
        sample_of(Request(Recipe().updated({"train.holdout": 0.9}), annotations), 999)


def test_labels_that_the_video_does_not_show_give_no_advice(learner):
    header, rows = colours.read_rows(path := learner.annotations / "train.csv")
    order = np.random.default_rng(0).permutation(len(rows))
    colours.write_rows(
        path, header, [row[:2] + rows[n][2:] for row, n in zip(rows, order, strict=True)]
    )
    said = pilot(learner)
    assert "cannot tell the arms apart: no arm surely beats guessing" in said
    assert "--set" not in said


def test_a_full_disk_is_refused_before_any_clip(learner, monkeypatch):
    monkeypatch.setattr(Room, "at", lambda _: Room(1000))
    with pytest.raises(TapJepaError, match="TMPDIR"):
        pilot(learner)


def test_no_probe_scores_a_video_that_it_trained_on():
    """The tokens tell the video, and each video has a label of its own."""
    labels = np.arange(64) % 8
    tokens = np.eye(8, dtype=np.float16)[labels][:, None].repeat(3, axis=1)
    for videos, top1 in ((8, 0), (7, 1)):
        folds = CrossValidation(actions_of(labels, videos), torch.device("cpu"))
        assert folds.outcomes(4 * tokens, np.arange(64)).top1.mean() == top1


def test_the_probes_run_on_a_gpu(gpu, learner):
    found = json.loads(
        pilot(learner, "--device=cuda", "--set=clip.resolution=32", "--actions=24", "--json")
    )
    assert found["arms"][0]["top1"] > found["baseline"]["top1"] + 20


@pytest.mark.parametrize(
    ("accuracies", "chosen"),
    [([0.5, 0.69, 0.7], 1), ([0.5, 0.68, 0.7], 2), ([0.7, 0.5, 0.6], 0), ([0.7, 0.7, 0.7], None)],
)
def test_the_cheapest_arm_near_the_best_is_chosen(accuracies, chosen):
    def outcomes(accuracy, seed):
        hits = np.random.default_rng(seed).permutation(np.arange(1000) < 1000 * accuracy)
        return Outcomes(hits.astype(float), 2.0 - hits)

    arms = [outcomes(accuracy, seed) for seed, accuracy in enumerate(accuracies)]
    trial = Trial(actions_of(np.zeros(1000, int), 20), arms, outcomes(0.2, 9))
    assert trial.choose([0, 1, 2]).arm == chosen
