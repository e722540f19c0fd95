"""A store and its runs outlive the annotations."""

import io
import re
import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import typer

import tapjepa
from tapjepa import TapJepaError
from tapjepa.commands.prune import prune
from tapjepa.extract.survey import Survey
from tests import colours, jobs
from tests.test_processes import stop_in_the_second_epoch
from tests.test_training import assert_same_up_to_rounding
from tests.toys import (
    assert_has_clean_tokens,
    cli,
    files_in,
    flip_a_bit,
    printed,
    printed_json,
    read_with_plain_zarr,
    tokens_of,
)


def edit(toy, split, change):
    header, rows = colours.read_rows(path := toy.annotations / f"{split}.csv")
    colours.write_rows(path, header, change(rows))


def move(toy, video, source, target):
    rows = [r for r in colours.read_rows(toy.annotations / f"{source}.csv")[1] if r[0] == video]
    edit(toy, source, lambda old: [row for row in old if row[0] != video])
    edit(toy, target, lambda old: old + rows)


def run_status(toy, name="default"):
    runs = printed_json("status", "--work", toy.work)["runs"]
    return next(run for run in runs if run["run"] == name)


def scored_actions(toy, *arguments):
    rows = toy.compare("--by=class", *arguments)
    return sum(r["actions"] for r in rows if r["field"] == "verb" and r["run"] == rows[0]["run"])


def test_an_edit_is_described_and_needs_only_the_video_of_the_new_clip(learner, capsys):
    edit(learner, "train", lambda rows: [["train0", 2.5, "cut", "box"], *rows[1:]])
    move(learner, "train5", "train", "validation")
    for video in learner.data.glob("*.mp4"):
        if video.stem != "train0":
            video.unlink()
    cli(*learner.extract())
    said = capsys.readouterr().err
    assert "1 row added (train0@2.5); 1 row deleted (train0@1.875); 12 rows moved (train5@" in said
    assert "Extracted 1 clips" in said
    assert printed_json("status", "--work", learner.work)["store"]["unused_clips"] == 1


def test_a_row_past_the_end_of_its_video_costs_one_clip_to_correct(learner, capsys):
    shutil.rmtree(learner.work)
    edit(learner, "train", lambda rows: [*rows, ["train0", 41, "cut", "box"]])
    with pytest.raises(TapJepaError, match="row 74"):
        cli(*learner.extract())
    edit(learner, "train", lambda rows: [*rows[:-1], ["train0", 4.1, "cut", "box"]])
    capsys.readouterr()
    cli(*learner.extract())
    assert "Extracted 1 clips" in capsys.readouterr().err


def test_a_run_keeps_its_rows_and_says_that_newer_data_exists(learnt, learner, tmp_path):
    assert not run_status(learner)["newer_data"]
    colours.write_scenes(learner.video("new"), np.arange(12))
    edit(learner, "train", lambda rows: [*rows[2:], ["new", 2, "add", "apple"]])
    move(learner, "train0", "train", "validation")
    move(learner, "validation0", "validation", "train")
    cli(*learner.extract())
    status = run_status(learner)
    assert (status["state"], status["newer_data"]) == ("finished", True)
    assert "1 video added (new)" in status["note"]
    for split in ("holdout", "validation", "test"):
        assert learner.compare(f"--split={split}") == learnt.compare(f"--split={split}")

    cli("export", "--work", learner.work, "--out", tmp_path / "model", "--average")
    before, after, exported = (
        tapjepa.predict(learner.video("test0"), 2.875, device="cpu", **origin)[0]
        for origin in ({"work": learnt.work}, {"work": learner.work}, {"model": tmp_path / "model"})
    )
    assert before == after
    assert exported.action[0].name == before.action[0].name

    # The old run trained on train0, and the new one on validation0.
    cli(*learner.train("train.epochs=1"), "--run=new")
    assert [scored_actions(learner, *runs) for runs in (["default"], ["new"], [])] == [60, 58, 48]
    with pytest.raises(TapJepaError, match="the names of the verb classes changed"):
        learner.submit("--run=default", "--run=new")


def test_an_old_runs_file_has_todays_class_numbers(learnt, learner, tmp_path):
    edit(learner, "train", lambda rows: [*rows, ["train0", 2.5, "add", "dish"]])
    cli(*learner.extract())
    figures = []
    for toy in (learnt, learner):
        cli("submission", "--work", toy.work, "--out", tmp_path / "test.zip")
        line = [tmp_path / "test.zip", "--annotations", toy.annotations, "--split=test"]
        figures.append(printed_json("evaluate", *line)["overall"])
    assert figures[0] == figures[1]
    old, new = (toy.submit()["results"]["test0@2.875"] for toy in (learnt, learner))
    assert [new["verb"][key] for key in "123"] == [old["verb"][key] for key in "012"]
    assert [new["noun"][key] for key in "0134"] == [old["noun"][key] for key in "0123"]
    assert new["action"]["3,4"] == old["action"]["2,3"]
    assert min(new["verb"], key=new["verb"].get) == "0"


def test_runs_of_other_rows_are_fused_on_those_that_both_scored(learner, capsys):
    move(learner, "validation0", "validation", "train")
    edit(learner, "validation", lambda rows: rows[1:])
    cli(*learner.extract())
    cli(*learner.train(), "--run=new")
    for runs in (["--run=default", "--run=new"], ["--run=new", "--run=default"]):
        learner.submit(*runs)
        out = capsys.readouterr().out
        assert "on 47 actions of 4 videos" in out
        assert (
            "100.00"
            in next(line for line in out.splitlines() if line.startswith("balanced")).split()[-3]
        )


def test_a_corrected_held_out_label_changes_only_the_figures(learnt, learner):
    def mislabel(rows):
        rows[0][3] = next(noun for noun in colours.NOUNS if noun != rows[0][3])
        return rows

    edit(learner, "validation", mislabel)
    cli(*learner.extract())
    cli(*learner.train())
    assert learner.scores() == learnt.scores()
    assert learner.top1() + learnt.top1() == pytest.approx([100 * 59 / 60, 100])

    edit(learner, "train", mislabel)
    cli(*learner.extract())
    with pytest.raises(TapJepaError, match=r"stale: the train labels changed \(train0@1.875\)"):
        learner.submit()


def test_a_class_may_be_renamed_to_sort_elsewhere(learner):
    for split in colours.SPLITS:
        edit(
            learner, split, lambda rows: [[cell.replace("cut", "zest") for cell in r] for r in rows]
        )
    cli(*learner.extract())
    assert learner.top1() == learner.top1("--split=test") == [100]
    (guess,) = tapjepa.predict(learner.video("test0"), 2.875, work=learner.work, device="cpu")
    assert {one.name for one in guess.verb} == {"open", "wash", "zest"}


def test_new_test_rows_are_scored_by_the_kept_probes(learner):
    edit(learner, "test", lambda rows: [[rows[0][0], 1.85, *rows[0][2:]], *rows[2:]])
    cli(*learner.extract())
    assert run_status(learner)["state"] == "outdated"
    cli(*learner.train())
    assert len(learner.submit()["results"]) == 11
    assert learner.top1("--split=test") == [100]


def test_a_copy_of_a_training_video_is_never_held_out(learner, capsys):
    shutil.copy(learner.video("train0"), learner.video("copy"))
    edit(learner, "validation", lambda rows: [*rows, ["copy", 2, "cut", "box"]])
    cli(*learner.extract())
    cli(*learner.train("train.epochs=1"), "--run=new")
    assert "copies of training videos: copy" in capsys.readouterr().err
    assert scored_actions(learner, "new") == 60
    assert scored_actions(learner, "new", "--split=validation") == 61
    tapjepa.TokenDataset(learner.work, "validation")
    assert "copies of training videos: copy" in capsys.readouterr().err


@pytest.mark.parametrize("answer", ["n\n", "", "y\n"])
def test_pruning_asks_first(learner, monkeypatch, capsys, answer):
    edit(learner, "train", lambda rows: rows[2:])
    before = learner.chunks()
    monkeypatch.setattr("sys.stdin", io.StringIO(answer))
    with pytest.raises(typer.Abort) if not answer else nullcontext():
        cli(*learner.extract(), "--prune")
    said = capsys.readouterr().err
    assert "deletes 2 clips" in said
    assert "borrow" in said
    assert len(before) - len(learner.chunks()) == (2 if answer == "y\n" else 0)


def test_pruning_spares_a_row_that_came_back_while_it_asked(learner):
    before, (header, rows) = learner.chunks(), colours.read_rows(learner.annotations / "train.csv")
    shutil.rmtree(learner.work / "runs")
    edit(learner, "train", lambda rows: rows[2:])
    cli(*learner.extract())

    def agree_after_an_edit(_):
        colours.write_rows(learner.annotations / "train.csv", header, rows[1:])
        cli(*learner.extract())
        return True

    prune(learner.work, agree_after_an_edit)
    assert len(before) - len(learner.chunks()) == 1


def test_pruning_spares_what_runs_need_and_skipped_videos(trained, toy, capsys):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        stop_in_the_second_epoch(patch.setattr)
        cli(*toy.train())
    for split in ("train", "validation"):
        path = toy.annotations / f"EPIC_100_{split}.csv"
        path.write_text("".join(r for r in path.read_text().splitlines(True) if "03.50" not in r))
    line = [*toy.extract(), "--prune", "--yes", "--skip-video=P04_101"]
    cli(*line)
    assert "Run default still needs" in capsys.readouterr().err
    cli(*toy.extract())
    assert "Nothing to do" in capsys.readouterr().err
    cli(*toy.train())
    assert_same_up_to_rounding(toy.work / "runs/default", trained.work / "runs/default")

    # Six rows had three views each. The finished run still scores one of those clips.
    cli(*line[:-1])
    assert len(trained.chunks()) - len(toy.chunks()) == 17
    cli("export", "--work", toy.work, "--out", toy.work / "model", "--average")


def test_shards_that_run_at_once_on_an_edited_dataset_lose_and_repeat_no_clip(learner):
    colours.write_scenes(learner.video("new"), np.arange(12))
    twins = [["new", start, "cut", noun] for start in range(2, 8) for noun in ("box", "cup")]
    edit(learner, "train", lambda rows: [*rows[5:], *twins[:8]])
    edit(
        learner, "validation", lambda rows: [[rows[0][0], 2.5, *rows[0][2:]], *rows[1:], *twins[8:]]
    )
    move(learner, "test0", "test", "train")
    before = learner.chunks()
    shards = [
        jobs.start([*learner.extract("cache.draws=1"), f"--shard={n}/3"])[0] for n in range(3)
    ]
    assert [job.wait() for job in shards] == [0, 0, 0]
    made = sum(int(re.search(r"Extracted (\d+)", job.stderr)[1]) for job in shards)
    # Seven new times in the plain view, and a draw for each of the 151 rows.
    assert made == len(learner.chunks()) - len(before) == 7 + 151
    assert_has_clean_tokens(learner, "cache.draws=1")
    for split, name in (("train", "test0@2.875"), ("train", "new@2(2)"), ("validation", "new@7")):
        expected = tapjepa.open_tokens(learner.work, split).read(name).encoder
        assert read_with_plain_zarr(learner, split, name)["encoder"] == pytest.approx(
            expected, abs=1e-5
        )


def test_a_compacted_store_follows_an_edit(learner, tmp_path):
    small = replace(learner, work=tmp_path / "small")
    edit(learner, "train", lambda rows: [*rows, [*rows[0][:2], "wash", "egg"]])
    move(learner, "train1", "train", "validation")
    for work in (small.work, small.work, tmp_path / "clean"):
        cli("compact", "--work", learner.work, "--out", work, "--set=cache.bits=4")
        cli(*learner.extract())
    small.verify()
    np.testing.assert_equal(tokens_of(small), tokens_of(replace(small, work=tmp_path / "clean")))


def test_a_run_predicts_and_is_exported_without_its_tokens(learnt, learner, tmp_path):
    shutil.rmtree(learner.work / "tokens.zarr")
    cli("export", "--work", learner.work, "--out", tmp_path / "model")
    expected, *others = (
        tapjepa.predict(learner.video("test0"), 2.875, device="cpu", **origin)
        for origin in ({"work": learnt.work}, {"work": learner.work}, {"model": tmp_path / "model"})
    )
    assert others == [expected] * 2


def test_a_run_survives_new_tokens_that_lack_a_video_that_has_left(learnt, learner):
    edit(learner, "train", lambda rows: rows[12:])
    shutil.rmtree(learner.work / "tokens.zarr")
    cli(*learner.extract())
    assert learner.submit() == learnt.submit()


def test_a_work_folder_trains_elsewhere_with_no_videos_or_weights(learnt, learner, tmp_path):
    shutil.rmtree(learner.work)
    weights = shutil.copy(learner.checkpoint, learner.data)
    cli(*replace(learner, checkpoint=weights).extract())
    theirs = replace(learner, work=shutil.move(learner.work, tmp_path / "a colleague's"))
    shutil.rmtree(learner.data)
    theirs.verify()
    cli(*theirs.train())
    assert theirs.submit() == learnt.submit()
    assert "Report" in printed("report", "--work", theirs.work)


@pytest.mark.parametrize("name", ["tokens.zarr/index/zarr.json", "runs/default/rows.json"])
def test_the_index_and_a_runs_rows_are_restored_from_their_spares(learner, name):
    edit(learner, "train", lambda rows: rows[1:])
    cli(*learner.extract())
    before = files_in(learner.work)
    flip_a_bit(learner.work / name)
    with pytest.raises(TapJepaError, match="`tapjepa verify` restores it"):
        cli(*learner.train())
    learner.verify()
    assert files_in(learner.work).items() >= before.items()


def test_hdr_clips_whose_highlights_were_cut_off_are_never_mixed_with_others(learner, monkeypatch):
    origins = Survey.source_files.fget

    def as_hdr(survey):
        return {v: o.model_copy(update={"tone_mapped": True}) for v, o in origins(survey).items()}

    monkeypatch.setattr(Survey, "source_files", property(as_hdr))
    edit(learner, "train", lambda rows: [*rows, ["train0", 2.5, "cut", "box"]])
    with pytest.raises(TapJepaError, match="train0"):
        cli(*learner.extract())
    cli(*learner.extract(), "--redo=train0")
    assert run_status(learner)["state"] == "stale"
