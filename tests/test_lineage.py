"""Every stored thing knows what it was made from."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.store.lineage import Standing, judge, judge_overlap
from tests import colours, jobs, videos
from tests.toys import cli, files_in, make_checkpoint, printed_json, sets


def other_scenes(toy, video):
    """A whole video of the same length, with other pictures."""
    return colours.write_scenes(toy.video(video), np.arange(12))


def state_of(toy, run="default"):
    runs = printed_json("status", "--work", toy.work)["runs"]
    return next(entry["state"] for entry in runs if entry["run"] == run)


def test_a_change_is_outdated_if_it_can_be_made_again():
    assert judge_overlap({"a": 1}, {"a": 1, "b": 2}) == (Standing.CURRENT, [])
    assert judge({"a": 1}, {"a": 2}) == (Standing.REFUSED, ["a was 1 and is now 2"])
    assert judge({"a": 1}, {"a": 2}, renewable=True).standing is Standing.OUTDATED


def test_a_run_is_refused_on_another_backbones_tokens(learner, tmp_path):
    shutil.rmtree(learner.work / "tokens.zarr")
    assert learner.submit()["results"]
    cli(*replace(learner, checkpoint=make_checkpoint(tmp_path / "other.pt", seed=1)).extract())
    work = ["--work", learner.work]
    for line in (
        learner.train(),
        ["submission", *work],
        ["export", *work, "--out", tmp_path / "model"],
        ["predict", learner.video("test0"), "--at=2", *work],
        ["compare", "default", *work],
    ):
        with pytest.raises(
            TapJepaError, match=r"stale: the digest of backbone\.checkpoint changed"
        ):
            cli(*line)
    assert state_of(learner) == "stale"


def test_the_same_tokens_made_again_leave_a_run_current(learnt, learner):
    shutil.rmtree(learner.work / "tokens.zarr")
    cli(*learner.extract())
    cli(*learner.extract(), "--redo", "train0")
    assert learner.submit() == learnt.submit()


@pytest.mark.parametrize("lacks_a_clip", [False, True])
def test_a_replaced_video_is_refused_by_name_until_it_is_redone(
    learner, tmp_path, capsys, lacks_a_clip
):
    if lacks_a_clip:
        (learner.work / "tokens.zarr/train/evaluation/c.3.0").unlink()
    before = learner.chunks()
    other_scenes(learner, "train0")
    with pytest.raises(TapJepaError, match="train0"):
        cli(*learner.extract())
    assert "`--redo train0`" in capsys.readouterr().err
    assert learner.chunks() == before

    cli(*learner.extract(), "--redo", "train0")
    cli(*(clean := replace(learner, work=tmp_path / "clean")).extract())
    assert learner.chunks() == clean.chunks() != before
    with pytest.raises(TapJepaError, match="stale: the clips of train0 changed"):
        cli(*learner.train())


def test_two_processes_redo_a_video_without_undoing_each_other(learner, tmp_path):
    other_scenes(learner, "train0")
    jobs.run([*learner.extract(), "--redo=train0", "--redo=train1", "--present"], processes=2)
    cli(*(clean := replace(learner, work=tmp_path / "clean")).extract())
    assert learner.chunks() == clean.chunks()


def test_a_bad_video_that_is_replaced_as_advised_is_redone_whole(learnt, learner):
    shutil.rmtree(learner.work)
    colours.write_scenes(learner.video("test0"), np.arange(4))
    with pytest.raises(TapJepaError, match="test0"):
        cli(*learner.extract())
    assert any(name.startswith("test") for name in learner.chunks())

    cli(*learner.extract(), "--skip-video", "test0")
    cli(*learner.train())
    first, *others = learner.submit()["results"].values()
    assert all(scores == first for scores in others)

    shutil.copy(learnt.video("test0"), learner.video("test0"))
    cli(*learner.extract())
    assert learner.chunks() == learnt.chunks()
    assert state_of(learner) == "outdated"
    for epoch, advice in ((0, "train-probes --run default"), (1, "Raise fusion.first_epoch")):
        with pytest.raises(TapJepaError, match=f"no longer skipped.*{advice}"):
            learner.submit(*sets(f"fusion.first_epoch={epoch}"))
    cli(*learner.train())
    assert learner.top1("--split", "test") == [100]
    with pytest.raises(TapJepaError, match=r"Raise fusion\.first_epoch"):
        learner.submit(*sets("fusion.first_epoch=1"))


def test_moving_copying_and_deleting_videos_change_nothing(learnt, learner, tmp_path, capsys):
    spare = colours.write_scenes(tmp_path / "smaller/train2.mp4", np.arange(12)).parent
    os.truncate(spare / "train2.mp4", 1000)
    shutil.rmtree(learner.work)
    cli(*learner.extract(), "--data", spare)
    (learner.data / "moved").mkdir()
    learner.video("train0").rename(learner.data / "moved/TRAIN0.mov")
    shutil.copy(learner.video("train1"), spare)
    os.utime(learner.video("train1"), (0, 0))
    for video in ("train2", "train3"):
        learner.video(video).unlink()
    videos.write_folder(learner.data / "train3", range(5))
    (learner.work / "tokens.zarr/train/evaluation/c.3.0").unlink()
    cli(*learner.extract(), "--data", spare)
    assert "Extracted 1 clips" in capsys.readouterr().err
    assert learner.chunks() == learnt.chunks()


def test_chunks_with_no_fingerprint_are_refused(learner, tmp_path):
    before, other = (
        learner.chunks(),
        replace(learner, checkpoint=make_checkpoint(tmp_path / "b.pt", seed=1)),
    )
    (learner.work / "tokens.zarr/zarr.json").unlink()
    with pytest.raises(TapJepaError, match=r"zarr\.json is missing. `tapjepa verify` restores it"):
        cli(*other.extract("cache.draws=1"))
    for name in (".tokens.zarr.spare", "work.json", ".work.json.spare"):
        (learner.work / name).unlink()
    with pytest.raises(TapJepaError, match="nothing tells what made the clips"):
        cli(*other.extract("cache.draws=1"))
    assert learner.chunks() == before


def test_what_was_made_from_repaired_clips_is_redone(extracted, fresh, tmp_path, capsys):
    videos.damage_packet(fresh.video("P04_101"), 25)
    small, clean = (replace(fresh, work=tmp_path / name) for name in ("small", "clean"))
    compact = ["compact", *sets("cache.max_tokens=6")]
    cli(*fresh.extract())
    cli(*fresh.train())
    cli(*compact, "--work", fresh.work, "--out", small.work)
    patched = fresh.scores()

    shutil.copy(extracted.video("P04_101"), fresh.video("P04_101"))
    cli(*fresh.extract())
    assert fresh.chunks() == extracted.chunks()
    capsys.readouterr()
    cli(*fresh.train())
    cli("compact", "--work", fresh.work, "--out", small.work)
    assert "Nothing to do" not in capsys.readouterr().err
    name = "replica0/epoch3.test.npy"
    assert fresh.scores()[name] != patched[name]
    cli(*compact, "--work", extracted.work, "--out", clean.work)
    assert small.chunks() == clean.chunks()


def test_skipping_a_video_that_was_trained_on_makes_the_run_stale(learner):
    cli(*learner.extract(), "--skip-video", "train0")
    with pytest.raises(TapJepaError, match="train0 are now skipped"):
        learner.submit()
    cli(*learner.extract())
    assert state_of(learner) == "finished"


def test_more_draws_views_and_splits_leave_a_run_current(learner, capsys):
    shutil.rmtree(learner.work)
    later = {split: (learner.annotations / f"{split}.csv") for split in ("validation", "test")}
    texts = {split: path.read_text() for split, path in later.items()}
    for path in later.values():
        path.unlink()
    cli(*learner.extract())
    cli(*learner.train())
    before = learner.scores()
    later["validation"].write_text(texts["validation"] + "validation0,3,add,apple\n")
    later["test"].write_text(texts["test"])
    cli(*learner.extract("cache.draws=1", "clip.extra_gaps=0.5", "history.enabled=true"))
    capsys.readouterr()
    cli(*learner.train())
    assert "Epoch" not in capsys.readouterr().err
    assert before.items() <= learner.scores().items()
    assert learner.top1("--split", "test") == [100]


def test_runs_whose_classes_are_numbered_differently_are_not_fused(learnt, learner):
    for split in colours.SPLITS:
        path = learner.annotations / f"{split}.csv"
        path.write_text(path.read_text().replace("cut", "zest"))
    cli(*learner.extract())
    cli(*learner.train("train.epochs=1"), "--run", "renumbered")
    both = [learner.work / "runs/renumbered", learnt.work / "runs/default"]
    with pytest.raises(TapJepaError, match="not of one dataset"):
        learner.submit("--run", both[0], "--run", both[1])
    with pytest.raises(TapJepaError, match="not of one dataset"):
        learner.compare(*both)


@pytest.mark.parametrize("lost", [["run.json"], ["run.json", ".run.json.spare"]])
def test_new_settings_are_never_recorded_over_old_probes(learner, lost):
    for name in lost:
        (learner.work / "runs/default" / name).unlink()
    with pytest.raises(TapJepaError, match=r"run\.json is missing"):
        cli(*learner.train("train.epochs=2"))
    assert not (learner.work / "runs/default/run.json").exists()


def test_a_run_resumes_from_its_own_settings_and_takes_new_fusion_settings(learner, capsys):
    own = ["train.epochs=2", "train.seed=5", "probe.blocks=2"]
    cli(*learner.train(*own), "--run=a", "--replicas=0")
    cli(*learner.train("fusion.balance=off"), "--run=a")
    assert (
        "keeps its own settings: probe.blocks=2, train.epochs=2, train.seed=5"
        in capsys.readouterr().err
    )
    cli(*learner.train(*own), "--run=b")
    assert learner.scores("a") == learner.scores("b")
    assert learner.submit("--run=a") == learner.submit("--run=b", *sets("fusion.balance=off"))
    assert learner.submit("--run=a") != learner.submit("--run=b")


def test_a_colleague_trains_on_a_store_without_writing_to_it(learnt, learner, tmp_path):
    before, mine = files_in(learner.work), replace(learner, work=tmp_path / "mine")
    cli(*mine.train(), "--store", learner.work)
    cli(*mine.train("train.epochs=1"), "--run", "second")
    mine.verify()
    assert mine.submit() == learnt.submit()
    assert len(tapjepa.TokenDataset(mine.work, "test")) == 12
    assert tapjepa.predict(learner.video("test0"), 2, work=mine.work, device="cpu")
    with pytest.raises(TapJepaError, match="borrows the tokens"):
        cli(*mine.extract())
    assert files_in(learner.work) == before
    assert not mine.chunks()

    other_scenes(learner, "train0")
    cli(*learner.extract(), "--redo", "train0")
    assert state_of(mine) == "stale"


def test_a_video_that_is_trained_on_is_never_held_out(learner, capsys):
    header, rows = colours.read_rows(learner.annotations / "validation.csv")
    train = learner.annotations / "train.csv"
    colours.write_rows(train, header, colours.read_rows(train)[1] + rows[:3])
    shutil.rmtree(learner.work)
    cli(*learner.extract())
    cli(*learner.train("train.epochs=1"))
    assert "both train and validation: validation0" in capsys.readouterr().err
    learner.submit()
    out, err = capsys.readouterr()
    assert "on 48 actions of 4 videos" in out
    assert "validation0" in err
    counts = [
        sum(
            row["actions"]
            for row in learner.compare("--by=class", *split)
            if row["field"] == "verb"
        )
        for split in ([], ["--split=validation"])
    ]
    assert counts == [48, 60]
    cli(*learner.train("train.epochs=1", "train.holdout=0.8"), "--run", "most")
    learner.submit("--run", "most")
    assert "on 48 actions of 4 videos" in capsys.readouterr().out


def test_a_batch_that_asks_for_fewer_draws_still_gets_those_of_the_store(fresh, capsys):
    late = fresh.video("P01_102")
    aside = late.rename(fresh.work.parent / "aside")
    cli(*fresh.extract("cache.draws=2"), "--present")
    aside.rename(late)
    cli(*fresh.extract("cache.draws=0"), "--present")
    said = capsys.readouterr().err
    assert "keeps cache.draws=2" in said
    assert "0 of 7 videos remain" in said
    assert printed_json("status", "--work", fresh.work)["store"]["videos"]["remaining"] == []


def test_redoing_a_source_that_is_known_by_samples_makes_its_runs_stale(learner, monkeypatch):
    monkeypatch.setattr("tapjepa.extract.run.is_hashed_whole", lambda path: False)
    before = learner.chunks()
    cli(*learner.extract(), "--redo", "train0")
    assert learner.chunks() == before
    assert state_of(learner) == "stale"


def test_redoing_a_video_clears_views_that_are_no_longer_asked_for(learner):
    cli(*learner.extract("clip.extra_gaps=0.5"))
    before = {name for name in learner.chunks() if "gap0.5" in name}
    cli(*learner.extract("clip.extra_gaps=2"), "--redo", "validation0")
    assert {name for name in learner.chunks() if "gap0.5" in name} < before


def test_a_video_that_was_once_skipped_is_not_replaced_unasked(learner):
    cli(*learner.extract(), "--skip-video", "train0")
    cli(*learner.extract())
    other_scenes(learner, "train0")
    for verb in ("check", "extract"):
        with pytest.raises(TapJepaError, match=r"Bad videos \(1\): train0"):
            cli(*learner.extract(verb=verb))


def test_a_compacted_store_keeps_its_own_settings_and_follows_its_source_in_others(toy, tmp_path):
    small = replace(toy, work=tmp_path / "small")
    compact = ["compact", "--work", toy.work, "--out", small.work]
    cli(*compact, *sets("cache.draws=0", "cache.bits=4"))
    cli(*toy.extract("clip.extra_gaps=0.5"))
    cli(*compact)
    assert {name.split("/")[1] for name in small.chunks()} == {"evaluation", "gap0.5"}


@pytest.mark.parametrize("other", ["seed", "weights", "number"])
def test_a_replica_of_another_run_is_refused(learnt, learner, tmp_path, other):
    donor, run = replace(learner, work=tmp_path / "donor"), learner.work / "runs/default"
    theirs = run / "replica0"
    if other != "number":
        if other == "weights":
            donor = replace(donor, checkpoint=make_checkpoint(tmp_path / "other.pt", seed=1))
        cli(*donor.extract())
        cli(*donor.train(f"train.seed={int(other == 'seed')}"), "--replicas=1")
        theirs = donor.work / "runs/default/replica1"
    shutil.rmtree(run / "replica1")
    shutil.copytree(theirs, run / "replica1")
    for command in (learner.submit, learner.verify, lambda: cli(*learner.train())):
        with pytest.raises(TapJepaError, match="replica1 is of another run"):
            command()


def test_training_cannot_ask_for_a_gap_that_was_not_extracted(learner):
    with pytest.raises(TapJepaError, match=r"no view gap0\.5"):
        cli(*learner.train("clip.extra_gaps=0.5"))
