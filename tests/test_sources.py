"""The dataset as people really have it, with its faults."""

import os
import re
import shutil

import numpy as np
import pytest

import tapjepa
from tapjepa import TapJepaError
from tests import jobs, videos
from tests.toys import cli


def test_every_layout_over_several_roots(extracted, fresh, tmp_path, capsys):
    old = tmp_path / "older torrent"
    (old / "videos/test/P01").mkdir(parents=True)
    fresh.video("P01_101").rename(old / "videos/test/P01/P01_101.mp4")
    fresh.video("P01_101").write_bytes(b"a partial download")
    for name in ("P01_102", "P02_01", "P02_02"):
        fresh.video(name).unlink()
    videos.write_tar(fresh.data / "P01/flow_frames/P01_102.tar", range(100), "./u/")
    videos.write_tar(fresh.data / "P01/rgb_frames/P01_102.tar", range(212))
    videos.write_tar(old / "frames_rgb_flow/flow/train/P02/P02_01.tar", range(120), "./u/")
    videos.write_tar(old / "frames_rgb_flow/rgb/train/P02/P02_01.tar", range(240))
    videos.write_folder(fresh.data / "P02/rgb_frames/P02_02", range(240))

    cli(*fresh.extract(), "--data", old)
    assert "Mixed source kinds (1 folder, 2 tar, 4 video)" in capsys.readouterr().err
    assert fresh.chunks().keys() == extracted.chunks().keys()
    ours, theirs = (tapjepa.open_tokens(toy.work, "train") for toy in (fresh, extracted))
    assert np.array_equal(ours.read("P01_101_3", 0).encoder, theirs.read("P01_101_3", 0).encoder)


@pytest.mark.parametrize(
    ("count", "hole", "message"),
    [(120, None, "has 120 frames, but"), (300, None, "has 300 frames, but"), (240, 77, "frame 77")],
)
def test_wrong_frame_counts_are_named_before_any_backbone_work(fresh, capsys, count, hole, message):
    fresh.video("P02_01").unlink()
    folder = videos.write_folder(fresh.data / "P02/rgb_frames/P02_01", range(count))
    if hole:
        (folder / f"frame_{hole:010}.jpg").unlink()
    with pytest.raises(TapJepaError, match="P02_01"):
        cli(*fresh.extract())
    log = capsys.readouterr().err
    assert log.index(message) < log.index("Extracting:")


def test_truncated_and_missing_sources_are_named(fresh, capsys):
    fresh.video("P01_101").unlink()
    fresh.video("P02_01").unlink()
    os.truncate(videos.write_tar(fresh.data / "P02_01.tar", range(240)), 200_000)
    with pytest.raises(TapJepaError, match="P01_101, P02_01"):
        cli(*fresh.extract(verb="check"))
    log = capsys.readouterr().err
    assert "P01_101: is missing" in log
    assert "P02_01.tar is truncated" in log


@pytest.mark.parametrize("processes", [1, 2])
def test_a_half_downloaded_video_is_named_and_the_others_finish(extracted, fresh, processes):
    path = fresh.video("P04_101")
    os.truncate(path, path.stat().st_size - 2000)
    started = jobs.start(fresh.extract(), processes)
    assert 1 in [job.wait() for job in started]
    said = "".join(job.stderr for job in started)
    assert "P04_101.MP4 is truncated" in said
    assert "Traceback" not in said
    assert fresh.chunks() == {k: v for k, v in extracted.chunks().items() if "test" not in k}


def test_a_skipped_video_gets_the_prior_until_it_arrives(trained, fresh, tmp_path):
    away = shutil.move(fresh.video("P04_101"), tmp_path / "away")
    cli(*fresh.extract(), "--skip-video", "P04_101")
    cli(*fresh.train())
    results, usual = fresh.submit()["results"], trained.submit()["results"]
    assert all(scores == usual["P04_101_0"] for scores in results.values())

    shutil.move(away, fresh.video("P04_101"))
    cli(*fresh.extract())
    cli(*fresh.train())
    late = fresh.submit()["results"]["P04_101_3"]["verb"]
    assert late == pytest.approx(usual["P04_101_3"]["verb"], abs=0.01)
    (fresh.work / "tokens.zarr/test/evaluation/c.3.0").unlink()
    with pytest.raises(TapJepaError, match="P04_101"):
        cli("verify", "--work", fresh.work)


def test_undecodable_packets_are_recorded_and_summarised(extracted, fresh, capsys):
    videos.damage_packet(fresh.video("P04_101"), 25)
    cli(*fresh.extract())
    assert "stand in for undecodable ones in P04_101 (1 clips)" in capsys.readouterr().err
    assert tapjepa.open_tokens(fresh.work, "test").read("P04_101_2").stand_in_frames > 0

    shutil.copy(extracted.video("P04_101"), fresh.video("P04_101"))
    with pytest.raises(TapJepaError, match="1 clips"):
        cli("verify", "--work", fresh.work, "--redo-stand-ins")
    cli(*fresh.extract())
    assert fresh.chunks() == extracted.chunks()


def test_an_unfinished_torrent_is_a_bad_video_and_not_a_frozen_one(fresh, capsys):
    for frame in range(30, 90):
        videos.damage_packet(fresh.video("P04_101"), frame, values=(0, 1))
    with pytest.raises(TapJepaError, match="P04_101"):
        cli(*fresh.extract())
    assert "only partly fetched" in capsys.readouterr().err
    assert not any("test" in name for name in fresh.chunks())


def test_frames_whose_rate_cannot_be_checked_are_refused(fresh, capsys):
    fresh.video("P02_01").unlink()
    videos.write_folder(fresh.data / "P02_01", range(240))
    fresh.edit("video_info", "P02_01,", "P09_01,")
    with pytest.raises(TapJepaError, match="P02_01"):
        cli(*fresh.extract(verb="check"))
    assert "needs a row in EPIC_100_video_info.csv" in capsys.readouterr().err


def test_a_second_file_of_the_same_name_is_named(fresh, tmp_path, capsys):
    other = videos.write_video(tmp_path / "other/p04_101.mp4", videos.steady(25, 4))
    cli(*fresh.extract(verb="check"), "--data", other.parent)
    assert f"{other} has the same name and other content" in capsys.readouterr().err


def test_a_copy_that_lacks_its_beginning_is_bad_and_unlisted_lengths_are_counted(fresh, capsys):
    videos.write_video(fresh.video("P01_101"), videos.steady(25, 3.1))
    fresh.edit("video_info", "P02_01,", "P09_01,")
    with pytest.raises(TapJepaError, match="P01_101"):
        cli(*fresh.extract(verb="check"))
    out, err = capsys.readouterr()
    assert "not the 4.00 s listed" in err
    assert re.search(r"length is not listed.*: 1\n", out)
