"""Frames from a pipe come as their bytes do, on the clock of the file readers."""

import io
import os
import threading
import tracemalloc
from contextlib import nullcontext
from fractions import Fraction
from itertools import islice

import av
import numpy as np
import pytest

from tapjepa.core.errors import VideoError
from tapjepa.extract.video.augment import evaluation_pixels
from tapjepa.extract.video.decoding.stream import stream_frames
from tapjepa.extract.video.sources.source import Source
from tests import videos
from tests.encodings import Encoding, Trickle, x264
from tests.videos import idle, number_in

INDEX_FIRST = {"movflags": "faststart"}
FRAGMENTS = {"movflags": "frag_every_frame+empty_moov"}


def number_of(frame):
    return number_in(evaluation_pixels(frame.image(), 112))


@pytest.mark.parametrize(
    ("suffix", "muxing", "frames_held"),
    [
        ("mkv", {}, 0),
        ("mp4", INDEX_FIRST, 0),
        ("mp4", FRAGMENTS, 0),
        ("avi", {}, 0),
        ("flv", {}, 0),
        ("ts", {}, 2),
    ],
)
def test_a_frame_is_given_once_its_bytes_have_come(tmp_path, suffix, muxing, frames_held):
    x264("bframes=0", suffix=suffix, muxing=muxing).write(path := tmp_path / f"v.{suffix}")
    with av.open(path) as container:
        starts = [packet.pos for packet in container.demux(video=0) if packet.size]
    pipe = Trickle(path.read_bytes(), most=4)
    for number, frame in enumerate(islice(stream_frames(pipe), 90)):
        assert (frame.seconds, number_of(frame)) == (Fraction(number, 25), number)
        # The first few frames may be needed to learn what the stream holds.
        assert pipe.sent <= starts[max(number + frames_held, 3 + 4 * frames_held) + 1] + 8
    assert number == 89


@pytest.mark.parametrize("named", [False, True], ids=["buffered", "named"])
def test_a_source_that_pauses_holds_back_no_frame(tmp_path, named):
    x264("bframes=0", suffix="mkv").write(path := tmp_path / "v.mkv")
    with av.open(path) as container:
        pause_at = [packet.pos for packet in container.demux(video=0)][20]
    os.mkfifo(fifo := tmp_path / "fifo")
    content, resume, waits = path.read_bytes(), threading.Event(), []

    def send():
        with fifo.open("wb", buffering=0) as pipe:
            pipe.write(content[:pause_at])
            waits.append(resume.wait(60))
            pipe.write(content[pause_at:])

    (sender := threading.Thread(target=send)).start()
    with nullcontext(fifo) if named else fifo.open("rb") as source:
        frames = stream_frames(source)
        numbers = list(map(number_of, islice(frames, 20)))
        resume.set()
        numbers += map(number_of, frames)
    sender.join()
    assert waits == [True]
    assert numbers == list(range(100))


@pytest.mark.parametrize("lead", [0, Fraction(2, 5), 2], ids=str)
@pytest.mark.parametrize("suffix", ["mp4", "mkv", "ts", "flv", "mpg"])
def test_a_pipe_has_the_clock_of_the_file_whenever_the_sound_starts(tmp_path, suffix, lead):
    muxing = INDEX_FIRST if suffix == "mp4" else {}
    encoding = x264("bframes=0", suffix=suffix, sound_lead=lead, muxing=muxing)
    encoding.write(path := tmp_path / f"v.{suffix}")
    timeline = Source("v", path, "video").open(idle).timeline
    seconds = [float(frame.seconds) for frame in stream_frames(Trickle(path.read_bytes()))]
    assert seconds == [timeline.seconds(frame) for frame in range(100)]
    assert seconds[0] == pytest.approx(lead, abs=0.03)


def test_a_stream_that_turns_up_late_does_no_harm(tmp_path):
    x264(suffix="ts").write(silent := tmp_path / "1.ts")
    x264(suffix="ts", sound_lead=0).write(with_sound := tmp_path / "2.ts")
    frames = stream_frames(Trickle(silent.read_bytes() + with_sound.read_bytes()))
    assert list(map(number_of, frames)) == [*range(100), *range(100)]


def test_an_mp4_with_its_index_at_the_end_needs_a_file(tmp_path):
    x264().write(path := tmp_path / "v.mp4")
    with pytest.raises(VideoError, match="index at the end, which cannot be read from a pipe"):
        next(stream_frames(Trickle(path.read_bytes())))
    assert list(map(number_of, stream_frames(io.BytesIO(path.read_bytes())))) == list(range(100))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"some words " * 500, "is not a video"),
        (b"#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\nother.ts\n", "is a playlist"),
        (b"ffconcat version 1.0\nfile other.ts\n", "is a playlist"),
    ],
    ids=["empty", "words", "playlist", "script"],
)
def test_a_stream_that_is_no_video_is_refused(content, message):
    with pytest.raises(VideoError, match=message):
        next(stream_frames(Trickle(content)))


def test_the_last_intact_frame_stands_in_for_damaged_ones(tmp_path):
    x264("bframes=0", muxing=INDEX_FIRST).write(path := tmp_path / "v.mp4")
    videos.damage_packet(path, 40)
    frames = list(stream_frames(Trickle(path.read_bytes())))
    for number in range(100):
        *_, shown = (frame for frame in frames if frame.seconds <= Fraction(number, 25))
        assert shown.is_stand_in == (40 <= number < 48)
        assert number_of(shown) == (39 if shown.is_stand_in else number)
        assert shown.image_seconds == Fraction(number_of(shown), 25)


def test_memory_is_flat(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (64, 96, 3), np.uint8)
    encoding = Encoding("mkv", "ffv1", slots=range(300), pixel_format="yuv444p")
    encoding.write(path := tmp_path / "v.mkv", lambda number: noise)
    frames = stream_frames(Trickle(path.read_bytes(), most=10**6))
    tracemalloc.start()
    try:
        sizes = [(frame.image(), tracemalloc.get_traced_memory()[0])[1] for frame in frames]
    finally:
        tracemalloc.stop()
    # The bytes of these frames would take 3 MB.
    assert sizes[250] - sizes[50] < 20_000
