"""Long 1080p videos for the benchmarks, made by looping a few seconds of real footage."""

from itertools import islice
from pathlib import Path

import av

from benchmarks.harness import Setup

ACTION_EVERY_SECONDS = 4
"""EK-100 has 90,000 actions in 100 hours."""


def looped_video(setup: Setup, seconds: int) -> Path:
    """H.264 at 20 Mbit/s with a keyframe every 30 frames, at the footage's own size and rate."""
    source = setup.video or setup.shared("data/ek100_1080p/P08_05_128.mp4")
    folder = setup.scratch / "footage" / source.stem
    unit, path = folder / "unit.mp4", folder / str(seconds) / "loop.mp4"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not unit.exists():
        _encode(source, unit)
    with av.open(unit) as old, av.open(path, "w") as new:
        template = old.streams.video[0]
        stream, length = new.add_stream_from_template(template), template.duration
        for repeat in range(int(seconds / (length * template.time_base)) + 1):
            old.seek(0)
            for packet in old.demux(template):
                if packet.size:
                    packet.pts, packet.dts = (t + repeat * length for t in (packet.pts, packet.dts))
                    packet.stream = stream
                    new.mux(packet)
    return path


def _encode(source: Path, path: Path) -> None:
    with av.open(source) as old, av.open(path, "w") as new:
        footage = old.streams.video[0]
        options = {"preset": "veryfast", "g": "30", "b": "20M"}
        stream = new.add_stream("libx264", footage.average_rate, options)
        stream.width, stream.height = footage.width, footage.height
        for index, frame in enumerate(islice(old.decode(footage), 300)):
            frame = frame.reformat(format="yuv420p")
            frame.pts, frame.time_base, frame.pict_type = index, 1 / footage.average_rate, 0
            new.mux(stream.encode(frame))
        new.mux(stream.encode(None))


def action_starts(seconds: int) -> range:
    return range(6, seconds + 1, ACTION_EVERY_SECONDS)
