"""From a decoded frame to the pixels that the backbone sees (paper, section 2.1)."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps

PIXEL_MEAN = (0.485, 0.456, 0.406)
PIXEL_DEVIATION = (0.229, 0.224, 0.225)
MAGNITUDE = 0.7
FILL = (128, 128, 128)
BILINEAR = Image.Resampling.BILINEAR

Pixels = NDArray[np.uint8]
Box = tuple[int, int, int, int]
Operation = Callable[[Image.Image], Image.Image]


def evaluation_pixels(image: Image.Image, resolution: int) -> Pixels:
    """The centre crop after scaling the short side, computing only the pixels that are kept."""
    short = int(resolution * 256 / 224)
    edges = []
    for length in image.size:
        scaled = short * length // min(image.size)
        start = round((scaled - resolution) / 2)
        edges.append((start * length / scaled, (start + resolution) * length / scaled))
    (left, right), (top, bottom) = edges
    return np.asarray(image.resize((resolution, resolution), BILINEAR, (left, top, right, bottom)))


class Augmentation:
    """One random augmentation, which is applied alike to all the frames of a clip.

    The crop comes first, so that RandAugment works on a small image.
    """

    def __init__(self, rng: np.random.Generator, resolution: int, may_flip: bool = True) -> None:
        self.resolution = resolution
        self._crop_seed = rng.integers(2**63)
        self._boxes: dict[tuple[int, int], Box] = {}
        self.operations = _rand_augment(rng)
        # The number is drawn either way, so that the other parameters do not depend on the setting.
        self.flip = rng.random() < 0.5 and may_flip
        self.erased: tuple[Image.Image, Box] | None = None
        if rng.random() < 0.25:
            box = _random_box(rng, (resolution, resolution), (0.02, 1 / 3), 10 / 3)
            self.erased = _noise(rng, box), box

    def crop_box(self, size: tuple[int, int]) -> Box:
        """The part of a frame of this size that is kept."""
        if size not in self._boxes:
            rng = np.random.default_rng(self._crop_seed)
            self._boxes[size] = _random_box(rng, size, (0.08, 1.0), 4 / 3)
        return self._boxes[size]

    def __call__(self, image: Image.Image) -> Pixels:
        image = image.resize((self.resolution,) * 2, BILINEAR, self.crop_box(image.size))
        for operation in self.operations:
            image = operation(image)
        if self.flip:
            image = ImageOps.mirror(image)
        if self.erased:
            image.paste(*self.erased)
        return np.asarray(image)


def _noise(rng: np.random.Generator, box: Box) -> Image.Image:
    """Pixels that become unit normal noise once normalised, clipped to the range of uint8."""
    left, top, right, bottom = box
    normal = rng.standard_normal((bottom - top, right - left, 3))
    noise = 255 * (normal * PIXEL_DEVIATION + PIXEL_MEAN)
    return Image.fromarray(noise.clip(0, 255).astype(np.uint8))


def _random_box(
    rng: np.random.Generator, size: tuple[int, int], areas: tuple[float, float], widest: float
) -> Box:
    """A box with a uniform share of the area and a log-uniform aspect ratio."""
    width, height = size
    for _ in range(10):
        area = width * height * rng.uniform(*areas)
        ratio = widest ** rng.uniform(-1, 1)
        across, down = round(math.sqrt(area * ratio)), round(math.sqrt(area / ratio))
        if 0 < across <= width and 0 < down <= height:
            left, top = int(rng.integers(width - across + 1)), int(rng.integers(height - down + 1))
            return left, top, left + across, top + down
    across, down = min(width, int(height * widest)), min(height, int(width * widest))
    left, top = (width - across) // 2, (height - down) // 2
    return left, top, left + across, top + down


def _rand_augment(rng: np.random.Generator) -> list[Operation]:
    """Four operations at magnitude 7 of 10, each applied with probability one half."""
    chosen = []
    for _ in range(4):
        choices = _operations(MAGNITUDE * float(rng.choice([-1, 1])))
        operation = choices[rng.integers(len(choices))]
        if rng.random() < 0.5:
            chosen.append(operation)
    return chosen


def _operations(strength: float) -> list[Operation]:
    """RandAugment's operations. `strength` is from 0 to 1, signed where there is a direction."""
    enhancers = (
        ImageEnhance.Color,
        ImageEnhance.Contrast,
        ImageEnhance.Brightness,
        ImageEnhance.Sharpness,
    )
    return [
        ImageOps.autocontrast,
        ImageOps.equalize,
        ImageOps.invert,
        lambda image: image.rotate(30 * strength, BILINEAR, fillcolor=FILL),
        partial(ImageOps.posterize, bits=4 - int(4 * abs(strength))),
        partial(ImageOps.solarize, threshold=256 - int(256 * abs(strength))),
        *(partial(_enhance, enhancer, 1 + 0.9 * strength) for enhancer in enhancers),
        partial(_affine, (0.3 * strength, 0), (0, 0)),
        partial(_affine, (0, 0.3 * strength), (0, 0)),
        partial(_affine, (0, 0), (0.45 * strength, 0)),
        partial(_affine, (0, 0), (0, 0.45 * strength)),
    ]


def _enhance(enhancer: Callable[[Image.Image], Any], factor: float, image: Image.Image) -> Any:
    return enhancer(image).enhance(factor)


def _affine(shear: tuple[float, float], shift: tuple[float, float], image: Image.Image) -> Any:
    matrix = (1, shear[0], shift[0] * image.width, shear[1], 1, shift[1] * image.height)
    return image.transform(image.size, Image.Transform.AFFINE, matrix, BILINEAR, fillcolor=FILL)
