"""Long videos and JPEG frames for the benchmarks, made by looping a few seconds of real footage."""

import io
import tarfile
from itertools import cycle, islice
from pathlib import Path

import av

from benchmarks.harness import Setup
from tapjepa.extract.video.decoding.container import as_fraction

ACTION_EVERY_SECONDS = 4
"""EK-100 has 90,000 actions in 100 hours."""
JPEG_RATE, JPEG_SIZE = 60, (456, 256)


def looped_video(setup: Setup, seconds: int, height: int | None = None) -> Path:
    """H.264 with a keyframe every 30 frames, at the footage's own rate.

    At its own size it has 20 Mbit/s. A copy scaled to `height` has as many bits a pixel.
    """
    source = _footage(setup)
    folder = setup.scratch / "footage" / (f"{source.stem}-{height}p" if height else source.stem)
    unit, path = folder / "unit.mp4", folder / str(seconds) / "loop.mp4"
    path.parent.mkdir(parents=True, exist_ok=True)
    if not unit.exists():
        _encode(source, unit, height)
    with av.open(unit) as old, av.open(path, "w") as new:
        template = old.streams.video[0]
        stream, tick = new.add_stream_from_template(template), as_fraction(template.time_base)
        # The header's duration is rounded, which would make the rate uneven at each join.
        length = round(template.frames / as_fraction(template.guessed_rate) / tick)
        for repeat in range(int(seconds / (length * tick)) + 1):
            old.seek(0)
            for packet in old.demux(template):
                if packet.size:
                    packet.pts, packet.dts = (t + repeat * length for t in (packet.pts, packet.dts))
                    packet.stream = stream
                    new.mux(packet)
    return path


def looped_jpegs(setup: Setup, seconds: int) -> tuple[Path, Path]:
    """A folder and a tar of frames, with the size, rate and names of EK-100's."""
    source, jpegs = _footage(setup), []
    folder = setup.scratch / "footage" / source.stem / str(seconds) / "jpegs"
    folder.mkdir(parents=True, exist_ok=True)
    with av.open(source) as container:
        for frame in islice(container.decode(video=0), 300):
            frame.to_image().resize(JPEG_SIZE).save(jpeg := io.BytesIO(), "JPEG", quality=90)
            jpegs.append(jpeg.getvalue())
    for number, content in enumerate(islice(cycle(jpegs), seconds * JPEG_RATE), start=1):
        (folder / f"frame_{number:010}.jpg").write_bytes(content)
    with tarfile.open(tar := folder.with_suffix(".tar"), "w", format=tarfile.GNU_FORMAT) as archive:
        archive.add(folder, ".")
    return folder, tar


def _footage(setup: Setup) -> Path:
    return setup.video or setup.shared("data/ek100_1080p/P08_05_128.mp4")


def _encode(source: Path, path: Path, height: int | None) -> None:
    with av.open(source) as old, av.open(path, "w") as new:
        footage = old.streams.video[0]
        size = footage.codec_context.width, footage.codec_context.height
        scale = height / size[1] if height else 1
        options = {"preset": "veryfast", "g": "30", "b": str(round(20e6 * scale**2))}
        stream = new.add_stream("libx264", footage.average_rate, options)
        encoder = stream.codec_context
        encoder.width, encoder.height = (2 * round(length * scale / 2) for length in size)
        for index, frame in enumerate(islice(old.decode(footage), 300)):
            frame = frame.reformat(encoder.width, encoder.height, "yuv420p")
            frame.pts, frame.time_base, frame.pict_type = index, 1 / footage.average_rate, 0
            new.mux(stream.encode(frame))
        new.mux(stream.encode(None))


def action_starts(seconds: int) -> range:
    """When the actions of a looped video start."""
    return range(6, seconds + 1, ACTION_EVERY_SECONDS)
