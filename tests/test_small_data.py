"""Training that fits the data's size, the simple probe, and saying when nothing was learnt."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import tapjepa
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.nn.codec import encode
from tapjepa.core.recipe_files import load_recipe
from tapjepa.core.sizing import sized
from tapjepa.probe.models.simple import Whitening
from tests import colours, jobs
from tests.test_edits import edit
from tests.test_probe import runner_for
from tests.test_processes import stop_in_the_second_epoch
from tests.test_training import assert_same_up_to_rounding
from tests.toys import cli

FAST = [
    "--recipe=fast",
    "--set=probe.replicas=2",
    "--set=train.epochs=4",
    "--set=train.batch_clips=20",
]


def test_full_and_paper_train_on_ek100_as_the_paper_does(shared):
    annotations = read_annotations(shared / "data/annotations")
    for name in ("full", "paper"):
        recipe = sized(load_recipe(name), annotations, 1664)
        train, probe = recipe.train, recipe.probe
        assert (train.batch_clips, train.epochs, train.learning_rate) == (128, 20, (3e-4,))
        assert (probe.kind, probe.width, probe.dropout, train.loss) == ("attentive", 0, 0, "focal")
    fast = sized(load_recipe("fast"), annotations, 1664)
    assert (fast.probe.action_head, fast.probe.width, fast.train.epochs) == ("composed", 512, 8)


@pytest.mark.parametrize("actions", [14, 100, 269, 1000, 5000, 60_000])
def test_any_size_gets_enough_steps(shared, actions):
    whole = read_annotations(shared / "data/annotations")
    few = replace(whole, splits={"train": whole.split("train").take(np.arange(actions))})
    for name, fewest in (("light", min(2 * actions, 450)), ("fast", min(12 * actions, 1500))):
        train = sized(load_recipe(name), few, 1024).train
        assert 8 <= train.batch_clips <= 128
        assert train.epochs * -(-actions // train.batch_clips) >= fewest


@pytest.mark.parametrize(
    ("splits", "setting"),
    [
        (["train"], "train.holdout=0.5"),
        (["train", "validation"], "train.holdout=auto"),
        (["train", "validation"], "train.folds=2"),
        (["train", "validation"], "train.holdout_participants=b"),
    ],
)
def test_auto_counts_only_the_actions_that_are_trained_on(tmp_path, splits, setting):
    """Each way leaves 2,048 of 4,096 actions: 32 batches of 64, and 1,600 steps in 50 epochs."""
    rows = [[person, start, "x", person] for person in "ab" for start in range(2, 2050)]
    for split, some in zip(splits, np.array_split(rows, len(splits)), strict=True):
        colours.write_rows(
            tmp_path / f"{split}.csv", ["video", "start", "label", "participant"], some
        )
    train = sized(load_recipe("fast").with_sets([setting]), read_annotations(tmp_path), 1024).train
    assert (train.batch_clips, train.epochs) == (64, 50)
    # A fold that calibrates keeps 85% of those, which is 28 batches.
    continuous = load_recipe("fast").with_sets([setting, "continuous.enabled=true"])
    epochs = sized(continuous, read_annotations(tmp_path), 1024).train.epochs
    assert epochs == (57 if train.folds else 50)


def test_a_run_keeps_what_auto_meant_when_the_dataset_grows(learner, capsys):
    line = [
        *learner.train("probe.replicas=1", "train.batch_clips=auto", "train.epochs=1"),
        "--recipe=fast",
        "--run=a",
    ]
    cli(*line)
    stored = json.loads((learner.work / "runs/a/run.json").read_text())["recipe"]
    assert (stored["train"]["batch_clips"], stored["probe"]["kind"]) == (8, "simple")
    more = [["train0", 2 + n / 100, "cut", "box"] for n in range(400)]
    edit(learner, "train", lambda rows: rows + more)
    cli(*learner.extract())
    cli(*line)
    assert "Nothing to do" in capsys.readouterr().err


@given(st.integers(0, 999))
def test_whitening_keeps_the_strongest_components_and_halves_their_log_spread(seed):
    rng = np.random.default_rng(seed)
    tokens = (rng.normal(size=(400, 12)) @ rng.normal(size=(12, 12))) * rng.uniform(1, 9, 12) + 5
    whitening = Whitening(12, 5)
    whitening.fit(torch.from_numpy(tokens).float())
    spreads = np.sqrt(np.linalg.eigvalsh(np.corrcoef(tokens.T))[-5:])
    found = np.cov(whitening(torch.from_numpy(tokens).float()).numpy().T, bias=True)
    np.testing.assert_allclose(found, np.diag(spreads / spreads.mean()), atol=0.01)


def test_simple_probes_give_the_plain_computation_also_with_different_whitenings():
    runner = runner_for("probe.kind=simple", "probe.blocks=1", "probe.width=8", "probe.dropout=0.5")
    torch.manual_seed(0)
    records = encode(torch.randn(3, 48, 32), runner.shape.stored)
    tokens, probes = runner.tokens(records), [runner.new_probe(seed) for seed in range(3)]
    expected = []
    for number, probe in enumerate(probes):
        probe.whitening.fit(tokens[number % 2])
        x = F.layer_norm((tokens - probe.whitening.mean) @ probe.whitening.matrix, [8])
        means = (probe.queries @ x.mT / 8**0.25).softmax(-1) @ x
        logits = []
        for own, layer in zip(means.chunk(3, dim=1), probe.classifiers, strict=True):
            torch.nn.init.normal_(layer.weight, std=0.01)
            logits.append(layer(own.flatten(1) * (2048 / own[0].numel()) ** 0.5))
        expected.append(torch.cat(logits, dim=1))
    found = runner.score(probes, records, clips_at_once=2).float()
    torch.testing.assert_close(found, torch.stack(expected), atol=0.005, rtol=0.001)
    assert runner.shape.parameters == sum(p.numel() for p in probes[0].parameters())


def test_dropout_follows_the_replica_through_a_kill_and_across_processes(learner):
    cli(*learner.train(), *FAST, "--run=calm")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        stop_in_the_second_epoch(patch.setattr)
        cli(*learner.train(), *FAST, "--run=killed")
    shutil.copytree(learner.work / "runs/killed", learner.work / "runs/apart")
    cli(*learner.train(), "--run=killed")
    assert learner.scores("killed") == learner.scores("calm")
    jobs.run([*learner.train(), "--run=apart"], processes=2)
    assert_same_up_to_rounding(learner.work / "runs/apart", learner.work / "runs/calm")
    cli(*learner.train(), *FAST, "--set=probe.dropout=0", "--run=none")
    assert learner.scores("none") != learner.scores("calm")


def test_the_whitening_sees_no_held_out_clip(learner):
    cli(*learner.train(), *FAST, "--run=all")
    edit(learner, "validation", lambda rows: rows[:12])
    cli(*learner.extract())
    cli(*learner.train(), *FAST, "--run=few")
    first, second = (
        load_file(learner.work / f"runs/{n}/replica1/epoch4.safetensors") for n in ("all", "few")
    )
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert not torch.equal(first["whitening.matrix"], torch.eye(32).half())


def test_simple_probes_train_and_predict_on_a_gpu(learner, gpu):
    cli(*learner.train(), *FAST, "--run=card", "--device=cuda")
    assert learner.top1("card", "--split=test") == [100]
    model = tapjepa.load_model(work=learner.work, run="card", device="cuda")
    (expected,) = tapjepa.predict(learner.video("test0"), 2.875, work=learner.work, device="cpu")
    assert model.predict(learner.video("test0"), 2.875)[0].action[0].name == expected.action[0].name


def test_training_says_when_it_has_learnt_nothing(learner, capsys):
    cli(*learner.train())
    assert "learnt nothing" not in capsys.readouterr().err
    order = np.random.default_rng(0).permutation(72)
    edit(
        learner,
        "train",
        lambda rows: [r[:2] + rows[n][2:] for r, n in zip(rows, order, strict=True)],
    )
    edit(learner, "validation", lambda rows: [[*row[:2], "cut", "box"] for row in rows])
    cli(*learner.extract())
    for name, settings in (("plain", []), ("folds", ["train.folds=2", "probe.kind=simple"])):
        cli(*learner.train("train.epochs=2", *settings), "--run", name)
        *_, verdict, advice = capsys.readouterr().err.splitlines()
        assert f"Run {name} has learnt nothing" in verdict
        assert ("--recipe fast" in advice) == (name == "plain")
