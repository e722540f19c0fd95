import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.store.runs import Run
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tapjepa.probe.schedule import Schedule, holdout_rows
from tapjepa.probe.step import Engine
from tests.toys import cli, sets, spawn


def assert_same_up_to_rounding(ours, theirs, atol=0.01):
    files = sorted(path.relative_to(theirs) for path in theirs.glob("replica*/epoch[0-9]*"))
    assert files
    for name in files:
        if name.suffix == ".npy":
            np.testing.assert_allclose(np.load(ours / name), np.load(theirs / name), atol=atol)
        else:
            weights = load_file(ours / name), load_file(theirs / name)
            torch.testing.assert_close(*weights, rtol=2e-3, atol=atol / 10)


def test_each_epoch_shuffles_the_next_draw_of_every_training_action(trained):
    run = Run.open(Work.open(trained.work), "default")
    schedule = Schedule.of(run, TokenStore(run.work))
    (held,) = set(run.actions("holdout").video_ids)
    epochs = [[view for batch in schedule.batches(epoch) for view in batch] for epoch in (1, 2, 3)]
    assert [{view.draw for view in views} for views in epochs] == [{0}, {1}, {0}]
    assert epochs[0] != epochs[2]
    assert Counter(epochs[0]) == Counter(set(epochs[2]))
    assert len({view.video_id for view in epochs[0]} - {held}) == 5
    assert all(view.video_id != held for views in epochs for view in views)


def test_the_hold_out_is_whole_videos_rounded_up(trained):
    validation = Work.open(trained.work).annotations.split("validation")
    shares = (0, 0.01, 1 / 3, 0.34, 1)
    assert [len(holdout_rows(validation, share)) for share in shares] == [0, 4, 4, 8, 12]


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


def test_two_processes_give_the_same_weights_and_score_each_clip_once(trained, toy):
    result = spawn(*toy.train("train.holdout=1"), "--run", "alone", processes=2)
    assert result.returncode == 0, result.stderr
    assert_same_up_to_rounding(toy.work / "runs/alone", trained.work / "runs/alone")
    logits = np.load(toy.work / "runs/alone/replica0/epoch3.holdout.npy")
    assert np.isnan(logits[:, 0]).tolist() == [True, False, False, False] * 3


def test_running_out_of_memory_shrinks_the_micro_batch_and_changes_nothing(
    trained, toy, monkeypatch
):
    accumulate = Engine._accumulate

    def cramped(engine, *arguments):
        accumulate(engine, *arguments)
        if not engine.micro.recompute:
            raise torch.OutOfMemoryError

    monkeypatch.setattr(Engine, "_accumulate", cramped)
    cli(*toy.train(), "--cache-gb", 0)
    assert_same_up_to_rounding(toy.work / "runs/default", trained.work / "runs/default")


def test_mixed_precision_stays_near_fp32(trained, toy):
    cli(*toy.train("train.precision=bf16"))
    assert toy.scores() != trained.scores()
    assert_same_up_to_rounding(toy.work / "runs/default", trained.work / "runs/default", atol=0.2)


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
    assert "Training" not in capsys.readouterr().err
    name = "runs/default/replica1/epoch3.test.npy"
    np.testing.assert_allclose(np.load(fresh.work / name), np.load(trained.work / name), atol=0.01)


def test_a_store_that_fits_in_memory_is_read_once(toy, monkeypatch):
    reads, read_into = Counter(), TokenStore.read_into

    def counted(store, view, row):
        reads[view] += 1
        read_into(store, view, row)

    monkeypatch.setattr(TokenStore, "read_into", counted)
    cli(*toy.train())
    assert set(reads.values()) == {1}


def test_compacting_equals_pooling_while_extracting_or_training(toy, tmp_path, capsys):
    small = type(toy)(toy.data, tmp_path / "small", toy.checkpoint)
    direct = type(toy)(toy.data, tmp_path / "direct", toy.checkpoint)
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
    assert_same_up_to_rounding(small.work / "runs/default", toy.work / "runs/default", atol=0.1)
    with pytest.raises(TapJepaError, match="derived_from"):
        cli(*small.extract("cache.max_tokens=6"))


def test_new_labels_need_no_new_tokens_but_do_need_a_new_run(toy, capsys):
    cli(*toy.train())
    toy.edit("validation", ",3\n", ",4\n")
    cli(*toy.extract())
    assert "Nothing to do" in capsys.readouterr().err
    with pytest.raises(TapJepaError, match=r"labels .* have changed"):
        toy.submit()
    cli(*toy.train(), "--run", "relabelled")
