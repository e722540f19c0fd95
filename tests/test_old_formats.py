"""What earlier releases stored opens whole.

data/format1.tar.xz was written by commit 18f7c28, from the toy of that commit's tests. `work` has
the finished runs `default` and `alone`, the run `half` that was stopped in its second epoch, and
the skipped video P04_102. `compact` and `model` were made from it. `expected` has what that commit
submitted and predicted.

data/format2.tar.xz was written by commit f04cf2c, from a small toy of colours with history, another
gap, and two rows that start together. `work` has the runs `default`, `half` and the imported
`theirs`. `compact`, `borrower` and `model` were made from it, and `expected` is as above.
"""

import itertools
import json
import shutil
import tarfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import tapjepa
from tapjepa import TapJepaError
from tapjepa.commands.verify import verify
from tapjepa.core.store import documents
from tapjepa.core.store.work import LinkDocument
from tests import colours, videos
from tests.jobs import survives
from tests.test_training import assert_same_up_to_rounding
from tests.toys import Toy, cli, files_in, printed_json, read_zip, tokens_of

SKIP = ("--skip-video", "P04_102")


@pytest.fixture
def old(tmp_path, no_workers):
    with tarfile.open(Path(__file__).parent / "data/format1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    return Toy(tmp_path / "data", tmp_path / "work", tmp_path / "tiny.pt", ("probe.width=8",))


def compacted(old):
    return replace(old, work=old.work.with_name("compact"))


def assert_ranks_as_before(old):
    cases = {
        "default": old.submit(),
        "alone": old.submit("--run=alone", "--split=validation"),
        "compact": compacted(old).submit(),
    }
    assert_as_expected(old, cases)


def assert_as_expected(old, cases):
    for name, ours in cases.items():
        theirs = read_zip(old.work.parent / f"expected/{name}.zip")
        assert ours.keys() == theirs.keys()
        for action, entry in theirs["results"].items():
            for field, scores in entry.items():
                own = ours["results"][action][field]
                assert own == pytest.approx(scores, abs=1e-4)
                assert sorted(own, key=own.get)[-5:] == sorted(scores, key=scores.get)[-5:]


def formats(folder):
    contents = (json.loads(path.read_text()) for path in folder.rglob("*.json"))
    return {c.get("format") or c.get("attributes", {}).get("format") for c in contents} - {None}


def test_it_opens_without_a_write_and_ranks_as_before(old, tmp_path):
    before = files_in(old.work)
    assert_ranks_as_before(old)
    states = {
        run["run"]: run["state"] for run in printed_json("status", "--work", old.work)["runs"]
    }
    assert states == {"alone": "finished", "default": "finished", "half": "unfinished"}
    assert [row["run"] for row in old.compare()] == ["default", "alone"]
    cli("report", "--work", old.work, "--run=half", "--out", tmp_path / "half.html")
    assert tapjepa.TokenDataset(old.work, "train")[0]["tokens"].shape == (12, 32)

    mine = replace(old, work=tmp_path / "mine")
    cli(*mine.train(), "--store", old.work)
    assert_same_up_to_rounding(mine.work / "runs/default", old.work / "runs/default")
    assert files_in(old.work) == before


def test_the_model_and_the_run_predict_as_before(old, tmp_path):
    cli("export", "--work", old.work, "--out", tmp_path / "again")
    expected = json.loads((tmp_path / "expected/predictions.json").read_text())
    for origin in (
        ["--model", tmp_path / "model"],
        ["--work", old.work],
        ["--model", tmp_path / "again"],
    ):
        line = [old.video("P04_101"), "--at=2.26", "--at=3.5", "--checkpoint", old.checkpoint]
        for ours, theirs in zip(
            printed_json("predict", *line, *origin, "--device=cpu"), expected, strict=True
        ):
            assert ours["frame_times"] == theirs["frame_times"]
            for field in ("verb", "noun", "action"):
                assert ours[field] == [pytest.approx(guess, abs=5e-4) for guess in theirs[field]]


def test_a_half_trained_run_resumes(old, capsys):
    cli(*old.train(), "--run=half")
    assert "Epoch 1/3" not in capsys.readouterr().err
    assert_same_up_to_rounding(old.work / "runs/half", old.work / "runs/default")


def test_the_same_command_keeps_the_views_and_the_store_extends(old, tmp_path, capsys):
    written = {path: path.stat().st_mtime_ns for path in old.work.rglob("c.*")}
    cli(*old.extract(), "--recipe=full", *SKIP)
    assert "Nothing to do" in capsys.readouterr().err
    cli(*old.extract("cache.plain=true"), "--recipe=full", *SKIP)
    new = set(old.work.rglob("c.*")) - set(written)
    assert {path.parent for path in new} == {old.work / "tokens.zarr/train/evaluation"}
    assert_ranks_as_before(old)

    cli(*old.extract("cache.draws=3"))
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    with pytest.raises(TapJepaError, match="P04_102 are no longer skipped"):
        old.submit()
    cli(*old.train())
    cli("compact", "--work", old.work, "--out", compacted(old).work)
    cli(*compacted(old).train())
    for toy in (old, compacted(old)):
        results = toy.submit()["results"]
        assert results["P04_102_3"] != results["P04_102_0"]
        toy.verify()


def test_new_tokens_are_those_that_the_first_release_made(old, tmp_path):
    cli(*(new := replace(old, work=tmp_path / "new")).extract("cache.plain=false"), *SKIP)
    assert new.chunks().keys() == old.chunks().keys()
    ours, theirs = (tapjepa.open_tokens(toy.work, "train") for toy in (new, old))
    for name in (name for name in ours.narration_ids if name[-1] in "23"):
        for draw in (0, 1):
            np.testing.assert_allclose(
                ours.read(name, draw).encoder, theirs.read(name, draw).encoder, atol=0.03
            )


def test_a_kill_at_any_write_of_the_migration_loses_nothing(old, monkeypatch):
    """Each attempt is killed after one more file, until none is left to write."""
    write, chunks = documents.write_bytes, old.chunks()

    def write_one_and_die(path, data):
        write(path, data)
        raise KeyboardInterrupt

    for kills in range(100):
        with monkeypatch.context() as patch:
            patch.setattr(documents, "write_bytes", write_one_and_die)
            try:
                verify(old.work)
                break
            except KeyboardInterrupt:
                assert old.top1("default", "alone")
        assert kills < 99
    assert kills > 20
    assert formats(old.work) == {3}
    assert old.chunks() == chunks
    assert_ranks_as_before(old)


def test_a_redone_video_makes_old_runs_stale(old):
    cli(*old.extract(), *SKIP)
    videos.write_video(old.video("P01_101"), videos.steady(25, 4))
    with pytest.raises(TapJepaError, match="P01_101"):
        cli(*old.extract(), *SKIP)
    cli(*old.extract(), *SKIP, "--redo=P01_101")
    with pytest.raises(TapJepaError, match="the clips of P01_101 changed"):
        old.submit()


def test_old_runs_are_refused_on_new_tokens_and_under_new_labels(old):
    other = compacted(old)
    shutil.rmtree(other.work / "tokens.zarr")
    cli(*other.extract("cache.max_tokens=6"), *SKIP)
    with pytest.raises(TapJepaError, match="stale: the clips of"):
        other.submit()
    old.edit("train", ",3\n", ",4\n")
    cli(*old.extract(), *SKIP)
    with pytest.raises(TapJepaError, match="labels changed"):
        old.submit()


@pytest.mark.parametrize(
    ("name", "old_text", "new_text"),
    [
        ("tokens.zarr/zarr.json", '"width": 32', '"width": 33'),
        ("tokens.zarr/zarr.json", '"cache.seed": 0', '"cache.seed": 1'),
        ("annotations.json", "2260000000", "2270000000"),
        ("annotations.json", '"P01_101_2"', '"P01_101_6"'),
        ("work.json", '"recipe"', '"recipd"'),
    ],
)
def test_damaged_old_metadata_is_blamed_and_no_chunk_is_moved(old, name, old_text, new_text):
    path, chunks = old.work / name, old.chunks()
    path.write_text(path.read_text().replace(old_text, new_text))
    with pytest.raises(TapJepaError, match=r"damaged|made otherwise"):
        old.verify()
    assert old.chunks() == chunks


def test_redoing_clips_that_are_older_than_the_record_of_their_source_makes_runs_stale(old):
    cli(*old.extract(), *SKIP)
    cli(*old.extract(), *SKIP, "--redo=P01_101")
    with pytest.raises(TapJepaError, match="the clips of P01_101 changed"):
        old.submit()


def test_a_store_of_format_1_takes_an_edit(old, capsys):
    chunks = old.chunks()
    old.edit("train", "P02_01,00:00:03.50", "P02_01,00:00:03.52")
    cli(*old.extract(), *SKIP)
    assert "Extracted 2 clips" in capsys.readouterr().err
    assert old.chunks().items() > chunks.items()
    cli("compact", "--work", old.work, "--out", compacted(old).work)
    assert_ranks_as_before(old)
    cli(*old.train(), "--run=half")
    assert_same_up_to_rounding(old.work / "runs/half", old.work / "runs/default")
    for toy in (old, compacted(old)):
        toy.verify()
        assert tapjepa.open_tokens(toy.work, "train").read("P02_01_3", 0).encoder.any()
    assert_ranks_as_before(old)


@pytest.fixture
def second(tmp_path, no_workers):
    with tarfile.open(Path(__file__).parent / "data/format2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    link = tmp_path / "borrower/link.json"
    link.write_bytes(LinkDocument(store=tmp_path / "work").to_bytes())
    settings = ("cache.draws=1", "probe.width=8", "probe.blocks=1", "train.learning_rate=2e-2")
    views = ("history.enabled=true", "history.stride=2", "clip.extra_gaps=0.5")
    return Toy(tmp_path / "data", tmp_path / "work", tmp_path / "tiny.pt", settings + views)


def assert_second_ranks_as_before(old):
    cases = {
        "default": old.submit("--set=fusion.history=on"),
        "validation": old.submit("--split=validation"),
        "compact": compacted(old).submit(),
        "borrower": replace(old, work=old.work.with_name("borrower")).submit(),
    }
    assert_as_expected(old, cases)
    expected = json.loads((old.work.parent / "expected/compare.json").read_text())
    for ours, theirs in zip(old.compare("default", "theirs"), expected, strict=True):
        assert ours["metrics"] == theirs["metrics"]


def edit_the_second(old):
    """Retime a row, delete one, and move a video to validation."""
    train, validation = (old.annotations / f"{split}.csv" for split in ("train", "validation"))
    header, rows = colours.read_rows(train)
    rows[2][1] = "3.75"
    del rows[3]
    colours.write_rows(train, header, [row for row in rows if row[0] != "train2"])
    moved = [row for row in rows if row[0] == "train2"]
    colours.write_rows(validation, header, colours.read_rows(validation)[1] + moved)


def test_format_2_opens_without_a_write_and_predicts_as_before(second, tmp_path):
    before = files_in(second.work)
    assert_second_ranks_as_before(second)
    assert printed_json("status", "--work", second.work)["store"]["complete"]
    expected = json.loads((tmp_path / "expected/predictions.json").read_text())
    for origin in ({"model": tmp_path / "model"}, {"work": second.work}):
        found = tapjepa.predict(
            second.video("test0"),
            [2.875, 4.875],
            checkpoint=second.checkpoint,
            device="cpu",
            **origin,
        )
        for ours, theirs in zip(found, expected, strict=True):
            assert [vars(guess) for guess in ours.action] == [
                pytest.approx(guess, abs=5e-4) for guess in theirs["action"]
            ]
    assert files_in(second.work) == before


def test_default_tokens_are_those_that_format_2_has(second, tmp_path):
    cli(*(new := replace(second, work=tmp_path / "new")).extract())
    ours, theirs = tokens_of(new), tokens_of(second)
    assert ours.keys() == theirs.keys()
    # Another kind of CPU may round a value to the next of its 8-bit levels.
    assert max(np.abs(ours[key] - theirs[key]).max() for key in ours) < 0.03


def test_format_2_takes_an_edit_and_its_runs_keep_their_meaning(second, capsys):
    written = {path: path.stat().st_mtime_ns for path in second.work.rglob("c.*")}
    edit_the_second(second)
    cli(*second.extract())
    # Two for the new time. The moved video gains five clips at the other gap, and a scan of two.
    assert "Extracted 9 clips" in capsys.readouterr().err
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    assert_second_ranks_as_before(second)
    cli(*second.train(), "--run=half")
    assert_same_up_to_rounding(second.work / "runs/half", second.work / "runs/default")
    cli("compact", "--work", second.work, "--out", compacted(second).work)
    for toy in (second, compacted(second)):
        toy.verify()
        cli(*toy.train(), "--run=new")
    assert_second_ranks_as_before(second)


@pytest.mark.parametrize("format_number", [1, 2])
def test_a_kill_at_any_write_of_an_upgrade_with_an_edit_loses_nothing(request, format_number):
    old = request.getfixturevalue("old" if format_number == 1 else "second")
    chunks, figures, flags = (
        old.chunks(),
        old.compare("default"),
        SKIP if format_number == 1 else (),
    )
    if format_number == 1:
        old.edit("validation", "P02_02,00:00:03.50", "P02_02,00:00:03.52")
    else:
        edit_the_second(old)
    untouched = shutil.copytree(old.work, old.work.with_name("untouched"))
    extract = partial(cli, *old.extract(), *flags)
    for writes in itertools.count():
        shutil.rmtree(old.work)
        shutil.copytree(untouched, old.work)
        if survives(writes, extract):
            break
        assert old.compare("default") == figures
        extract()
        assert old.compare("default") == figures
        assert printed_json("status", "--work", old.work)["store"]["complete"]
        assert old.chunks().items() > chunks.items()
    assert writes > 10
    old.verify()
