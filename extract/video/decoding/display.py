"""The picture that a player shows for a decoded frame: square pixels, upright, and not HDR."""

import struct
from fractions import Fraction
from functools import cache
from typing import Any

import numpy as np
from av.sidedata.sidedata import Type
from av.video.frame import VideoFrame
from av.video.reformatter import ColorPrimaries, ColorTrc, VideoReformatter
from numpy.typing import NDArray
from PIL import Image

from tapjepa.extract.video.timeline import require_frame_size

Light = NDArray[np.float32]
"""Linear light, in which diffuse white is 1."""

HDR_CURVES = (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67)
WHITE_NITS, HLG_PEAK_NITS, PQ_PEAK_NITS = 203, 1000, 10_000
"""Diffuse white by ITU-R BT.2408, the reference display of HLG, and the most that PQ can say."""
KNEE = 0.35
"""Light up to this level is left as it is."""
LEVELS = 2**16
STRIP_PIXELS = 2**15
"""How many pixels are converted at a time, to keep the work in the processor's cache."""

BT2020_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
BT2020_TO_BT709 = [
    [1.6605, -0.5876, -0.0729],
    [-0.1246, 1.1329, -0.0083],
    [-0.0181, -0.1006, 1.1187],
]
P3_TO_BT709 = [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]]


class Display:
    """Turns frames into standard-range RGB images with square pixels, mirrored and rotated.

    It keeps FFmpeg's conversion tables from one frame to the next.
    """

    def __init__(self) -> None:
        self._converter = VideoReformatter()

    def show(self, frame: VideoFrame, pixel_shape: Fraction) -> Image.Image:
        """The image of a frame whose pixels are `pixel_shape` times as wide as they are high."""
        shown_width = round(frame.width * pixel_shape)
        require_frame_size(max(frame.width, shown_width), frame.height)
        if frame.color_trc in HDR_CURVES:
            signal = self._converter.reformat(frame, format="gbrp16le", threads=1).to_ndarray()
            image = Image.fromarray(_standard_range(signal, frame.color_trc, frame.color_primaries))
        else:
            rgb = self._converter.reformat(frame, format="rgb24", threads=1)
            image = Image.fromarray(rgb.to_ndarray())
        if shown_width != frame.width:
            image = image.resize((max(1, shown_width), frame.height), Image.Resampling.BICUBIC)
        if _is_mirrored(frame):
            # Any mirroring equals this flip, followed by the rotation that FFmpeg reports.
            image = image.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image


def is_shown_as_stored(frame: VideoFrame, pixel_shape: Fraction) -> bool:
    """Whether showing a frame takes nothing but the conversion to RGB."""
    is_moved = bool(frame.rotation) or _is_mirrored(frame)
    return pixel_shape == 1 and not is_moved and frame.color_trc not in HDR_CURVES


def _is_mirrored(frame: VideoFrame) -> bool:
    matrix = frame.side_data.get(Type.DISPLAYMATRIX)
    if matrix is None:
        return False
    # A mirror makes the determinant of the matrix negative.
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return bool(a * d < b * c)


def _standard_range(signal: NDArray[Any], curve: int, primaries: int) -> NDArray[np.uint8]:
    """BT.709 pixels [height, width, 3], from the 16-bit RGB of an HLG or PQ picture."""
    colours, to_bt709 = signal.reshape(-1, 3), _to_bt709(primaries)
    pixels = np.empty(colours.shape, np.uint8)
    for start in range(0, len(colours), STRIP_PIXELS):
        strip = slice(start, start + STRIP_PIXELS)
        light = _compressed(to_bt709 @ _displayed(colours[strip].T, curve))
        levels = (light.clip(0, 1) * (LEVELS - 1)).astype(np.uint16)
        pixels[strip] = _bt1886_table().take(levels).T
    return pixels.reshape(signal.shape)


def _to_bt709(primaries: int) -> NDArray[np.float32]:
    if primaries == ColorPrimaries.BT709:
        return np.eye(3, dtype=np.float32)
    is_p3 = primaries == ColorPrimaries.SMPTE432
    return np.array(P3_TO_BT709 if is_p3 else BT2020_TO_BT709, np.float32)


def _displayed(signal: NDArray[Any], curve: int) -> Light:
    """The light [3, pixels] that a reference display gives, by ITU-R BT.2100."""
    if curve == ColorTrc.SMPTE2084:
        return np.asarray(_pq_table().take(signal))
    scene = _hlg_table().take(signal)
    gain = HLG_PEAK_NITS / WHITE_NITS * (BT2020_LUMINANCE @ scene) ** 0.2
    return np.asarray(scene * gain, np.float32)


def _compressed(light: Light) -> Light:
    """A Möbius curve, which leaves the knee with a slope of 1 and takes PQ's peak to 1.

    It is applied to a pixel's brightest channel, and the other channels are scaled alike, so that
    hues stay.
    """
    bend = 1 / (1 - KNEE) - 1 / (PQ_PEAK_NITS / WHITE_NITS - KNEE)
    excess = np.maximum(light.max(axis=0) - KNEE, 0)
    compressed: Light = light * ((KNEE + excess / (1 + bend * excess)) / (KNEE + excess))
    return compressed


@cache
def _pq_table() -> Light:
    power = np.linspace(0, 1, LEVELS) ** (32 / 2523)
    ratio = np.maximum(power - 107 / 128, 0) / (2413 / 128 - 2392 / 128 * power)
    return np.asarray(ratio ** (8192 / 1305) * PQ_PEAK_NITS / WHITE_NITS, np.float32)


@cache
def _hlg_table() -> Light:
    signal = np.linspace(0, 1, LEVELS)
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    return np.where(signal <= 0.5, signal**2 / 3, bright).astype(np.float32)


@cache
def _bt1886_table() -> NDArray[np.uint8]:
    return np.round(255 * np.linspace(0, 1, LEVELS) ** (1 / 2.4)).astype(np.uint8)
