"""Files from other tools, which version 0.1.0 misread. They are not ours to ship."""

import numpy as np
import pytest

from tapjepa.core.data.annotations import VideoInfo
from tapjepa.extract.video.clips import ClipSpec, cut_clips
from tapjepa.extract.video.sources.source import Source
from tests.videos import idle

AT_6_SECONDS = [103, 106, 109, 112, 115, 118, 121, 125]
AT_3_31_SECONDS = [35, 39, 42, 45, 48, 51, 54, 57]


def view(shared, name, start_seconds):
    """Eight frames at 168 px, which doubles the centre of a picture that is 96 high."""
    last_ns = round((start_seconds - 1) * 10**9)
    order = ClipSpec(0, range(last_ns - 875_000_000, last_ns + 1, 125_000_000), 168)
    source = Source("v", shared / "cases" / name, "video")
    source.require_whole(idle)
    (clip,) = cut_clips(source, [order], True, idle)
    assert clip.stand_in_frames == 0
    return clip


@pytest.mark.parametrize(
    ("name", "start_seconds", "frames"),
    [
        ("intra_refresh_1280.mp4", 6, AT_6_SECONDS),
        ("intra_refresh_320.mp4", 6, AT_6_SECONDS),
        ("b_frames_packed.avi", 3.31, AT_3_31_SECONDS),
        ("b_frames_h264.avi", 3.31, AT_3_31_SECONDS),
        ("repeated_time.webm", 3.31, AT_3_31_SECONDS),
        ("plain.mpg", 3.31, AT_3_31_SECONDS),
        ("plain.wmv", 3.31, AT_3_31_SECONDS),
        ("plain.flv", 3.31, AT_3_31_SECONDS),
    ],
)
def test_frames_that_spell_their_numbers(shared, name, start_seconds, frames):
    clip = view(shared, name, start_seconds)
    bars = clip.pixels[:, 84, 28:148:16, 1] > 127
    assert (bars @ (1 << np.arange(8))).tolist() == frames
    assert clip.frame_times == [frame / 25 for frame in frames]


@pytest.mark.parametrize(("name", "start"), [("turns_portrait.mp4", 4.5), ("wide_pixels.mp4", 3)])
def test_a_square_stays_a_square(shared, name, start):
    for frame in view(shared, name, start).pixels:
        bright = frame[..., 1] > 127
        across, down = bright.any(axis=0).sum(), bright.any(axis=1).sum()
        assert across > 40
        assert abs(across - down) <= 2


def test_a_mirrored_video_has_its_bright_corner_top_right(shared):
    corners = view(shared, "mirrored.mp4", 3).pixels[-1, 20::128, 20::128, 1]
    assert (corners > 127).tolist() == [[False, True], [False, False]]


@pytest.mark.parametrize("name", ["white_hlg.mov", "white_pq.mov"])
def test_diffuse_white_in_hdr_is_white(shared, name):
    assert view(shared, name, 2.5).pixels.min() > 215


def test_hlg_highlights_stay_apart(shared):
    (image,) = Source("v", shared / "cases/hlg_steps.mp4", "video").open(idle).read([0])
    by_ffmpegs_mobius_curve = [216, 226, 234, 241, 250]
    assert np.array(image)[32, 56::16, 1] == pytest.approx(by_ffmpegs_mobius_curve, abs=3)


def test_two_joined_recordings_are_whole(shared):
    Source("v", shared / "cases/joined.ts", "video", VideoInfo(10.0, 10.0)).require_whole(idle)
