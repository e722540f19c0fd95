"""Readers give exactly the frames that the method asks for, and never a later one."""

import bisect
import itertools
import sys
from fractions import Fraction

import av
import numpy as np
import pytest

from tapjepa.core.data.annotations import VideoInfo
from tapjepa.core.errors import VideoError
from tapjepa.extract.video import clips
from tapjepa.extract.video.augment import evaluation_pixels
from tapjepa.extract.video.readers import with_decord
from tapjepa.extract.video.readers.plain import PlainReader
from tapjepa.extract.video.readers.seeking import SeekingReader
from tapjepa.extract.video.readers.with_decord import DecordReader
from tapjepa.extract.video.sources.source import Source
from tests import videos
from tests.cutting import SIX_SECONDS, STARTS, cut, due
from tests.encodings import Encoding, x264, x265
from tests.toys import cli
from tests.videos import idle, number_in, steady, write_video

RATES = [Fraction(30000, 1001), Fraction(48000, 1001), 50, Fraction(60000, 1001), 90]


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


@pytest.mark.parametrize(
    ("suffix", "lead", "first_frame_ns"),
    [("mp4", Fraction(1, 2), 500_000_000), ("ts", Fraction(16, 30), 533_333_334)],
)
def test_a_view_that_ends_before_the_first_picture_has_no_frame(
    tmp_path, suffix, lead, first_frame_ns
):
    x264(suffix=suffix, rate=30, sound_lead=lead).write(path := tmp_path / f"v.{suffix}")
    starts = [
        "1.2",
        *(1 + Fraction(first_frame_ns + ns, 10**9) for ns in (-1, 0)),
        2 + lead + Fraction(1, 100),
    ]
    early, just_before, just_then, later = cut(Source("v", path, "video"), starts)
    assert (early, just_before) == (clips.NoFrame(0, first_frame_ns), (1, first_frame_ns))
    assert just_then.frame_times == [float(lead)] * 8
    assert [number_in(frame) for frame in later.pixels] == [4, 7, 11, 15, 19, 22, 26, 30]


UNUSUAL = {
    "intra-refresh-mp4": x264("intra-refresh=1:bframes=0", size=(1280, 64), slots=SIX_SECONDS),
    "intra-refresh-mkv": x264("intra-refresh=1:bframes=0", suffix="mkv", slots=SIX_SECONDS),
    "b-frames-h264-avi": x264("bframes=3:b-adapt=0", suffix="avi", slots=SIX_SECONDS),
    "b-frames-mpeg4-avi": Encoding("avi", "mpeg4", {"bf": "2"}, slots=SIX_SECONDS),
    "mpg": Encoding("mpg", "mpeg2video", slots=SIX_SECONDS),
    "wmv": Encoding("wmv", "wmv2", slots=SIX_SECONDS),
    "flv": x264(suffix="flv", slots=SIX_SECONDS),
    "MTS": x264(suffix="MTS", slots=SIX_SECONDS),
    "3gp": x264(suffix="3gp", slots=SIX_SECONDS),
    "av1": Encoding("mkv", "libsvtav1", {"preset": "12"}, slots=SIX_SECONDS),
}


@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_streams_give_their_frames_with_no_stand_in(tmp_path, name):
    encoding = UNUSUAL[name]
    margin = (encoding.size[0] - videos.WIDTH) // 2
    encoding.write(
        path := tmp_path / f"v.{encoding.suffix}",
        lambda number: np.pad(videos.numbered(number), ((0, 0), (margin, margin), (0, 0))),
    )
    assert_exact(path, steady(25, 6))


@pytest.mark.parametrize("b_frames", [0, 2])
def test_frames_that_an_avi_drops_bring_no_later_frame_forward(tmp_path, b_frames):
    slots = [*range(60), *range(80, 150)]
    Encoding("avi", "mpeg4", {"bf": str(b_frames)}, slots=slots).write(path := tmp_path / "v.avi")
    assert_exact(path, [Fraction(slot, 25) for slot in slots])


def test_frames_dropped_after_an_avis_first_bring_no_later_frame_forward(tmp_path):
    def pause_after_the_first(packets):
        for packet in packets[1:]:
            packet.pts, packet.dts = packet.pts + 9, packet.dts + 9
        return packets

    encoding = Encoding("avi", "mpeg4", {"bf": "2"}, slots=SIX_SECONDS)
    encoding.write(path := tmp_path / "v.avi", edit=pause_after_the_first)
    assert_exact(path, [0, *steady(25, 7)[10:]])


@pytest.mark.parametrize("encoding", [x264, x265])
def test_an_mp4_with_the_false_times_of_an_avi_is_played_in_order(tmp_path, encoding):
    def in_decoding_order(packets):
        for number, packet in enumerate(packets):
            packet.pts = packet.dts = number
        return packets

    path = tmp_path / "v.mp4"
    encoding("bframes=3:b-adapt=0:open-gop=0", slots=SIX_SECONDS).write(
        path, edit=in_decoding_order
    )
    assert_exact(path, steady(25, 6))


def test_of_two_frames_with_one_time_the_later_is_shown(tmp_path):
    def repeat(packets):
        packets[50].pts = packets[50].dts = 49
        return packets

    path = tmp_path / "v.webm"
    Encoding("webm", "libvpx", {"deadline": "realtime"}, slots=SIX_SECONDS).write(path, edit=repeat)
    times = steady(25, 6)
    times[50] = times[49]
    assert_exact(path, times, starts=[*STARTS, "2.97"])


def test_recordings_joined_end_to_end_play_one_after_the_other(tmp_path):
    x264(suffix="ts", slots=range(75)).write(first := tmp_path / "1.ts")
    x264(suffix="ts", slots=range(75)).write(
        second := tmp_path / "2.ts", lambda n: videos.numbered(75 + n)
    )
    (path := tmp_path / "v.ts").write_bytes(first.read_bytes() + second.read_bytes())
    assert_exact(path, steady(25, 6))


def test_a_size_that_is_announced_only_once_holds_after_a_seek(tmp_path):
    def announce_once(packets):
        for packet in [packet for packet in packets[31:] if packet.is_keyframe]:
            bare = av.Packet(bytes(packet)[bytes(packet).index(b"\0\0\1\x65") :])
            bare.pts, bare.dts, bare.is_keyframe = packet.pts, packet.dts, True
            packets[packets.index(packet)] = bare
        return packets

    x264(resized_from=30).write(path := tmp_path / "v.mp4", edit=announce_once)
    (image,) = Source("v", path, "video").open(idle).read([90])
    assert image.size == (64, 96)
    assert number_in(evaluation_pixels(image.resize((96, 64)), 112)) == 90


@pytest.mark.parametrize(
    ("encoding", "reader"),
    [
        (x264(), SeekingReader),
        (x264(suffix="mkv"), SeekingReader),
        (x265(), SeekingReader),
        (x264(hidden_slots=5), SeekingReader),
        (x264("open-gop=1:b-adapt=0:keyint=22:min-keyint=22"), PlainReader),
        (x264("interlaced=1"), PlainReader),
    ],
    ids=["mp4", "mkv", "hevc", "edit-list", "open-groups", "interlaced"],
)
def test_only_proved_streams_are_read_by_seeking(tmp_path, encoding, reader):
    encoding.write(path := tmp_path / f"v.{encoding.suffix}")
    assert type(Source("v", path, "video").open(idle, use_decord=False)) is reader


def test_a_seek_passes_over_the_packets_between_clips(tmp_path):
    x264(slots=range(500)).write(path := tmp_path / "v.mp4")
    packets = []
    reader = Source("v", path, "video").open(lambda: packets.append(1), use_decord=False)
    packets.clear()
    assert [number_in(evaluation_pixels(image, 112)) for image in reader.read([9, 490])] == [9, 490]
    assert len(packets) < 100


def test_a_plain_reader_stops_soon_after_the_last_instant(tmp_path):
    x264(suffix="avi", slots=range(500)).write(path := tmp_path / "v.avi")
    packets = []
    order = clips.ClipSpec(0, [10**9], 112)
    (clip,) = clips.cut_clips(Source("v", path, "video"), [order], True, lambda: packets.append(1))
    assert number_in(clip.pixels[0]) == 25
    assert len(packets) < 100


def test_decord_reads_plain_files_with_pyavs_pixels(tmp_path, monkeypatch):
    pytest.importorskip("decord")
    source = Source("v", write_video(tmp_path / "v.mp4", steady(50, 5)), "video")
    monkeypatch.setattr(with_decord, "BURST_BYTES", 100_000)
    reader = source.open(idle, use_decord=True)
    frames = [0, 1, 5, 23, 24, 25, 26, 27, 28, 29, 140, 249]
    assert isinstance(reader, DecordReader)
    assert np.array_equal(list(reader.read(frames)), list(reader.fallback.read(frames)))
    assert reader.trusted


@pytest.mark.parametrize(
    "options",
    [{"slots": [n + 4 * (n // 7) for n in range(60)]}, {"muxing": {"use_editlist": "0"}}],
    ids=["variable-rate", "no-edit-list"],
)
def test_b_frames_that_decord_would_seek_past_are_kept_from_it(tmp_path, options):
    x264("bframes=3:b-adapt=0:keyint=5:min-keyint=5", **options).write(path := tmp_path / "v.mp4")
    frames = list(range(0, 60, 3))
    images = Source("v", path, "video").open(idle, use_decord=True).read(frames)
    assert [number_in(evaluation_pixels(image, 112)) for image in images] == frames


@pytest.mark.parametrize("flags", [[], ["--decord"]])
def test_extract_uses_decord_only_on_request_and_stores_the_same_bytes(
    extracted, fresh, monkeypatch, flags
):
    pytest.importorskip("decord")
    readers, read = [], DecordReader.read
    monkeypatch.setattr(
        DecordReader, "read", lambda *given: readers.append(given[0]) or read(*given)
    )
    cli(*fresh.extract(), *flags)
    assert any(reader.trusted for reader in readers) == bool(flags)
    assert fresh.chunks() == extracted.chunks()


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
