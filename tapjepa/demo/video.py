"""Videos of the toy kitchen."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import av
import numpy as np
from av.video.stream import VideoStream
from PIL import Image

from tapjepa.core.arrays import Ints
from tapjepa.core.system.files import replacing
from tapjepa.demo.kitchen import ACTION_SECONDS, CUE_SECONDS, SIZE, make_counter, make_scene

FPS = 16
SCENE_SECONDS = CUE_SECONDS + ACTION_SECONDS


def kitchen_frames(video: str, labels: Ints) -> Iterator[Image.Image]:
    """One scene for each verb and noun [action, 2], on the participant's own worktop."""
    counter = make_counter(np.random.default_rng(list(video[:3].encode())))
    rng = np.random.default_rng(list(video.encode()))
    for verb, noun in labels:
        scene = make_scene(rng, counter, verb, noun)
        for frame in range(round(SCENE_SECONDS * FPS)):
            yield scene.frame(frame / FPS)


def write_video(
    path: Path, frames: Iterable[Image.Image], size: tuple[int, int] = SIZE, fps: int = FPS
) -> None:
    """An H.264 file of these frames."""
    with replacing(path) as file, av.open(file, "w", format="mp4") as container:
        options = {"preset": "ultrafast", "crf": "20", "g": str(2 * fps), "threads": "1"}
        stream = container.add_stream("libx264", fps, options)
        assert isinstance(stream, VideoStream)
        stream.width, stream.height = size
        for image in frames:
            frame = av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))
        container.mux(stream.encode(None))
