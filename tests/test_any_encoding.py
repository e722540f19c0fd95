"""Whatever the encoding, every reader gives the frames of a plain decode.

`TAPJEPA_TEST_ENCODINGS=1000` draws more cases.
"""

import os
import random
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

from tapjepa.extract.video.augment import evaluation_pixels
from tapjepa.extract.video.clips import ClipSpec, cut_clips
from tapjepa.extract.video.decoding.stream import stream_frames
from tapjepa.extract.video.sources.source import Source
from tests.encodings import Trickle, drawn, plain_decode
from tests.videos import idle

CONTAINER_TICK = 0.0021
"""Two roundings to the coarsest time base, which is a millisecond. A frame lasts 16 or more."""


@pytest.mark.parametrize("seed", range(int(os.environ.get("TAPJEPA_TEST_ENCODINGS", 70))))
def test_every_reader_gives_the_frames_of_a_plain_decode(tmp_path, seed):
    encoding, rng = drawn(seed), random.Random(seed)
    path = tmp_path / f"v.{encoding.suffix}"
    times, pixels = plain_decode(path, encoding.write(path))
    source = Source("v", path, "video")
    source.require_whole(idle)

    for use_decord in (True, False):
        reader = source.open(idle, use_decord)
        seconds = [reader.timeline.seconds(frame) for frame in range(len(reader.timeline.ticks))]
        if encoding.kept[0] and encoding.suffix in ("avi", "wmv"):
            # These do not say when the pictures before the first keyframe would have been shown.
            times = [time - times[0] + seconds[0] for time in times]
        if encoding.suffix == "mpg":
            # FFmpeg's writer sometimes gives a picture the stamp of the next.
            lags = np.round(np.subtract(seconds, np.array(times, float)) * float(encoding.rate))
            assert set(lags) <= {0, 1}, encoding
            times = [time + int(lag) / encoding.rate for time, lag in zip(times, lags, strict=True)]
        assert seconds == pytest.approx(list(map(float, times)), abs=CONTAINER_TICK), encoding
        for count in (1, 2, len(times) // 3):
            frames = sorted(rng.sample(range(len(times)), min(count, len(times))))
            for frame, image in zip(frames, reader.read(frames), strict=True):
                assert np.array_equal(image, pixels[frame]), (encoding, frame)
        assert reader.timeline.usable.all()

    instants = [int((now + later) / 2 * 10**9) for now, later in pairwise(times)]
    seen = [frame for frame in range(len(instants)) if times[frame + 1] - times[frame] > 0.01]
    due = [sorted(rng.choices(seen, k=4)) for _ in range(3)]
    orders = [ClipSpec(row, [instants[frame] for frame in due[row]], 28) for row in range(3)]
    found = sorted(cut_clips(source, orders, True, idle), key=lambda clip: clip.key)
    for frames, clip in zip(due, found, strict=True):
        expected = [evaluation_pixels(Image.fromarray(pixels[frame]), 28) for frame in frames]
        assert np.array_equal(clip.pixels, expected), encoding
        assert clip.stand_in_frames == 0

    index_is_last = encoding.suffix in ("mp4", "mov", "3gp") and "movflags" not in encoding.muxing
    pipe = Trickle(path.read_bytes(), most=rng.choice([7, 100, 4096]))
    streamed = list(stream_frames(path if index_is_last else pipe))
    # MPEG-PS stamps few frames, and FFmpeg rounds the times between otherwise in a pipe.
    rounding = 0.0005 if encoding.suffix == "mpg" else 0
    piped = [*(frame.seconds for frame in streamed), streamed[-1].end_seconds]
    expected = [*seconds, reader.timeline.end_seconds]
    assert list(map(float, piped)) == pytest.approx(expected, abs=rounding, rel=0), encoding
    assert not any(frame.is_stand_in for frame in streamed)
    frame = rng.randrange(len(times))
    assert np.array_equal(streamed[frame].image(), pixels[frame]), encoding
