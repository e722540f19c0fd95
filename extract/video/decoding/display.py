"""From a decoded frame to the image that a player shows."""

import struct
from fractions import Fraction

from av.sidedata.sidedata import Type
from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter
from PIL import Image

from tapjepa.extract.video.decoding.hdr import HDR_CURVES, standard_range
from tapjepa.extract.video.timeline import require_frame_size


class Display:
    """Shows frames in standard-range RGB, with square pixels, mirrored and turned.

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
            image = Image.fromarray(standard_range(signal, frame.color_trc, frame.color_primaries))
        else:
            rgb = self._converter.reformat(frame, format="rgb24", threads=1)
            image = Image.fromarray(rgb.to_ndarray())
        if shown_width != frame.width:
            image = image.resize((max(1, shown_width), frame.height), Image.Resampling.BICUBIC)
        if _is_mirrored(frame):
            # Any mirroring is this one, followed by the rotation that FFmpeg reports.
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
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))
    return bool(a * d < b * c)
