"""Decoding with PyAV, which checks each frame's own time and so can read any video."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream
from PIL import Image

from tapjepa.core.errors import VideoError
from tapjepa.extract.video.packets import Packets, open_video
from tapjepa.extract.video.timeline import Beat, DamageFound


class PyavReader:
    def __init__(self, path: Path, packets: Packets, beat: Beat) -> None:
        self.path, self.packets, self.beat = path, packets, beat
        self.timeline = packets.timeline
        self._converter = VideoReformatter()
        self._spared = packets.disposable
        self._frame_pts = packets.pts[packets.shown]
        # A frame may refer to any frame decoded before it, the latest of which is shown at:
        references = np.where(packets.disposable, packets.pts.min(), packets.pts)
        self._refers_up_to = np.maximum.accumulate(references)[packets.shown]

    def read(self, frames: Sequence[int]) -> Iterator[Image.Image]:
        wanted = deque(frames)
        # Frames that are neither wanted nor referred to are never decoded.
        self._spared = self.packets.disposable.copy()
        self._spared[self.packets.shown[frames]] = False
        with open_video(self.path) as (container, stream):
            stream.codec_context.thread_count = 1
            if stream.codec_context.name == "hevc":
                # This decoder would hide an error, where H.264's flags the frame.
                stream.codec_context.options = {"err_detect": "explode"}
            while wanted:
                keyframe = self.packets.keyframe_before(wanted[0])
                for index, frame in self._sound_frames(container, stream, keyframe):
                    if index < wanted[0]:
                        continue
                    yield self._upright(frame)
                    wanted.popleft()
                    # Seek only where that skips packets.
                    reached = self.packets.shown[index]
                    if not wanted or self.packets.keyframe_before(wanted[0]) > reached + 8:
                        break
                else:
                    if self.packets.keyframe_before(wanted[0]) == keyframe:
                        raise self._damage(int(self.packets.shown[wanted[0]]))

    def _upright(self, frame: VideoFrame) -> Image.Image:
        pixels = self._converter.reformat(frame, format="rgb24", threads=1).to_ndarray()
        image = Image.fromarray(pixels)
        return image.rotate(frame.rotation, expand=True) if frame.rotation else image

    def _damage(self, packet: int) -> DamageFound:
        return self.timeline.mark_damaged(self.packets.dependants(packet))

    def _sound_frames(
        self, container: InputContainer, stream: VideoStream, keyframe: int
    ) -> Iterator[tuple[int, VideoFrame]]:
        """Consecutive frames, each held back until all that it may refer to has come out whole."""
        pts, decoded = self._frame_pts, self.timeline.usable & ~self._spared[self.packets.shown]
        expected = int(np.searchsorted(pts, self.packets.pts[keyframe]))
        held: deque[tuple[int, VideoFrame]] = deque()
        for frame in self._decode(container, stream, keyframe):
            while expected < len(pts) and not decoded[expected]:
                expected += 1
            if expected == len(pts) or frame.pts is None or frame.pts < pts[expected]:
                continue
            if frame.pts > pts[expected] or frame.is_corrupt:
                raise self._damage(int(self.packets.shown[expected]))
            held.append((expected, frame))
            expected += 1
            while held and self._refers_up_to[held[0][0]] <= frame.pts:
                yield held.popleft()
        yield from held

    def _decode(
        self, container: InputContainer, stream: VideoStream, keyframe: int
    ) -> Iterator[VideoFrame]:
        """Decode from a keyframe to the end of the file, or up to known damage."""
        damaged = set(self.packets.shown[~self.timeline.usable].tolist())
        packets = (p for p in self._demux_from(container, stream, keyframe) if p.size)
        for index, packet in enumerate(packets, keyframe):
            self.beat()
            if self._spared[index]:
                continue
            if index in damaged:
                # Frames shown before the keyframe may follow it. No later frame needs them.
                if self.packets.pts[index] < self.packets.pts[keyframe]:
                    continue
                break
            try:
                frames = stream.decode(packet)
            except av.FFmpegError:
                raise self._damage(index) from None
            yield from frames
        yield from stream.decode(None)

    def _demux_from(
        self, container: InputContainer, stream: VideoStream, keyframe: int
    ) -> Iterator["av.Packet[VideoStream]"]:
        """Some containers seek past their target, so aim ever earlier until the packet turns up."""
        target, second = int(self.packets.pts[keyframe]), round(1 / self.timeline.tick_seconds)
        for margin in (0, second, 30 * second):
            container.seek(target - margin, stream=stream)
            packets = container.demux(stream)
            for packet in packets:
                if packet.pts == target:
                    return chain([packet], packets)
                if packet.is_keyframe and (packet.pts or 0) > target:
                    break
        raise VideoError("does not allow seeking; convert it to MP4")
