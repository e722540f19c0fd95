"""Videos in many containers, codecs and encoder settings, and what a plain decode of each shows."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import dropwhile

import av
import numpy as np

from tests.videos import numbered

CODECS = {
    "mp4": ["libx264"] * 6 + ["libx265", "libx265", "mpeg4", "libvpx-vp9"],
    "mov": ["libx264", "libx264", "libx265", "mjpeg"],
    "3gp": ["libx264", "mpeg4"],
    "mkv": ["libx264", "libx264", "libx265", "mpeg4", "mpeg2video", "ffv1"],
    "webm": ["libvpx", "libvpx-vp9"],
    "avi": ["libx264", "libx264", "mpeg4", "mpeg4", "mjpeg", "msmpeg4"],
    "ts": ["libx264", "libx264", "libx265", "mpeg2video"],
    "mpg": ["mpeg1video", "mpeg2video", "libx264"],
    "wmv": ["wmv2", "mpeg4"],
    "flv": ["libx264", "flv"],
}
RATES = [Fraction(24000, 1001), 25, Fraction(30000, 1001), 30, 50, Fraction(60000, 1001)]
QUIET_X265 = "log-level=none:pools=none:frame-threads=1"


@dataclass
class Encoding:
    """How to write a video. Frame n is shown at slots[n] / rate."""

    suffix: str = "mp4"
    codec: str = "libx264"
    options: dict = field(default_factory=dict)
    rate: Fraction = 25
    slots: range | list = range(100)
    size: tuple = (96, 64)
    pixel_format: str = "yuv420p"
    tags: dict = field(default_factory=dict)
    """Attributes of the encoder, such as `colorspace`."""
    resized_from: int | None = None
    """From this frame on, width and height change places."""
    kept: tuple = (0, None)
    """The packets that a cut keeps."""
    hidden_slots: int = 0
    """What an edit list hides."""
    last_slots: int = 1
    """For how long the last packet is shown."""
    muxing: dict = field(default_factory=dict)
    prepare: Callable = lambda stream: None
    """Called with the stream before anything is written."""
    sound_lead: Fraction | None = None
    """By how many seconds the sound starts before the picture."""

    def write(self, path, picture=numbered, edit=lambda packets: packets):
        """Write the file, and give the time of each of its packets in seconds."""
        tick, lead = 1 / Fraction(self.rate), int((self.sound_lead or 0) * self.rate)
        with av.open(path, "w", options=self.muxing) as container:
            stream = container.add_stream(self.codec, self.rate)
            self.prepare(stream)
            split = self.resized_from or len(self.slots)
            packets = self._encode(stream.codec_context, self.size, range(split), picture)
            if self.resized_from:
                second = av.CodecContext.create(self.codec, "w")
                rest = range(split, len(self.slots))
                packets += self._encode(second, self.size[::-1], rest, picture)
            shift = lead - self.hidden_slots - (packets[self.kept[0]].dts - packets[0].dts)
            packets = edit(packets[slice(*self.kept)])
            for packet in packets:
                packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                packet.stream, packet.time_base, packet.duration = stream, tick, 1
            packets[-1].duration = self.last_slots
            times = [packet.pts * tick for packet in packets]
            if self.sound_lead is not None:
                packets += _silence(
                    container, max(times) + tick, "mp2" if self.suffix == "mpg" else "aac"
                )
            container.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
        return times

    def _encode(self, encoder, size, numbers, picture):
        encoder.width, encoder.height = size
        encoder.pix_fmt, encoder.thread_count = self.pixel_format, 1
        encoder.time_base, encoder.framerate = 1 / Fraction(self.rate), Fraction(self.rate)
        encoder.options = dict(self.options)
        for name, value in self.tags.items():
            setattr(encoder, name, value)
        packets, converter = [], av.video.reformatter.VideoReformatter()
        for number in numbers:
            frame = av.VideoFrame.from_ndarray(picture(number), format="rgb24")
            frame = converter.reformat(frame, *size, self.pixel_format, threads=1)
            frame.pts = self.slots[number]
            packets += encoder.encode(frame)
        return packets + encoder.encode(None)


def _silence(container, seconds, codec):
    sound = container.add_stream(codec, 44100, layout="mono")
    samples = np.zeros((1, int(44100 * seconds)), "f4")
    frame = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
    frame.sample_rate, frame.pts = 44100, 0
    return [packet for packet in sound.encode(frame) + sound.encode(None) if packet.pts >= 0]


def x264(params="", **more):
    """An H.264 encoding with a keyframe every 24 frames, unless `params` say otherwise."""
    params = f"keyint=24:min-keyint=24:scenecut=0:{params}".rstrip(":")
    return Encoding(options={"preset": "veryfast", "crf": "16", "x264-params": params}, **more)


def x265(params="", **more):
    """The same in HEVC."""
    params = f"keyint=24:min-keyint=24:scenecut=0:{QUIET_X265}:{params}".rstrip(":")
    return Encoding(codec="libx265", options={"preset": "ultrafast", "x265-params": params}, **more)


def drawn(seed):
    """A random encoding."""
    rng = random.Random(seed)
    suffix = rng.choice([*CODECS, "mp4", "mp4", "mp4", "mp4", "mkv", "avi"])
    codec, count = rng.choice(CODECS[suffix]), rng.randint(30, 90)
    if codec == "libx264" and rng.random() < 0.25:
        count += 200
    # Around H.264's B-frames, FFmpeg's MPEG-PS writer gives pictures each other's stamps.
    options = _drawn_options(rng, codec, may_reorder=(suffix, codec) != ("mpg", "libx264"))
    encoding = Encoding(suffix, codec, options, rng.choice(RATES), range(count))
    encoding.size = rng.choice([(96, 64), (96, 64), (128, 72), (114, 64), (104, 66)])
    if codec == "mjpeg":
        encoding.pixel_format = "yuvj420p"
    if codec == "libx264":
        encoding.pixel_format = rng.choice(["yuv420p"] * 5 + ["yuvj420p", "yuv444p", "yuv420p10le"])
        encoding.tags = {"colorspace": rng.choice([1, 2, 2, 5, 6, 9])}
    has_display_times = suffix not in ("avi", "wmv", "mpg")
    if has_display_times and rng.random() < 0.2:
        encoding.slots = np.cumsum([0, *rng.choices([1, 1, 1, 2, 5], k=count - 1)]).tolist()
    elif codec in ("libx264", "libx265", "libvpx", "libvpx-vp9") and rng.random() < 0.2:
        encoding.resized_from = rng.randint(10, count - 10)
    cut = rng.choice(["none", "none", "none", "head", "tail", "edit list"])
    # These leave out what is needed to know a keyframe, or its time, after such a cut.
    may_lose_head = codec not in ("ffv1", "msmpeg4") and suffix != "mpg"
    if cut == "head" and may_lose_head and int(options["g"]) < count // 3:
        encoding.kept = rng.randint(1, 9), None
    elif cut == "tail" and has_display_times:
        encoding.kept = 0, -rng.randint(1, 9)
    elif cut == "edit list" and suffix in ("mp4", "mov"):
        encoding.hidden_slots = rng.randint(1, 20)
    elif suffix == "mp4" and rng.random() < 0.3:
        flags = ["frag_keyframe+empty_moov", "faststart", "faststart+negative_cts_offsets"]
        encoding.muxing = {"movflags": rng.choice(flags)}
    elif suffix in ("mp4", "mov") and rng.random() < 0.3:
        encoding.muxing = {"use_editlist": "0"}
    return encoding


def _drawn_options(rng, codec, may_reorder):
    distance, b_frames = rng.choice([1, 5, 8, 12, 24, 60, 250]), rng.choice([0, 1, 2, 3, 7])
    options, b_frames = {"g": str(distance)}, b_frames if may_reorder else 0
    shared = f"bframes={b_frames}:b-adapt={rng.randint(0, 1)}:ref={rng.randint(1, 6)}"
    shared += f":open-gop={int(rng.random() < 0.3)}:repeat-headers={int(rng.random() < 0.3)}"
    if codec == "libx264":
        params = f"{shared}:b-pyramid={rng.choice(['none', 'strict', 'normal'])}"
        params += f":slices={rng.choice([1, 1, 3])}:intra-refresh={int(rng.random() < 0.15)}"
        params = params.replace(":repeat-headers=0", "")
        return options | {"preset": "veryfast", "x264-params": params}
    if codec == "libx265":
        params = f"{shared}:b-pyramid={rng.randint(0, 1)}:radl={rng.randint(0, min(2, b_frames))}"
        params = params.replace(":repeat-headers=0", "") + f":rc-lookahead=10:{QUIET_X265}"
        return options | {"preset": "ultrafast", "x265-params": params}
    if codec.startswith("libvpx"):
        return options | {"deadline": "realtime", "cpu-used": "8"}
    if codec in ("mpeg4", "mpeg1video", "mpeg2video"):
        return options | {"bf": str(min(b_frames, 3, distance - 1))}
    return options


def plain_decode(path, packet_times):
    """Every frame's pixels, with the time that it was written for, from the first packet's."""
    frames, shown = [], []
    with av.open(path) as container:
        stream = container.streams.video[0]
        stream.codec_context.thread_count = 1
        packets = [packet for packet in container.demux(stream) if packet.size]
        # A demuxer may drop what precedes the first keyframe, so count from the end.
        for number, packet in enumerate(packets, len(packet_times) - len(packets)):
            packet.pts = number
            shown += [] if packet.is_discard else [packet_times[number]]
            try:
                frames += stream.decode(packet)
            except av.FFmpegError:
                assert not frames
        frames += stream.decode(None)
        if not packets[0].is_keyframe and stream.codec_context.name != "h264":
            # What precedes the first keyframe is drawn on grey. H.264's decoder holds it back.
            frames = list(dropwhile(lambda frame: not frame.key_frame, frames))
    converter = av.video.reformatter.VideoReformatter()
    pixels = [converter.reformat(f, format="rgb24", threads=1).to_ndarray() for f in frames]
    return [packet_times[frame.pts] - min(shown) for frame in frames], pixels


class Trickle:
    """A pipe that gives a few bytes at a time, and counts them."""

    def __init__(self, content, most=100):
        self.content, self.most, self.sent = content, most, 0

    def read(self, size=-1):
        chunk = self.content[self.sent : self.sent + min(size, self.most)]
        self.sent += len(chunk)
        return chunk
