"""A copy of a video with its predictions drawn on it."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from pathlib import Path

import av
import numpy as np
from av.video.stream import VideoStream
from matplotlib.font_manager import findfont
from PIL import Image, ImageDraw, ImageFont

from tapjepa.core.system.files import replacing
from tapjepa.extract.footage import naming
from tapjepa.extract.video.decoding.stream import stream_frames
from tapjepa.inference.answers import ContinuousPrediction, Prediction
from tapjepa.inference.drawing.picture import ALERT, FONT, NAME_CHARACTERS
from tapjepa.inference.times import Times

TICK = Fraction(1, 90_000)
LINES_IN_A_PICTURE, SMALLEST_TEXT = 24, 9
CALM = "#14242b"


def write_overlay(
    video: Path, predictions: Sequence[Prediction], gap: float, times: Times | None, out: Path
) -> None:
    """Write a copy of a video with a caption for each prediction.

    Each frame shows the latest prediction that was made by then, until the next is overdue.
    """
    in_time = sorted(predictions, key=lambda one: one.at)
    cutoffs = [round(one.at - gap, 9) for one in in_time]
    first, last = (max(0, times.start - gap), times.stop + gap) if times else (0, math.inf)
    shown_for = max(2 * gap, times.every if times else 0)

    @lru_cache(maxsize=1)
    def caption(place: int, height: int) -> Image.Image:
        return _caption(in_time[place], max(SMALLEST_TEXT, height // LINES_IN_A_PICTURE))

    with naming(video), replacing(out) as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", options={"preset": "veryfast", "crf": "20"})
        assert isinstance(stream, VideoStream)
        stream.codec_context.time_base, latest_tick = TICK, -1
        for frame in stream_frames(video):
            seconds, tick = float(frame.seconds), round((frame.seconds - Fraction(first)) / TICK)
            if seconds > last:
                break
            if tick <= latest_tick:
                continue
            image = frame.image().copy()
            if latest_tick < 0:
                # H.264 needs even sides.
                stream.codec_context.width = image.width + image.width % 2
                stream.codec_context.height = image.height + image.height % 2
            place = bisect_right(cutoffs, seconds) - 1
            if place >= 0 and seconds - cutoffs[place] <= shown_for:
                image.paste(caption(place, image.height))
            drawn = av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")
            drawn.pts, drawn.time_base, latest_tick = tick, TICK, tick
            container.mux(stream.encode(drawn))
        container.mux(stream.encode(None))


def _caption(prediction: Prediction, size: int) -> Image.Image:
    """A few lines on a dark ground, which is red for an alert."""
    best = {
        name: f"{' '.join(first.name.split())[:NAME_CHARACTERS]} {first.probability:.0%}"
        for name, (first, *_) in prediction.guesses.items()
    }
    text, ground = f"If an action starts at {prediction.at:g} s:\n{best['action']}", CALM
    if isinstance(prediction, ContinuousPrediction):
        text = f"Now: {best['now']}\nNext: {best['next']}\n{prediction.when}"
        text, ground = (f"{text}\nALERT", ALERT) if prediction.alert else (text, CALM)
    font, margin = ImageFont.truetype(findfont(FONT), size), size // 3
    draw = ImageDraw.Draw(Image.new("RGB", (1, 1)))
    _, _, width, height = draw.multiline_textbbox((margin, margin), text, font, spacing=margin)
    image = Image.new("RGB", (int(width) + margin, int(height) + margin), ground)
    ImageDraw.Draw(image).multiline_text((margin, margin), text, "white", font, spacing=margin)
    return image
