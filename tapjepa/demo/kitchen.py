"""Drawing and encoding a toy kitchen, in which what precedes an action tells which it is.

Before each action a hand brings a tool to an object and moves in a way that belongs to the verb. In
some scenes steam hides the hand and the object, and only the errand that is under way tells what
comes next.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.stream import VideoStream
from PIL import Image, ImageDraw

from tapjepa.core.arrays import Ints
from tapjepa.core.system.files import replacing

SIZE = (228, 128)
FPS = 16
CUE_SECONDS, ACTION_SECONDS = 2.75, 0.5
SCENE_SECONDS = CUE_SECONDS + ACTION_SECONDS
STEAMY_SCENES = 0.35
"""The fraction of the scenes in which steam hides the cue."""

Point = tuple[float, float]
Colour = tuple[int, int, int]


class Verb(NamedTuple):
    """How the hand moves, and what it holds."""

    name: str
    path: Callable[[float], Point]
    """The hand's offset from the object, in object radii, at a phase in turns."""
    tool: str | None = None


class Noun(NamedTuple):
    """An object, drawn as a polygon that may have a smaller one inside."""

    name: str
    colour: Colour
    corners: int
    stretch: float = 1.0
    inner: Colour | None = None


def _wave(turns: float) -> float:
    return math.sin(2 * math.pi * turns)


VERBS = [
    Verb("take", lambda t: (1.5 - 0.9 * (t % 1), 1.3 - 0.7 * (t % 1))),
    Verb("wash", lambda t: (0.9 * _wave(1.5 * t), 0.6), "sponge"),
    Verb("cut", lambda t: (0.9, 0.7 * _wave(2 * t)), "knife"),
    Verb("stir", lambda t: (0.5 + 0.6 * _wave(t), 0.7 + 0.6 * _wave(t + 0.25)), "spoon"),
    Verb("pour", lambda t: (0.9 + 0.1 * _wave(t), -0.7), "bottle"),
    Verb("dry", lambda t: (0.7 * _wave(t), 0.5 + 0.4 * _wave(t)), "cloth"),
    Verb("shake", lambda t: (1.2 + 0.25 * _wave(3 * t), 0.25 * _wave(2.5 * t))),
    Verb("open", lambda t: (-1.1 - 0.7 * (t % 1), 0.2)),
]
NOUNS = [
    Noun("plate", (245, 245, 240), 32, 1.0, (120, 160, 215)),
    Noun("pan", (45, 45, 50), 32, 1.0, (95, 95, 100)),
    Noun("tomato", (215, 40, 35), 32, 0.95),
    Noun("cucumber", (45, 135, 55), 32, 0.4),
    Noun("cheese", (250, 205, 50), 3),
    Noun("box", (40, 80, 190), 4, 0.8, (225, 225, 235)),
    Noun("bread", (150, 95, 45), 6, 0.65, (230, 195, 140)),
    Noun("aubergine", (105, 40, 135), 32, 0.6),
    Noun("carrot", (245, 125, 20), 3, 0.45),
    Noun("jar", (30, 180, 180), 8, 1.0, (230, 80, 150)),
]
TOOLS: dict[str, tuple[Colour, float, float]] = {
    "sponge": ((150, 230, 60), 20, 16),
    "knife": ((205, 210, 220), 46, 7),
    "spoon": ((105, 60, 25), 38, 4),
    "bottle": ((20, 90, 60), 36, 17),
    "cloth": ((245, 150, 190), 30, 30),
}
"""Each tool's colour, length and thickness."""


@dataclass(frozen=True)
class Scene:
    """One action and the seconds before it."""

    verb: Verb
    noun: Noun
    backdrop: Image.Image
    centre: Point
    radius: float
    tilt: float
    pace: float
    skin: Colour
    is_steamy: bool

    def frame(self, seconds: float) -> Image.Image:
        """The picture at a time in the scene.

        Once the action starts, the object is carried away.
        """
        image = self.backdrop.copy()
        draw = ImageDraw.Draw(image)
        carried = 90 * max(0.0, seconds - CUE_SECONDS) / ACTION_SECONDS
        x, y = self.centre[0], self.centre[1] + carried
        _draw_noun(draw, self.noun, (x, y), self.radius, self.tilt)
        across, down = self.verb.path(self.pace * seconds)
        x, y = x + across * self.radius, y + down * self.radius
        if self.verb.tool:
            colour, length, thickness = TOOLS[self.verb.tool]
            draw.line([(x, y), (x - 0.8 * length, y - 0.6 * length)], colour, int(thickness))
        draw.line([(x, y), (x + 30, SIZE[1] + 20)], self.skin, 15)
        draw.circle((x, y), 10, self.skin)
        if self.is_steamy and seconds < CUE_SECONDS:
            for cloud in range(6):
                drift = 6 * _wave(0.3 * self.pace * seconds + cloud / 3)
                middle = (80 + 34 * (cloud % 3) + drift, 36 + 56 * (cloud // 3) + drift)
                draw.circle(middle, 46, (214 + 5 * cloud,) * 3)
        return image


def _draw_noun(
    draw: ImageDraw.ImageDraw, noun: Noun, centre: Point, radius: float, tilt: float
) -> None:
    first_corner = np.pi / 4 if noun.corners == 4 else 0
    angles = first_corner + np.linspace(0, 2 * np.pi, noun.corners, endpoint=False)
    outline = (np.cos(angles) + 1j * noun.stretch * np.sin(angles)) * np.exp(1j * tilt)
    for colour, size in ((noun.colour, 1.0), (noun.inner, 0.6)):
        if colour:
            points = complex(*centre) + outline * radius * size
            draw.polygon([(point.real, point.imag) for point in points], colour)


def _make_worktop(rng: np.random.Generator) -> Image.Image:
    """One kitchen's tiled worktop."""
    shade = rng.integers(135, 185) + rng.integers(-12, 13, 3)
    worktop = Image.new("RGB", SIZE, tuple(shade.tolist()))
    draw, tile, grout = ImageDraw.Draw(worktop), rng.integers(22, 40), tuple((shade - 22).tolist())
    for offset in range(int(rng.integers(tile)), SIZE[0], tile):
        draw.line([(offset, 0), (offset, SIZE[1])], grout)
        draw.line([(0, offset), (SIZE[0], offset)], grout)
    return worktop


def _make_scene(rng: np.random.Generator, worktop: Image.Image, verb: int, noun: int) -> Scene:
    """A scene with some clutter, and with its own place, size and pace."""
    backdrop = worktop.copy()
    for x in (rng.uniform(15, 60), rng.uniform(168, 213)):
        clutter, place = NOUNS[rng.integers(len(NOUNS))], (x, rng.uniform(15, 113))
        _draw_noun(ImageDraw.Draw(backdrop), clutter, place, 11, rng.uniform(0, np.pi))
    tone = rng.uniform(0.75, 1.0)
    return Scene(
        VERBS[verb],
        NOUNS[noun],
        backdrop,
        centre=(rng.uniform(102, 122), rng.uniform(52, 66)),
        radius=rng.uniform(25, 32),
        tilt=rng.uniform(-0.6, 0.6),
        pace=rng.uniform(0.85, 1.15),
        skin=(int(240 * tone), int(185 * tone), int(150 * tone)),
        is_steamy=rng.random() < STEAMY_SCENES,
    )


def kitchen_frames(video: str, labels: Ints) -> Iterator[Image.Image]:
    """A video's frames: a scene for each verb and noun [action, 2].

    Each participant has their own worktop.
    """
    worktop = _make_worktop(np.random.default_rng(list(video[:3].encode())))
    rng = np.random.default_rng(list(video.encode()))
    for verb, noun in labels:
        scene = _make_scene(rng, worktop, verb, noun)
        for frame in range(round(SCENE_SECONDS * FPS)):
            yield scene.frame(frame / FPS)


def write_video(
    path: Path, frames: Iterable[Image.Image], size: tuple[int, int] = SIZE, fps: int = FPS
) -> None:
    """Write these frames as an H.264 file."""
    with replacing(path) as file, av.open(file, "w", format="mp4") as container:
        options = {"preset": "ultrafast", "crf": "20", "g": str(2 * fps), "threads": "1"}
        stream = container.add_stream("libx264", fps, options)
        assert isinstance(stream, VideoStream)
        stream.codec_context.width, stream.codec_context.height = size
        for image in frames:
            frame = av.VideoFrame.from_ndarray(np.asarray(image), format="rgb24")
            container.mux(stream.encode(frame.reformat(format="yuv420p", threads=1)))
        container.mux(stream.encode(None))
