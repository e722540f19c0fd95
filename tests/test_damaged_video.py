"""An undecodable packet costs only the frames that may depend on it."""

import numpy as np
import pytest

from tapjepa.core.errors import VideoError
from tapjepa.extract.video import clips
from tapjepa.extract.video.sources.source import Source
from tests import videos
from tests.cutting import SIX_SECONDS, cut, due
from tests.encodings import Encoding, x264, x265
from tests.videos import idle, number_in, steady, write_video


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


DAMAGEABLE = {
    "open-groups": x264("open-gop=1:b-adapt=0:keyint=22:min-keyint=22", slots=SIX_SECONDS),
    "closed-groups": x264("b-adapt=0", slots=SIX_SECONDS),
    "intra-refresh": x264("intra-refresh=1:bframes=0", slots=SIX_SECONDS),
    "mpeg4": Encoding("mp4", "mpeg4", {"g": "24"}, slots=SIX_SECONDS),
    "vp9": Encoding("mp4", "libvpx-vp9", {"g": "24", "deadline": "realtime"}, slots=SIX_SECONDS),
}


@pytest.mark.parametrize(
    ("name", "frame", "part", "lost"),
    [
        ("open-groups", 48, slice(None), range(45, 66)),
        ("open-groups", 48, slice(12, None), range(45, 66)),
        ("open-groups", 45, slice(7, None), [45]),
        ("closed-groups", 52, slice(12, None), range(49, 72)),
        ("intra-refresh", 50, slice(12, None), range(50, 96)),
        ("mpeg4", 48, slice(12, None), range(48, 72)),
        ("mpeg4", 49, slice(4, 9), range(49, 72)),
        ("vp9", 50, slice(None), range(50, 72)),
        ("vp9", 149, slice(None), [149]),
    ],
)
def test_damage_costs_only_what_may_depend_on_it(tmp_path, name, frame, part, lost):
    DAMAGEABLE[name].write(path := tmp_path / "v.mp4")
    videos.damage_packet(path, frame, part)
    orders = [clips.ClipSpec(n, [n * 40_000_000], 112) for n in range(40, 150)]
    for clip in clips.cut_clips(Source("v", path, "video"), orders, True, idle):
        assert number_in(clip.pixels[0]) == (lost[0] - 1 if clip.key in lost else clip.key)
        assert clip.stand_in_frames == (clip.key in lost)


def test_damage_does_not_reach_past_the_keyframe_of_an_open_group(tmp_path):
    x265("b-adapt=0:bframes=4").write(path := tmp_path / "v.mp4")
    videos.damage_packet(path, 0)
    (clip,) = cut(Source("v", path, "video"), ["2.9"])
    assert [number_in(frame) for frame in clip.pixels] == due(steady(25, 4), "2.9")


def test_a_damaged_first_keyframe_is_not_taken_for_a_late_picture(tmp_path):
    x264().write(path := tmp_path / "v.mp4")
    videos.damage_packet(path, 0)
    with pytest.raises(VideoError, match=r"no decodable frame up to 0\.500 s"):
        cut(Source("v", path, "video"), ["1.5"])


def test_a_video_with_many_faults_is_bad(tmp_path):
    Encoding("mov", "mjpeg", pixel_format="yuvj420p").write(path := tmp_path / "v.mov")
    for frame in range(10, 32, 2):
        videos.damage_packet(path, frame)
    with pytest.raises(VideoError, match="11 undecodable packets"):
        cut(Source("v", path, "video"), ["3"])
