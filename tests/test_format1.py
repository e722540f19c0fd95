"""What the first release stored opens whole.

data/format1.tar.xz was written by commit 18f7c28, from the toy of that commit's tests. `work` has
the finished runs `default` and `alone`, the run `half` that was stopped in its second epoch, and
the skipped video P04_102. `compact` and `model` were made from it. `expected` has what that commit
submitted and predicted.
"""

import json
import shutil
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tapjepa
from tapjepa import TapJepaError
from tapjepa.commands.verify import verify
from tapjepa.core.store import documents
from tests import videos
from tests.test_training import assert_same_up_to_rounding
from tests.toys import Toy, cli, files_in, printed_json, read_zip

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
    assert formats(old.work) == {2}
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
