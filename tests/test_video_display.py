"""Frames look as they do in a player."""

from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest

from tapjepa.extract.video.decoding.display import Display
from tapjepa.extract.video.decoding.stream import stream_frames
from tapjepa.extract.video.sources.choice import choose_source
from tapjepa.extract.video.sources.source import Source
from tests.encodings import x264, x265
from tests.videos import idle, numbered

ONE, UNIT = 1 << 16, 1 << 30
# A display matrix takes the point (x, y) to (a x + c y, b x + d y), with y downwards.
MATRICES = {
    "mirrored": ((-1, 0, 0, 1), np.fliplr),
    "upside-down": ((1, 0, 0, -1), np.flipud),
    "transposed": ((0, 1, 1, 0), lambda pixels: pixels.swapaxes(0, 1)),
    "transverse": ((0, -1, -1, 0), lambda pixels: pixels[::-1, ::-1].swapaxes(0, 1)),
    "clockwise": ((0, 1, -1, 0), lambda pixels: np.rot90(pixels, -1)),
}


def shown_by_each_reader(path, frame):
    source = Source("v", path, "video")
    images = [next(source.open(idle, use_decord).read([frame])) for use_decord in (True, False)]
    images.append(list(stream_frames(path))[frame].image())
    return [np.array(image, int) for image in images]


def set_matrix(a, b, c, d):
    matrix = [a * ONE, b * ONE, 0, c * ONE, d * ONE, 0, 0, 0, UNIT]
    return lambda stream: stream.set_display_matrix(matrix)


@pytest.mark.parametrize("name", MATRICES)
def test_a_display_matrix_mirrors_and_turns(tmp_path, name):
    matrix, move = MATRICES[name]
    x264(slots=range(30), prepare=set_matrix(*matrix)).write(path := tmp_path / "v.mp4")
    for pixels in shown_by_each_reader(path, 27):
        # Any other of the eight positions is 15 or more away.
        assert np.abs(pixels - move(numbered(27))).mean() < 5


@pytest.mark.parametrize("suffix", ["mp4", "mkv", "avi", "ts"])
@pytest.mark.parametrize("shape", [Fraction(4, 3), Fraction(2, 3)], ids=str)
def test_pixels_are_made_square(tmp_path, suffix, shape):
    size, tags = (int(96 / shape), 64), {"sample_aspect_ratio": shape}
    x264(suffix=suffix, slots=range(8), size=size, tags=tags).write(
        path := tmp_path / f"v.{suffix}"
    )
    for pixels in shown_by_each_reader(path, 5):
        assert np.abs(pixels - numbered(5)).mean() < 6


def test_nearly_square_pixels_are_left_as_they_are(tmp_path):
    tags = {"sample_aspect_ratio": Fraction(512, 513)}
    x264(slots=range(3), size=(456, 256), tags=tags).write(path := tmp_path / "v.mp4")
    assert [pixels.shape for pixels in shown_by_each_reader(path, 2)] == [(256, 456, 3)] * 3


def test_pixels_are_made_square_before_the_picture_is_turned(tmp_path):
    tags, turn = {"sample_aspect_ratio": Fraction(2)}, set_matrix(0, 1, -1, 0)
    x264(slots=range(8), size=(48, 64), tags=tags, prepare=turn).write(path := tmp_path / "v.mp4")
    for pixels in shown_by_each_reader(path, 5):
        assert np.abs(pixels - np.rot90(numbered(5), -1)).mean() < 8


def test_the_shape_of_pixels_may_change_along_a_broadcast(tmp_path):
    parts = []
    for shape in Fraction(1), Fraction(3, 2):
        tags = {"sample_aspect_ratio": shape}
        x264(suffix="ts", slots=range(40), tags=tags).write(path := tmp_path / "v.ts")
        parts.append(path.read_bytes())
    path.write_bytes(b"".join(parts))
    assert [frame.image().width for frame in stream_frames(path)] == [96] * 40 + [144] * 40


def test_hdr_is_brought_into_the_standard_range():
    # HLG's black, a grey of 26 cd/m2 and diffuse white, by ITU-R BT.2408: 0, 38% and 75%.
    levels = np.repeat([16, 99, 180], 32).astype(np.uint8)
    planes = np.concatenate([np.tile(levels, (64, 1)), np.full((32, 96), 128, np.uint8)])
    frame = av.VideoFrame.from_ndarray(planes, format="yuv420p")
    frame.color_trc, frame.color_primaries, frame.colorspace = 18, 9, 9
    black, grey, white = np.array(Display().show(frame, Fraction(1)))[32, 16::32, 1]
    assert black < 20
    assert 100 < grey < 140
    assert white > 215


def shown_in_hdr(signals, curve):
    """Stripes of these RGB signals, coded in 10 bits with the matrix of ITU-R BT.2020."""
    red, green, blue = np.repeat(signals, 16, axis=0).T
    luma = 0.2627 * red + 0.678 * green + 0.0593 * blue
    planes = 64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
    frame = av.VideoFrame(len(luma), 16, "yuv444p10le")
    for plane, row in zip(frame.planes, planes, strict=True):
        np.frombuffer(plane, "<u2").reshape(16, -1)[:, : len(row)] = row.round()
    frame.color_trc, frame.color_primaries, frame.colorspace, frame.color_range = curve, 9, 9, 1
    return np.array(Display().show(frame, Fraction(1)), int)[8, 8::16]


@pytest.mark.parametrize(
    ("curve", "signals"),
    # Diffuse white and above. Those of PQ are 203, 400, 1,000 and 4,000 cd/m2.
    [(18, [0.75, 0.8, 0.85, 0.9, 1]), (16, [0.58, 0.653, 0.752, 0.903])],
    ids=["hlg", "pq"],
)
def test_hdr_highlights_stay_apart(curve, signals):
    greys = shown_in_hdr(np.transpose([signals] * 3), curve)[:, 1]
    assert greys[0] > 210
    assert np.diff(greys).min() >= 5


def test_hdr_colours_keep_their_hues():
    # BT.709's red, green and blue at 203 cd/m2, in the primaries of BT.2020 and then in PQ.
    wide = np.array([[0.6274, 0.0691, 0.0164], [0.3293, 0.9195, 0.088], [0.0433, 0.0114, 0.8956]])
    power = (wide * 203 / 10_000) ** 0.1593
    pixels = shown_in_hdr(((0.8359 + 18.8516 * power) / (1 + 18.6875 * power)) ** 78.8438, 16)
    assert np.diag(pixels).min() > 210
    assert pixels[~np.eye(3, dtype=bool)].max() < 40


@pytest.mark.parametrize(
    ("encoding", "is_hdr"),
    [
        (x264(), False),
        (x264(pixel_format="yuv420p10le", tags={"color_trc": 14, "color_primaries": 9}), False),
        (x264(tags={"color_trc": 16}), True),
        (x264(suffix="ts", tags={"color_trc": 18}), True),
        (x265("atc-sei=18", tags={"color_trc": 14, "color_primaries": 9}), True),
    ],
    ids=["plain", "wide colours", "pq", "hlg", "hlg as it is broadcast"],
)
def test_the_choice_of_a_source_says_whether_it_is_hdr(tmp_path, encoding, is_hdr):
    replace(encoding, slots=range(8)).write(path := tmp_path / f"v.{encoding.suffix}")
    (choice,) = choose_source([Source("v", path, "video")], None, True, idle)
    assert choice.is_hdr is is_hdr


@pytest.mark.parametrize("curve", [16, 18], ids=["pq", "hlg"])
def test_hdr_is_kept_from_decord(tmp_path, curve):
    x264(slots=range(8), tags={"color_trc": curve}).write(path := tmp_path / "v.mp4")
    source = Source("v", path, "video")
    assert type(source.open(idle, use_decord=True)) is type(source.open(idle))
