import os
import re
import shutil
from dataclasses import replace
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pytest
import torch

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.request import Request
from tapjepa.core.store.work import Work
from tapjepa.core.system.processes import Rank
from tapjepa.extract.shares import share
from tapjepa.extract.video.augment import evaluation_pixels
from tests import jobs, videos
from tests.toys import cli, make_checkpoint, printed_json, read_with_plain_zarr

LOSSLESS = "qp=0"


def test_a_stored_clip_is_the_backbones_output_for_its_own_frames_alone(extracted):
    """So no window is ever a slice of a longer encoding."""
    clip = tapjepa.open_tokens(extracted.work, "validation").read("P01_103_2")
    assert clip.frame_times.tolist() == [0.88, 1.0, 1.12, 1.24]
    with av.open(extracted.video("P01_103")) as container:
        images = [frame.to_image() for frame in container.decode(video=0)]
    frames = np.stack([evaluation_pixels(images[index], 32) for index in (22, 25, 28, 31)])
    backbone = tapjepa.load_backbone(extracted.checkpoint, 2, 2, precision="fp32", device="cpu")
    for stored, exact in zip(
        (clip.encoder, clip.predictor), backbone(frames[None], [1]), strict=True
    ):
        assert (torch.from_numpy(stored) - exact[0]).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize(
    "cheap", [[], ["backbone.depth=0.5", "backbone.products=int8", "cache.bits=1"]]
)
def test_later_pixels_and_stop_times_change_no_token(fresh, cheap):
    def clips_with(picture, work):
        videos.write_video(
            fresh.video("P01_103"), videos.steady(25, 4), params=LOSSLESS, picture=picture
        )
        cli(*replace(fresh, work=work).extract(*cheap))
        read = tapjepa.open_tokens(work, "validation").read
        return [read("P01_103_2"), read("P01_103_2", 0), read("P01_103_2", 1), read("P01_103_3")]

    def changed_after(last_frame):
        return lambda number: videos.numbered(number, tint=77 * (number > last_frame))

    before = clips_with(videos.numbered, fresh.work)
    fresh.edit("validation", "00:00:03.90", "00:00:03.99")
    # The action starts at 2.26 s, in frame 56, and its evaluation view ends in frame 31.
    for last_frame, unchanged in ((56, 3), (31, 1)):
        after = clips_with(changed_after(last_frame), fresh.work.with_name(str(last_frame)))
        for old, new in zip(before[:unchanged], after, strict=False):
            assert np.array_equal(old.encoder, new.encoder)
            assert np.array_equal(old.predictor, new.predictor)
        assert not np.array_equal(before[3].encoder, after[3].encoder)


def test_the_documented_lines_read_a_clip_with_plain_zarr(toy):
    names = read_with_plain_zarr(toy, "validation", "P01_103_2")
    clip = tapjepa.open_tokens(toy.work, "validation").read("P01_103_2")
    np.testing.assert_allclose(names["encoder"], clip.encoder, atol=1e-5)
    np.testing.assert_allclose(names["predictor"], clip.predictor, atol=1e-5)


@pytest.mark.parametrize(
    ("split", "name", "draw", "message"),
    [
        ("validation", "P01_103_0", None, "no legal frame"),
        ("validation", "P09_1_1", None, "no action"),
        ("test", "P04_101_2", 0, "no draw=0"),
        ("train", "P01_101_2", 2, "no draw=2"),
    ],
)
def test_a_clip_that_is_not_there_is_an_error_and_never_zeros(
    extracted, split, name, draw, message
):
    with pytest.raises(TapJepaError, match=message):
        tapjepa.open_tokens(extracted.work, split).read(name, draw)


@pytest.mark.parametrize("processes", [2, 3])
def test_any_number_of_processes_gives_the_same_tokens(extracted, fresh, processes):
    jobs.run(fresh.extract(), processes)
    assert fresh.chunks() == extracted.chunks()


def test_shards_are_balanced_and_add_up(extracted, fresh):
    for shard in ("1/2", "0/2"):
        assert len(fresh.chunks()) < 0.6 * len(extracted.chunks())
        cli(*fresh.extract(), "--shard", shard)
    assert fresh.chunks() == extracted.chunks()


def test_the_real_tables_are_divided_evenly(shared):
    clips = Request(Recipe(), read_annotations(shared / "data/annotations")).clips({})
    for number in (0, 63):
        mine = share(share(clips, Rank(number // 8, 8)), Rank(number % 8, 8))
        assert len(mine) == pytest.approx(len(clips) / 64, rel=0.01)
    halves = [share(clips, Rank(number, 2)) for number in range(2)]
    parts = [share(halves[0], Rank(0, 2)), share(halves[0], Rank(1, 2)), halves[1]]
    assert sum(map(len, parts)) == len(set().union(*parts)) == len(clips)


def test_raising_the_draws_extracts_only_the_new_ones(toy, capsys):
    written = {path: path.stat().st_mtime_ns for path in toy.work.rglob("c.*")}
    cli(*toy.extract())
    assert "Nothing to do" in capsys.readouterr().err
    cli(*toy.extract("cache.draws=3"))
    assert all(path.stat().st_mtime_ns == time for path, time in written.items())
    assert {path.parent.name for path in set(toy.work.rglob("c.*")) - set(written)} == {"draw2"}
    cli(*toy.extract("cache.draws=1"))
    assert Work.open(toy.work).recipe.cache.draws == 3


@pytest.mark.parametrize(
    "change",
    [
        "clip.frames=6",
        "cache.bits=16",
        "cache.seed=1",
        "backbone.mask_token=1",
        "backbone.precision=bf16",
    ],
)
def test_a_changed_fingerprint_is_refused_by_name(extracted, toy, change):
    key, value = change.split("=")
    with pytest.raises(TapJepaError, match=f"{key} was .* and is now {value}"):
        cli(*toy.extract(change))
    assert toy.chunks() == extracted.chunks()
    assert (toy.work / "work.json").read_text() == (extracted.work / "work.json").read_text()


def test_other_weights_are_refused(toy, tmp_path):
    other = make_checkpoint(tmp_path / "other.pt", seed=1)
    with pytest.raises(TapJepaError, match=r"digest of backbone\.checkpoint"):
        cli(*replace(toy, checkpoint=other).extract())


def test_a_cache_that_will_not_fit_names_settings_that_would(fresh, monkeypatch):
    usage = shutil.disk_usage(fresh.data)._replace(free=40_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(TapJepaError, match=r"will not fit.*would fit: --set") as refusal:
        cli(*fresh.extract())
    assert not fresh.chunks()
    cli(*fresh.extract(*re.findall(r"--set (\S+)", str(refusal.value))))
    assert 0 < sum(map(len, fresh.chunks().values())) <= 40_000


def test_a_clip_that_overflows_fp16_is_redone_in_bf16(fresh, tmp_path, capsys):
    def enlarge(encoder, _):
        encoder["blocks.0.mlp.fc1.weight"] *= 1e3
        encoder["blocks.0.mlp.fc2.weight"] *= 1e3

    large = replace(fresh, checkpoint=make_checkpoint(tmp_path / "large.pt", change=enlarge))
    cli(*large.extract("backbone.precision=fp16"))
    assert "were redone in bf16" in capsys.readouterr().err
    clip = tapjepa.open_tokens(fresh.work, "test").read("P04_101_3")
    assert clip.redone_in_bf16
    assert np.isfinite(clip.encoder).all()


def test_nothing_non_finite_is_stored(fresh, tmp_path):
    broken = make_checkpoint(tmp_path / "nan.pt", change=lambda e, _: e["norm.bias"].fill_(np.nan))
    with pytest.raises(TapJepaError, match="non-finite"):
        cli(*replace(fresh, checkpoint=broken).extract())
    assert not fresh.chunks()


def use_environment(values):
    os.environ.update(values)
    torch._inductor.config.cpp.cxx = (None, values["CXX"])


def test_without_a_compiler_it_runs_eagerly_and_says_so(extracted, fresh, tmp_path):
    bare = {"CXX": str(tmp_path / "no-compiler"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "c")}
    said = jobs.run([*fresh.extract(), "--compile"], prepare=partial(use_environment, bare))
    assert "running eagerly" in said
    assert fresh.chunks() == extracted.chunks()


def test_check_can_time_this_machine(fresh, capsys):
    cli(*fresh.extract(verb="check"), "--time")
    out = capsys.readouterr().out
    assert re.search(
        r"7 of 7 are whole\nTimed here: .*decoding.*\nSo extraction .*\n.*\nSo training", out
    )
    assert not fresh.work.exists()


def test_a_dataset_may_arrive_in_batches_and_be_deleted(extracted, fresh, tmp_path, capsys):
    paths = sorted(fresh.data.rglob("*.MP4"))
    shelf = {path: path.rename(tmp_path / path.name) for path in paths}
    for batch, remaining in ((paths[:3], 4), (paths[3:], 0)):
        for path in batch:
            shelf[path].rename(path)
        cli(*fresh.extract(), "--present")
        assert f"{remaining} of 7 videos remain" in capsys.readouterr().err
        videos = printed_json("status", "--work", fresh.work)["store"]["videos"]
        assert len(videos["remaining"]) == remaining
        assert {path.stem for path in batch} <= set(videos["done"])
        if remaining:
            with pytest.raises(TapJepaError, match="incomplete"):
                cli(*fresh.train())
        for path in batch:
            path.unlink()
    assert fresh.chunks() == extracted.chunks()
    cli(*fresh.extract())
    cli(*fresh.extract(verb="check"))


def test_two_processes_share_each_video_that_is_present(extracted, fresh):
    for path in fresh.data.rglob("*.MP4"):
        if path.stem != "P01_103":
            path.unlink()
    said = jobs.run([*fresh.extract(), "--present"], processes=2)
    first, second = map(int, re.findall(r"Extracted (\d+) clips", said))
    assert abs(first - second) <= 1
    assert fresh.chunks().items() <= extracted.chunks().items()


def test_the_plain_view_of_a_training_action_is_its_evaluation_view(fresh):
    """The same action is stored once in train and once in validation."""
    train = fresh.annotations / "EPIC_100_train.csv"
    train.write_text(train.read_text() + "twin,P01,P01_103,00:00:02.26,00:00:03.90,113,0,0\n")
    cli(*fresh.extract())
    ours = tapjepa.open_tokens(fresh.work, "train")
    theirs = tapjepa.open_tokens(fresh.work, "validation").read("P01_103_2")
    assert np.array_equal(ours.read("twin").encoder, theirs.encoder)
    assert np.abs(ours.read("twin", 0).encoder - theirs.encoder).mean() > 0.1


def test_draws_are_augmented_and_mirrored_only_if_allowed(extracted, fresh):
    def evaluation_crop(clip):
        with av.open(extracted.video("P01_101")) as container:
            images = [frame.to_image() for frame in container.decode(video=0)]
        frames = [evaluation_pixels(images[round(25 * time)], 32) for time in clip.frame_times]
        return backbone(np.stack(frames)[None], [clip.gap_seconds])[0][0].numpy()

    backbone = tapjepa.load_backbone(extracted.checkpoint, 2, 2, precision="fp32", device="cpu")
    drawn = tapjepa.open_tokens(extracted.work, "train").read("P01_101_3", 0)
    assert np.abs(drawn.encoder - evaluation_crop(drawn)).mean() > 0.1

    cli(*fresh.extract("cache.flip=false"))
    usual, unmirrored = extracted.chunks(), fresh.chunks()
    changed = [usual[name] != unmirrored[name] for name in usual if "draw" in name]
    assert 0.3 < np.mean(changed) < 0.7
    assert all(usual[name] == unmirrored[name] for name in usual if "draw" not in name)


def test_another_gap_and_rate_move_the_frames_and_aim_the_predictor(fresh):
    cli(*fresh.extract("clip.gap=0.5", "clip.fps=5", "clip.extra_gaps=2"))
    clip = tapjepa.open_tokens(fresh.work, "validation").read("P01_103_3")
    assert (clip.frame_times.tolist(), clip.gap_seconds) == ([2.4, 2.6, 2.8, 3.0], 0.5)
    with av.open(fresh.video("P01_103")) as container:
        images = [frame.to_image() for frame in container.decode(video=0)]
    frames = np.stack([evaluation_pixels(images[index], 32) for index in (60, 65, 70, 75)])[None]
    backbone = tapjepa.load_backbone(fresh.checkpoint, 2, 2, precision="fp32", device="cpu")
    # Half a second at 5 fps is one slice ahead, as a quarter of a second is at 8 fps.
    errors = [
        np.abs(backbone(frames, [gap])[1][0].numpy() - clip.predictor).max() for gap in (0.25, 0.5)
    ]
    assert errors[0] < errors[1] / 5
    assert len(list((fresh.work / "tokens.zarr/validation/gap2").glob("c.*"))) == 6
    fresh.verify()


def test_an_action_before_a_late_picture_gets_the_prior(fresh):
    late = [time + Fraction(1, 2) for time in videos.steady(25, 3.5)]
    videos.write_video(fresh.video("P04_101"), late, extras=True)
    fresh.edit("video_info", "P04_101,4,", "P04_101,5,")
    cli(*fresh.extract())
    cli(*fresh.train())
    fresh.verify()
    results = fresh.submit()["results"]
    assert results["P04_101_1"] == results["P04_101_0"] != results["P04_101_2"]
