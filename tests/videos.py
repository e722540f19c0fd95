"""Videos whose frames show their own number, as a grid of black and white cells."""

import io
import tarfile
from fractions import Fraction

import av
import numpy as np
from PIL import Image

WIDTH, HEIGHT, CELL = 96, 64, 12
LEFT, TOP = 24, 8


def numbered(number, tint=0):
    pixels = np.full((HEIGHT, WIDTH, 3), (60 + tint % 140, 120, 200 - tint % 170), np.uint8)
    bits = (number >> np.arange(16) & 1).reshape(4, 4).astype(np.uint8)
    pixels[TOP : TOP + 48, LEFT : LEFT + 48] = 255 * bits.repeat(CELL, 0).repeat(CELL, 1)[..., None]
    return pixels


def number_in(crop):
    """For the evaluation view at 112 px, which doubles the frame's central 56 x 56 pixels."""
    centres = 2 * (4 + CELL // 2 + CELL * np.arange(4))
    bits = crop[np.ix_(centres, centres)].mean(axis=-1) > 127
    return int(bits.ravel() @ (1 << np.arange(16)))


def write_video(
    path, times, codec="libx264", params="", rotation=0, picture=numbered, extras=False
):
    """Frame i is shown at times[i], a fraction of seconds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    tick = Fraction(1, int(np.lcm.reduce([Fraction(t).denominator for t in times])))
    options = {"preset": "veryfast", "crf": "16", "threads": "1"}
    options[f"{codec[3:]}-params"] = f"keyint=24:min-keyint=24:scenecut=0:{params}".rstrip(":")
    with av.open(path, "w", format="mp4", options={"movflags": "faststart"}) as container:
        rate = 1 / Fraction(times[1] - times[0])
        stream = container.add_stream(codec, rate, options, time_base=tick)
        encoder = stream.codec_context
        encoder.height, encoder.width, _ = np.rot90(picture(0), -rotation // 90).shape
        if rotation:
            stream.set_display_rotation(rotation)
        if extras:
            # As in a GoPro file: sound, and a data stream, here of time codes.
            stream.metadata["timecode"] = "01:00:00:00"
            audio = container.add_stream("aac", 8000, layout="mono")
            silence = av.AudioFrame.from_ndarray(np.zeros((1, 40000), "f4"), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux(audio.encode(silence) + audio.encode(None))
        for number, time in enumerate(times):
            pixels = np.ascontiguousarray(np.rot90(picture(number), -rotation // 90))
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = int(time / tick), tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def idle():
    """A heartbeat that no one listens to."""


def steady(fps, seconds):
    return [index / Fraction(fps) for index in range(round(seconds * fps))]


def copy_from(source, path, start):
    """As `ffmpeg -ss START -i SOURCE -c copy PATH`: an edit list hides earlier packets."""
    with av.open(source) as old, av.open(path, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in old.demux(video=0):
            if packet.size:
                shift = int(start / packet.time_base)
                packet.pts, packet.dts, packet.stream = (
                    packet.pts - shift,
                    packet.dts - shift,
                    stream,
                )
                new.mux(packet)
    return path


def damage_packet(path, frame, part=slice(None), values=(1, 256)):
    """Overwrite part of the packet of one frame with noise."""
    with av.open(path) as container:
        packets = sorted((p.pts, p.pos, p.size) for p in container.demux(video=0) if p.size)
    _, position, size = packets[frame]
    content = np.fromfile(path, np.uint8)
    hit = content[position : position + size][part]
    hit[:] = np.random.default_rng(0).integers(*values, len(hit))
    content.tofile(path)


def jpegs(numbers):
    for index, number in enumerate(numbers, start=1):
        Image.fromarray(numbered(number)).save(jpeg := io.BytesIO(), "JPEG", quality=90)
        yield f"frame_{index:010}.jpg", jpeg.getvalue()


def write_folder(folder, numbers):
    folder.mkdir(parents=True)
    for name, content in jpegs(numbers):
        (folder / name).write_bytes(content)
    return folder


def write_tar(path, numbers, prefix="./"):
    path.parent.mkdir(parents=True, exist_ok=True)
    members = list(jpegs(numbers))
    with tarfile.open(path, "w") as archive:
        for index in np.random.default_rng(0).permutation(len(members)):
            name, content = members[index]
            member = tarfile.TarInfo(prefix + name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path
