"""CPU time of the input side, against other loaders and against decoding alone."""

import io
import os
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import av
import numpy as np
import torch
from PIL import Image

from benchmarks.footage import JPEG_RATE, action_starts, looped_jpegs, looped_video
from benchmarks.harness import Row, Setup
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.system.processes import reuse_freed_memory
from tapjepa.extract.video.augment import PIXEL_DEVIATION, PIXEL_MEAN, Augmentation
from tapjepa.extract.video.clips import Clip, ClipSpec, cut_clips
from tapjepa.extract.video.readers.packets import prove_seekable
from tapjepa.extract.video.readers.with_decord import DecordReader
from tapjepa.extract.video.sources.source import Source
from tapjepa.extract.video.workers import Task, run_tasks

SECONDS, FRAMES, FPS, RESOLUTION = 60, 32, 8, 384
REPEATS = 2

Orders = Sequence[ClipSpec[int]]


def make_orders(draws: int) -> list[ClipSpec[int]]:
    """That many training draws of each action, or with 0 its evaluation view."""
    orders: list[ClipSpec[int]] = []
    for start in action_starts(SECONDS):
        for draw in range(max(1, draws)):
            rng = np.random.default_rng([start, draw])
            gap = rng.uniform(0.25, 1.75) - rng.uniform(0, 0.25) if draws else 1
            last, step = round((start - gap) * SECOND_NS), SECOND_NS // FPS
            instants = range(last - (FRAMES - 1) * step, last + 1, step)
            seed = np.random.SeedSequence([start, draw, 1]) if draws else None
            orders.append(ClipSpec(len(orders), instants, RESOLUTION, seed))
    return orders


def frames_of(order: ClipSpec[int], rate: Fraction | float) -> list[int]:
    """The frames of an order, at a steady rate."""
    return [int(instant * rate / SECOND_NS) for instant in order.instants_ns]


def ours(source: Source, orders: Orders, use_decord: bool = False) -> None:
    """Through a worker process, with its start-up and the clips' transfer."""
    task = Task("loop", partial(cut_clips, source, orders, use_decord))
    assert sum(isinstance(clip, Clip) for clip in run_tasks([task], workers=1)) == len(orders)


def crop_in_bytes(images: list[Image.Image], augment: Augmentation) -> object:
    """With our own code."""
    return np.stack(list(map(augment, images)))


def crop_in_floats(images: list[Image.Image], augment: Augmentation) -> object:
    """Whole frames are normalised first."""
    frames = torch.from_numpy(np.stack(images)).float().div_(255)
    frames.sub_(torch.tensor(PIXEL_MEAN)).div_(torch.tensor(PIXEL_DEVIATION))
    left, top, right, bottom = augment.crop_box(images[0].size)
    region = frames[:, top:bottom, left:right].permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(region, augment.resolution, mode="bilinear")


def seeking_loader(path: Path, crop: Callable[..., object], orders: Orders) -> None:
    """decord seeks for each clip. Then the same operations as ours, but before the crop."""
    import decord

    torch.set_num_threads(1)
    for order in orders:
        video = decord.VideoReader(str(path), num_threads=1)
        frames = video.get_batch(frames_of(order, video.get_avg_fps()))
        del video
        augment = Augmentation(np.random.default_rng(order.augmentation_seed), RESOLUTION)
        operations, augment.operations = augment.operations, []
        images = list(map(Image.fromarray, frames.asnumpy()))
        for operation in operations:
            images = list(map(operation, images))
        crop(images, augment)


def decode_video(path: Path, skipping: bool, orders: Orders) -> None:
    """From the first window's keyframe to the last one's end, with no conversion to RGB."""
    packets = prove_seekable(path, lambda: None)
    assert packets
    frames = [
        frame for order in orders for frame in packets.timeline.pick(order.instants_ns).frames
    ]
    decoded = ~packets.disposable if skipping else np.ones_like(packets.disposable)
    decoded[packets.shown[frames]] = True
    decoded[: packets.entry_before(min(frames))] = False
    decoded[packets.shown[frames].max() + 1 :] = False
    with av.open(path) as container:
        container.streams.video[0].codec_context.thread_count = 1
        for is_decoded, packet in zip(decoded, container.demux(video=0), strict=False):
            if is_decoded:
                packet.decode()


def jpegs_of(path: Path, orders: Orders) -> Iterator[list[Image.Image]]:
    """Each order's frames, decoded. A tar is listed once."""
    if path.is_dir():
        contents = ([(path / name).read_bytes() for name in _names(order)] for order in orders)
    else:
        archive = tarfile.TarFile(path)
        members = {Path(member.name).name: member for member in archive}
        contents = (
            [archive.extractfile(members[name]).read() for name in _names(order)]  # type: ignore[union-attr]
            for order in orders
        )
    for clip in contents:
        images: list[Image.Image] = [Image.open(io.BytesIO(content)) for content in clip]
        for image in images:
            image.load()
        yield images


def _names(order: ClipSpec[int]) -> list[str]:
    return [f"frame_{frame + 1:010}.jpg" for frame in frames_of(order, JPEG_RATE)]


def decode_jpegs(path: Path, orders: Orders) -> None:
    """Reading and decoding, with no resizing."""
    for _ in jpegs_of(path, orders):
        pass


def plain_jpeg_loader(path: Path, orders: Orders) -> None:
    """Pillow resizes each whole frame, and crops its centre."""
    short = int(RESOLUTION * 256 / 224)
    for images in jpegs_of(path, orders):
        width = short * images[0].width // images[0].height
        left, top = round((width - RESOLUTION) / 2), round((short - RESOLUTION) / 2)
        box = left, top, left + RESOLUTION, top + RESOLUTION
        np.stack([i.resize((width, short), Image.Resampling.BILINEAR).crop(box) for i in images])


def cpu_seconds(run: Callable[[Orders], None], orders: Orders, repeats: int = REPEATS) -> float:
    """The least CPU time a clip of several runs, with that of child processes."""
    reuse_freed_memory()
    costs = []
    for _ in range(repeats):
        started = time.process_time() + sum(os.times()[2:4])
        run(orders)
        costs.append(time.process_time() + sum(os.times()[2:4]) - started)
    return min(costs) / len(orders)


def _row(source: str, draws: int, other: str, theirs: float, our_seconds: float) -> Row:
    return {
        "source": source,
        "views an action": f"{draws} augmented" if draws else "evaluation",
        "compared with": other,
        "theirs, CPU s a clip": round(theirs, 3),
        "ours, CPU s a clip": round(our_seconds, 3),
        "theirs / ours": round(theirs / our_seconds, 2),
    }


def against_seeking_loaders(setup: Setup) -> Iterator[Row]:
    """Training draws from 1080p."""
    path = looped_video(setup, SECONDS)
    crops = {"cropping in float32, as Meta's": crop_in_floats, "cropping in uint8": crop_in_bytes}
    for draws in (4, 1):
        orders = make_orders(draws)
        our_seconds = cpu_seconds(partial(ours, Source("loop", path, "video")), orders)
        # Its clips share no work, so a sample tells their cost. The step meets every draw.
        sample = orders[:: max(1, draws - 1)]
        for name, crop in crops.items():
            with get_context("spawn").Pool(1) as process:
                loader = partial(seeking_loader, path, crop)
                theirs = process.apply(cpu_seconds, (loader, sample, 1))
            yield _row("1080p", draws, f"a seeking loader, {name}", theirs, our_seconds)


def against_decoding_alone(setup: Setup) -> Iterator[Row]:
    """Evaluation views from 1080p."""
    path, orders = looped_video(setup, SECONDS), make_orders(0)
    our_seconds = cpu_seconds(partial(ours, Source("loop", path, "video")), orders)
    for name, skipping in {"every frame": False, "only the frames needed": True}.items():
        theirs = cpu_seconds(partial(decode_video, path, skipping), orders)
        yield _row("1080p", 0, f"decoding alone, {name}", theirs, our_seconds)


def from_jpegs(setup: Setup) -> Iterator[Row]:
    """Evaluation views from a tar and from a folder."""
    (folder, tar), orders = looped_jpegs(setup, SECONDS), make_orders(0)
    others = {"a plain loader": plain_jpeg_loader, "decoding alone": decode_jpegs}
    from_tar = Source("loop", tar, "tar", fps=JPEG_RATE)
    for source in from_tar, Source("loop", folder, "folder", fps=JPEG_RATE):
        our_seconds = cpu_seconds(partial(ours, source), orders)
        for name, other in others.items():
            theirs = cpu_seconds(partial(other, source.path), orders)
            yield _row(f"JPEG {source.kind}", 0, name, theirs, our_seconds)


def decord_beside_pyav(setup: Setup) -> Iterator[Row]:
    """Our reader with decord and without, on the copies that decord may read."""
    for height in (256, 720):
        source = Source("loop", looped_video(setup, SECONDS, height), "video")
        assert isinstance(source.open(lambda: None, use_decord=True), DecordReader)
        for draws in (0, 4):
            orders = make_orders(draws)
            decord = cpu_seconds(partial(ours, source, use_decord=True), orders)
            pyav = cpu_seconds(partial(ours, source), orders)
            yield _row(f"{height}p", draws, "ours with --decord", decord, pyav)


def measure(setup: Setup) -> list[Row]:
    """One row for each comparison."""
    parts = against_seeking_loaders, against_decoding_alone, from_jpegs, decord_beside_pyav
    return [row for part in parts for row in part(setup)]
