import json
import math
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.data.holdout import holdout_rows
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.runs import HOLDOUT, open_runs
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tapjepa.probe.models.build_and_run import ProbeRunner
from tapjepa.probe.models.shape import ProbeShape
from tapjepa.probe.training.replica import Replica
from tapjepa.probe.training.schedule import Schedule, epoch_views
from tapjepa.probe.training.step import Stepper
from tests.colours import write_rows
from tests.toys import cli, sets


def distance_ratio(ours, theirs, name="epoch3.test.npy"):
    """How far two runs' scores are apart, as a fraction of how far two replicas' are."""
    first, second = (np.load(theirs / f"replica{n}" / name).astype(float) for n in range(2))
    own = np.load(ours / "replica0" / name).astype(float)
    assert np.array_equal(np.isnan(own), np.isnan(first))
    return np.nanmean(np.abs(own - first)) / np.nanmean(np.abs(second - first))


def assert_same_up_to_rounding(ours, theirs):
    files = sorted(path.relative_to(theirs) for path in theirs.glob("replica*/epoch[0-9]*"))
    assert files
    for name in files:
        if name.suffix == ".npy":
            # Scores are stored in fp16, where a rounding is a step of up to a 1,024th.
            scores = np.load(ours / name), np.load(theirs / name)
            np.testing.assert_allclose(*scores, rtol=2**-10, atol=0.005)
        else:
            weights = load_file(ours / name), load_file(theirs / name)
            torch.testing.assert_close(*weights, rtol=2e-3, atol=1e-3)


def log_of(toy, name, run="default", replica=0):
    path = toy.work / "runs" / run / f"replica{replica}" / f"{name}.jsonl"
    return list(map(json.loads, path.read_text().splitlines()))


def test_the_toy_is_learnt(learnt):
    assert learnt.top1("default", "--baseline") == [100, pytest.approx(100 / 12)]
    assert learnt.top1("--split", "test") == [100]
    assert log_of(learnt, "epochs")[-1]["top1"]["action"] > 90


def test_training_is_plain_adamw_with_clipping_decay_and_its_schedule(learner):
    """The reference reads tokens and labels through the public Dataset."""
    settings = ["probe.replicas=1", "train.epochs=2", "train.warmup=0.2", "train.weight_decay=0.5"]
    cli(*learner.train(*settings, "train.clip_norm=0.3", "train.loss=cross_entropy"), "--run", "a")
    (run,) = open_runs(learner.work, ["a"])
    runner = ProbeRunner(ProbeShape(run.recipe, run.store.layout, run.classes), torch.device("cpu"))
    probe, data = (
        runner.new_probe(Replica(0, runner).seed()),
        tapjepa.TokenDataset(learner.work, "train"),
    )
    matrices = {"params": [p for p in probe.parameters() if p.ndim > 1], "weight_decay": 0.5}
    others = {"params": [p for p in probe.parameters() if p.ndim == 1], "weight_decay": 0}
    optimiser, items = torch.optim.AdamW([matrices, others]), {item["id"]: item for item in data}
    batches = [batch for epoch in (1, 2) for batch in Schedule(run, run.store).batches(epoch)]
    assert len(batches) == 18
    losses, norms = [], []
    for step, clips in enumerate(batches):
        batch = torch.utils.data.default_collate([items[clip.action_id] for clip in clips])
        fields = zip(
            probe(batch["tokens"]).split([3, 4, 12], 1), ("verb", "noun", "action"), strict=True
        )
        loss = sum(F.cross_entropy(logits, batch[field]) for logits, field in fields)
        optimiser.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(probe.parameters(), 0.3).item())
        factor = (step + 1) / 4 if step < 4 else (1 + math.cos(math.pi * (step - 4) / 14)) / 2
        for group in optimiser.param_groups:
            group["lr"] = 2e-2 * factor
        optimiser.step()
        losses.append(loss.item())
    assert max(norms) > 2 * min(norms) > 0.6
    logged = log_of(learner, "steps", "a")
    assert [step["loss"] for step in logged] == pytest.approx(losses, rel=1e-4)
    assert [step["gradient_norm"] for step in logged] == pytest.approx(norms, rel=1e-3)
    saved = {n: t.float() for n, t in load_file(run.folder / "replica0/epoch2.safetensors").items()}
    torch.testing.assert_close(saved, dict(probe.state_dict()), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["cache.plain=false", "cache.draws=4"], "0 1 2 3 0 1"),
        (["train.plain_epochs=0.5", "cache.draws=2"], "0 p 1 p 0 p"),
        (["train.plain_epochs=0.25", "cache.draws=3"], "0 p 1 2 0 p"),
        (["cache.draws=0"], "p p p p p p"),
    ],
)
def test_epochs_take_the_plain_view_as_often_as_asked_and_the_draws_in_turn(settings, expected):
    views = epoch_views(Recipe().with_sets(["train.epochs=6", *settings]), 6)
    assert " ".join("p" if view.draw < 0 else str(view.draw) for view in views) == expected


def test_each_epoch_shuffles_one_view_of_every_training_action(trained):
    (run,) = open_runs(trained.work, ["default"])
    schedule = Schedule(run, run.store)
    (held,) = set(run.table(HOLDOUT).video_ids)
    epochs = [[clip for batch in schedule.batches(epoch) for clip in batch] for epoch in (1, 2, 3)]
    assert [{clip.view.draw for clip in clips} for clips in epochs] == [{-1}, {0}, {-1}]
    assert epochs[0] != epochs[2]
    assert Counter(epochs[0]) == Counter(set(epochs[2]))
    assert len(epochs[0]) == 5 * 3
    assert all(clip.video_id != held for clips in epochs for clip in clips)


def test_the_hold_out_is_whole_videos_rounded_up(trained):
    annotations, fractions = Work.open(trained.work).annotations, (0, 0.01, 1 / 3, 0.34, 1)
    assert [len(holdout_rows(annotations, fraction)) for fraction in fractions] == [0, 4, 4, 8, 12]


def test_class_lists_are_the_sorted_training_pairs(trained):
    rows = (trained.annotations / "EPIC_100_train.csv").read_text().splitlines()[1:]
    pairs = sorted({tuple(map(int, row.split(",")[-2:])) for row in rows})
    saved = json.loads((trained.work / "runs/alone/run.json").read_text())
    assert saved["classes"]["pairs"] == list(map(list, pairs))


def test_training_needs_no_video_and_lowers_the_loss(toy):
    shutil.rmtree(toy.data)
    cli(*toy.train("train.epochs=20", "probe.replicas=1", "probe.width=16", "cache.draws=1"))
    folder = toy.work / "runs/default/replica0"
    losses = [
        json.loads(line)["loss"] for line in (folder / "epochs.jsonl").read_text().splitlines()
    ]
    assert losses[-1] < 0.8 * losses[0]
    assert len(list(folder.glob("*.test.npy"))) == 20
    assert {path.stem for path in folder.glob("*.safetensors")} == {
        f"epoch{e}" for e in range(12, 21)
    }


def test_running_out_of_memory_shrinks_the_micro_batch_and_changes_nothing(
    trained, toy, monkeypatch
):
    accumulate = Stepper._accumulate

    def cramped(engine, *arguments):
        accumulate(engine, *arguments)
        if not engine.micro.recompute:
            raise torch.OutOfMemoryError

    def score_one_at_a_time(runner, probes, records, clips_at_once, score=ProbeRunner.score):
        if clips_at_once > 1:
            raise torch.OutOfMemoryError
        return score(runner, probes, records, clips_at_once)

    monkeypatch.setattr(Stepper, "_accumulate", cramped)
    monkeypatch.setattr(ProbeRunner, "score", score_one_at_a_time)
    cli(*toy.train(), "--cache-gb", 0)
    assert_same_up_to_rounding(toy.work / "runs/default", trained.work / "runs/default")


def test_mixed_precision_stays_near_fp32(trained, toy):
    cli(*toy.train("train.precision=bf16"))
    assert toy.scores() != trained.scores()
    assert distance_ratio(toy.work / "runs/default", trained.work / "runs/default") < 0.15


def test_replicas_are_independent_and_can_be_trained_as_separate_jobs(trained, toy):
    cli(*toy.train(), "--replicas", "1")
    with pytest.raises(TapJepaError, match="has not finished replicas 0"):
        toy.submit()
    cli(*toy.train(), "--replicas", "0")
    assert (scores := toy.scores()) == trained.scores()
    assert scores["replica0/epoch3.test.npy"] != scores["replica1/epoch3.test.npy"]


def test_a_diverged_replica_of_a_sweep_is_reported_and_left_out(trained, toy, capsys):
    cli(*toy.train("train.learning_rate=3e-3,1e9"))
    assert "Replica 1 diverged in epoch 1" in capsys.readouterr().err
    only_first = sets(
        *(f"fusion.replica_weights.{field}=1,0" for field in ("verb", "noun", "action"))
    )
    assert toy.submit() == trained.submit(*only_first)


def test_a_finished_run_is_left_alone_and_its_name_is_not_reused(toy, capsys):
    cli(*toy.train())
    cli(*toy.train())
    assert "Nothing to do" in capsys.readouterr().err
    with pytest.raises(TapJepaError, match=r"train\.epochs was 3 and is now 4"):
        cli(*toy.train("train.epochs=4"))
    with pytest.raises(TapJepaError, match="Training cannot change the cache"):
        cli(*toy.train("cache.bits=4"), "--run", "other")
    with pytest.raises(TapJepaError, match="A run's name is"):
        cli(*toy.train(), "--run", "../outside")


def test_a_test_split_extracted_later_is_scored_without_training(trained, fresh, capsys):
    table = fresh.annotations / "EPIC_100_test_timestamps.csv"
    away = table.rename(fresh.data / "away")
    cli(*fresh.extract())
    cli(*fresh.train())
    away.rename(table)
    cli(*fresh.extract())
    capsys.readouterr()
    cli(*fresh.train())
    assert "Epoch" not in capsys.readouterr().err
    name = "runs/default/replica1/epoch3.test.npy"
    np.testing.assert_allclose(np.load(fresh.work / name), np.load(trained.work / name), atol=0.005)


def test_a_store_that_fits_in_memory_is_read_once(toy, monkeypatch):
    reads, read_into = Counter(), TokenStore.read_into

    def counted(store, view, row):
        reads[view] += 1
        read_into(store, view, row)

    monkeypatch.setattr(TokenStore, "read_into", counted)
    cli(*toy.train())
    assert set(reads.values()) == {1}


def test_compacting_equals_pooling_while_extracting_or_training(toy, tmp_path, capsys):
    small, direct = (replace(toy, work=tmp_path / name) for name in ("small", "direct"))
    compact = ["compact", "--work", toy.work, "--out", small.work, *sets("cache.max_tokens=6")]
    cli(*compact)
    (small.work / "tokens.zarr/test/evaluation/c.3.0").unlink()
    cli(*compact)
    assert "Wrote 1 clips" in capsys.readouterr().err
    cli("verify", "--work", small.work)
    cli(*direct.extract("cache.max_tokens=6"))
    ours, theirs = (tapjepa.open_tokens(t.work, "test").read("P04_101_3") for t in (small, direct))
    assert (len(ours.encoder), len(ours.predictor)) == (2, 4)
    np.testing.assert_allclose(ours.encoder, theirs.encoder, atol=0.03)

    cli(*small.train())
    cli(*toy.train("probe.max_tokens=6"))
    assert distance_ratio(small.work / "runs/default", toy.work / "runs/default") < 0.1
    with pytest.raises(TapJepaError, match="Run `tapjepa compact` again"):
        cli(*small.extract("cache.max_tokens=6"))


def test_new_labels_need_no_new_tokens_but_do_need_a_new_run(toy, capsys):
    cli(*toy.train())
    toy.edit("validation", ",3\n", ",4\n")
    cli(*toy.extract())
    assert "Nothing to do" in capsys.readouterr().err
    with pytest.raises(TapJepaError, match="stale: the validation labels changed"):
        toy.submit()
    cli(*toy.train(), "--run", "relabelled")


def spoil_gradients(monkeypatch, when):
    accumulate = Stepper._accumulate

    def spoilt(stepper, replicas, *arguments):
        accumulate(stepper, replicas, *arguments)
        for replica in replicas:
            if when(replica):
                replica.gradient[3:4].mul_(math.nan)

    monkeypatch.setattr(Stepper, "_accumulate", spoilt)


def test_one_nan_gradient_is_skipped_and_reported(learner, monkeypatch, capsys):
    spoil_gradients(monkeypatch, lambda replica: (replica.number, replica.steps) == (1, 12))
    cli(*learner.train(), "--run", "a")
    said = capsys.readouterr().err
    assert "Replica 1 skipped 1 of epoch 2's steps" in said
    assert "2 of 2 replicas" in said
    assert [e["skipped_steps"] for e in log_of(learner, "epochs", "a", 1)] == [0, 1, 0, 0, 0, 0]
    assert min(learner.top1("a", "--by", "replica")) > 90


def test_a_replica_whose_gradients_stay_non_finite_is_left_out(learner, monkeypatch, capsys):
    spoil_gradients(monkeypatch, lambda replica: replica.number == 1 and replica.steps > 5)
    cli(*learner.train(), "--run", "a")
    assert "Replica 1 diverged in epoch 4: its gradients" in capsys.readouterr().err


def test_a_replica_that_ends_at_over_twice_its_first_loss_is_left_out(learner, capsys):
    cli(*learner.train("train.learning_rate=2e-2,0.075", "train.epochs=1"), "--run", "a")
    assert "Replica 1 diverged in epoch 1: its loss ended at over twice" in capsys.readouterr().err
    first, (last,) = log_of(learner, "steps", "a", 1)[0], log_of(learner, "epochs", "a", 1)
    assert 2 * first["loss"] < last["loss"] < 10 * first["loss"]
    assert [row["replica"] for row in learner.compare("a", "--by", "replica")] == [0]


def test_the_first_line_names_the_device_and_each_epoch_its_held_out_figures(learner, capsys):
    cli(*learner.train("train.epochs=2"), "--run", "a", "--tensorboard")
    said = capsys.readouterr().err
    assert said.splitlines()[0] == "Training on cpu in fp32."
    assert "Epoch 2/2, replicas 0,1: loss" in said
    assert "held-out action top-1" in said

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(learner.work / "runs/a/replica0/tensorboard")).Reload()
    losses = [step["loss"] for step in log_of(learner, "steps", "a")]
    assert [event.value for event in events.Scalars("step/loss")] == pytest.approx(losses)
    assert [event.step for event in events.Scalars("held_out/action_mt5r")] == [1, 2]


@pytest.mark.parametrize(("setting", "kept"), [("encoder", slice(8)), ("predictor", slice(8, 12))])
def test_a_probe_may_see_one_kind_of_token_alone(learner, setting, kept):
    cli(*learner.train(f"probe.tokens={setting}", "train.epochs=1"), "--run", "a")
    (run,) = open_runs(learner.work, ["a"])
    runner = ProbeRunner(ProbeShape(run.recipe, run.store.layout, run.classes), torch.device("cpu"))
    probe = runner.load_probe(run.folder / "replica0/epoch1.safetensors")
    tokens = tapjepa.TokenDataset(learner.work, "test")[0]["tokens"][None]
    stored = np.load(run.folder / "replica0/epoch1.test.npy")[0]
    right, wrong = (
        np.abs(probe(t)[0].detach().numpy() - stored).max() for t in (tokens[:, kept], tokens)
    )
    assert right < 0.005 < wrong / 5


@pytest.mark.parametrize("head", ["own", "composed"])
@pytest.mark.parametrize("loss", ["focal", "cross_entropy", "balanced_softmax"])
def test_each_loss_predicts_true_probabilities(learner, loss, head):
    """Two actions look alike, and one is three times as frequent: 75% is the right answer."""
    rows = [["train0", 1.875, "cut", "box" if n % 4 else "cup"] for n in range(32)]
    write_rows(learner.annotations / "train.csv", ["video", "start", "verb", "noun"], rows)
    for split in ("validation", "test"):
        (learner.annotations / f"{split}.csv").unlink()
    shutil.rmtree(learner.work)
    cli(*learner.extract("train.batch_clips=32", "train.epochs=40", "probe.replicas=1"))
    cli(*learner.train(f"train.loss={loss}", f"probe.action_head={head}", "fusion.first_epoch=40"))
    (prediction,) = tapjepa.predict(learner.video("train0"), 1.875, work=learner.work, device="cpu")
    for best in (prediction.noun[0], prediction.action[0]):
        assert best.name.endswith("box")
        assert best.probability == pytest.approx(0.75, abs=0.03)
