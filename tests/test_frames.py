"""Readers give exactly the frames that the method asks for, and never a later one."""

import bisect
import itertools
import sys
from fractions import Fraction

import numpy as np
import pytest

from tapjepa.core.data.annotations import VideoInfo
from tapjepa.core.errors import VideoError
from tapjepa.extract.video import clips, decord_reader
from tapjepa.extract.video.decord_reader import DecordReader
from tapjepa.extract.video.sources import Source
from tests import videos
from tests.videos import number_in, steady, write_video

RATES = [Fraction(30000, 1001), Fraction(48000, 1001), 50, Fraction(60000, 1001), 90]
# 2.001 and 3.002 put the last instant exactly on a frame at the NTSC rates; 2.14 does at 50 fps.
STARTS = ["1", "1.3", "2.001", "2.14", "3.002", "3.1", "5.7", "5.9"]


def cut(source, starts=STARTS, use_decord=True, augmented=False):
    """Eight frames at 8 fps that end 1 s before each start."""
    orders = []
    for row, start in enumerate(starts):
        last_ns = int((Fraction(start) - 1) * 10**9)
        instants = [last_ns - k * 125_000_000 for k in range(7, -1, -1)]
        seed = np.random.SeedSequence(row) if augmented else None
        orders.append(clips.Order(row, instants, 112, seed))
    found = clips.cut_clips(source, orders, use_decord, lambda: None)
    return sorted(found, key=lambda clip: clip.key)


def due(times, start):
    """The rule, stated directly: the last frame at or before each instant, or else the first."""
    instants = [Fraction(start) - 1 - Fraction(k, 8) for k in range(7, -1, -1)]
    return [max(0, bisect.bisect_right(times, instant) - 1) for instant in instants]


def assert_exact(path, times, first=0, starts=STARTS, **options):
    for start, clip in zip(starts, cut(Source("v", path, "video"), starts, **options), strict=True):
        assert [number_in(frame) - first for frame in clip.pixels] == due(times, start)
        assert clip.frame_times == [float(times[frame]) for frame in due(times, start)]
        assert clip.stand_in_frames == 0


@pytest.mark.parametrize("use_decord", [True, False])
@pytest.mark.parametrize("fps", RATES, ids=str)
def test_every_native_rate(tmp_path, fps, use_decord):
    times = steady(fps, 5)
    assert_exact(write_video(tmp_path / "v.mp4", times), times, use_decord=use_decord)


@pytest.mark.parametrize(
    "options",
    [
        {"params": "open-gop=1:bframes=3:b-adapt=0:keyint=22:min-keyint=22"},
        {"codec": "libx265", "params": "log-level=none:pools=none"},
        {"rotation": 90},
        {"rotation": 180},
        {"rotation": -90},
        {"extras": True},
    ],
    ids=["open-gop", "hevc", "rotated-90", "rotated-180", "rotated-270", "sound-and-data"],
)
def test_awkward_encodings(tmp_path, options):
    times = steady(RATES[3], 5)
    path = write_video(tmp_path / "v.mp4", times, **options)
    assert_exact(path, times)
    # Alone, a clip is reached by a seek, which may land on any kind of frame.
    for start in np.arange(2.5, 3.0, 0.06).round(2):
        assert_exact(path, times, starts=[str(start)])


def test_variable_rate(tmp_path):
    steps = np.random.default_rng(0).choice([10, 20, 50, 170], 120)
    times = [Fraction(int(ms), 1000) for ms in itertools.accumulate(steps, initial=0)]
    assert_exact(write_video(tmp_path / "v.mp4", times), times)


def test_stream_copied_cut(tmp_path):
    whole = write_video(tmp_path / "whole.mp4", steady(50, 6))
    path = videos.copy_from(whole, tmp_path / "v.mp4", Fraction(12, 50))
    assert_exact(path, steady(50, 5.76), first=12)


def test_time_starts_with_the_picture_unless_the_sound_is_earlier(tmp_path):
    late = [time + Fraction(1, 2) for time in steady(50, 5)]
    assert_exact(write_video(tmp_path / "silent.mp4", late), steady(50, 5))
    assert_exact(write_video(tmp_path / "v.mp4", late, extras=True), late, starts=STARTS[2:])


def test_decord_reads_plain_files_with_pyavs_pixels(tmp_path, monkeypatch):
    pytest.importorskip("decord")
    source = Source("v", write_video(tmp_path / "v.mp4", steady(50, 5)), "video")
    monkeypatch.setattr(decord_reader, "BURST_BYTES", 100_000)
    reader, frames = source.open(lambda: None), [0, 1, 5, 23, 24, 25, 26, 27, 28, 29, 140, 249]
    assert isinstance(reader, DecordReader)
    assert np.array_equal(list(reader.read(frames)), list(reader.fallback.read(frames)))
    assert reader.trusted


def test_pyav_serves_when_decord_is_absent(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "decord", None)
    assert_exact(write_video(tmp_path / "v.mp4", steady(50, 5)), steady(50, 5))


def test_clips_that_overflow_memory_take_more_passes_and_stay_the_same(tmp_path, monkeypatch):
    source = Source("v", write_video(tmp_path / "v.mp4", steady(50, 6)), "video")
    together = cut(source, STARTS[2:], augmented=True)
    monkeypatch.setattr(clips, "OPEN_CLIP_BYTES", 1)
    for ours, theirs in zip(cut(source, STARTS[2:], augmented=True), together, strict=True):
        assert np.array_equal(ours.pixels, theirs.pixels)


@pytest.mark.parametrize("fps", RATES, ids=str)
def test_mp4_folder_and_tar_pick_the_same_instants(tmp_path, fps):
    video_id, rate = ("P01_101", 50) if fps == 50 else ("P01_01", 60)
    times, jpeg_times = steady(fps, 5), steady(rate, 5)
    shown = [bisect.bisect_right(times, time) - 1 for time in jpeg_times]
    info = VideoInfo(5.0, float(fps))
    folder = Source(video_id, videos.write_folder(tmp_path / "frames", shown), "folder", info)
    tar = Source(video_id, videos.write_tar(tmp_path / "frames.tar", shown), "tar", info)
    video = Source(video_id, write_video(tmp_path / "v.mp4", times), "video", info)
    for start, *kinds in zip(STARTS, cut(folder), cut(tar), cut(video), strict=True):
        from_folder, from_tar, from_video = ([number_in(f) for f in clip.pixels] for clip in kinds)
        assert from_folder == from_tar == [shown[frame] for frame in due(jpeg_times, start)]
        lag = np.subtract(from_video, from_tar) / float(fps)
        assert lag.min() >= 0
        assert lag.max() < 1 / rate + 1 / fps


def test_a_folder_with_an_id_of_ones_own_takes_its_rate_from_the_video_info(tmp_path):
    folder = videos.write_folder(tmp_path / "mine", range(60))
    (clip,) = cut(Source("mine", folder, "folder", VideoInfo(5.0, 12.0)), ["4.5"])
    assert [number_in(frame) for frame in clip.pixels] == due(steady(12, 5), "4.5")


def test_a_last_instant_past_the_end_is_an_error(tmp_path):
    source = Source("v", write_video(tmp_path / "v.mp4", steady(50, 2)), "video")
    with pytest.raises(VideoError, match=r"ends at 2\.000 s, before 2\.100 s"):
        cut(source, ["3.1"])


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
@pytest.mark.parametrize("part", [slice(None), slice(4, 9)], ids=["whole", "header"])
@pytest.mark.parametrize("frame", [96, 101, 104])
def test_an_earlier_frame_stands_in_for_an_undecodable_one(tmp_path, frame, part, codec):
    times, starts = steady(50, 5), [f"{start:.2f}" for start in np.arange(2.5, 4.6, 0.02)]
    params = "log-level=none:pools=none" if codec == "libx265" else ""
    path = write_video(tmp_path / "v.mp4", times, codec, params)
    videos.damage_packet(path, frame, part)
    found = cut(Source("v", path, "video"), starts)
    for start, clip in zip(starts, found, strict=True):
        shown, wanted = np.array([number_in(f) for f in clip.pixels]), np.array(due(times, start))
        assert clip.frame_times == [float(times[number]) for number in shown]
        assert (shown <= wanted).all()
        assert clip.stand_in_frames == (shown != wanted).sum()
        assert all(90 <= number < 120 for number in wanted[shown != wanted])
    assert any(clip.stand_in_frames for clip in found)
    for index in range(0, len(starts), 9):
        (alone,) = cut(Source("v", path, "video"), [starts[index]], use_decord=False)
        assert np.array_equal(alone.pixels, found[index].pixels)
