"""CPU time of the input side from 1080p, against seeking with decord and augmenting full frames."""

import os
import time
from collections.abc import Callable
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.footage import action_starts, looped_video
from benchmarks.harness import Row, Setup
from tapjepa.core.data.windows import SECOND_NS, View, clip_rng, gap_ns, instants_ns
from tapjepa.core.recipe import Recipe
from tapjepa.extract.orders import Clip, cut_clips
from tapjepa.extract.video.augment import PIXEL_DEVIATION, PIXEL_MEAN, Augmentation
from tapjepa.extract.video.sources import Source
from tapjepa.extract.video.workers import Task, run_tasks

SECONDS, DRAWS, BASELINE_EVERY = 60, 4, 3


def our_seconds(path: Path, views: list[View]) -> float:
    """Through a worker process, with its start-up and the clips' transfer."""
    started = sum(os.times()[:4])
    task = Task("loop", partial(cut_clips, Source("loop", path, "video"), views, Recipe(), True))
    count = sum(isinstance(clip, Clip) for clip in run_tasks([task], workers=1))
    return (sum(os.times()[:4]) - started) / count


def crop_in_bytes(images: list[Image.Image], augment: Augmentation) -> object:
    return np.stack(list(map(augment, images)))


def crop_in_floats(images: list[Image.Image], augment: Augmentation) -> object:
    """Whole frames are normalised first."""
    frames = torch.from_numpy(np.stack(images)).float().div_(255)
    frames.sub_(torch.tensor(PIXEL_MEAN)).div_(torch.tensor(PIXEL_DEVIATION))
    left, top, right, bottom = augment.crop_box(images[0].size)
    region = frames[:, top:bottom, left:right].permute(0, 3, 1, 2)
    return torch.nn.functional.interpolate(region, augment.resolution, mode="bilinear")


def baseline_seconds(path: Path, views: list[View], crop: Callable[..., object]) -> float:
    """The same operations with the same parameters as ours, but before the crop."""
    import decord

    torch.set_num_threads(1)
    started = time.process_time()
    for view in views:
        video = decord.VideoReader(str(path), num_threads=1)
        instants = instants_ns(view.start_ns - gap_ns(0, view.narration_id, view.draw), 32)
        frames = video.get_batch([int(ns / SECOND_NS * video.get_avg_fps()) for ns in instants])
        del video
        augment = Augmentation(clip_rng(0, view.narration_id, view.draw).spawn(1)[0], 384)
        operations, augment.operations = augment.operations, []
        images = list(map(Image.fromarray, frames.asnumpy()))
        for operation in operations:
            images = list(map(operation, images))
        crop(images, augment)
    return (time.process_time() - started) / len(views)


def measure(setup: Setup) -> list[Row]:
    path = looped_video(setup, SECONDS)
    views = [
        View("train", 0, draw, f"action{start}", "loop", start * SECOND_NS)
        for start in action_starts(SECONDS)
        for draw in range(DRAWS)
    ]
    ours, rows = our_seconds(path, views), []
    for name, crop in {"float32, as Meta's": crop_in_floats, "uint8": crop_in_bytes}.items():
        with get_context("spawn").Pool(1) as process:
            baseline = process.apply(baseline_seconds, (path, views[::BASELINE_EVERY], crop))
        rows.append(
            {
                "the baseline crops in": name,
                "baseline, CPU s a clip": round(baseline, 2),
                "ours, CPU s a clip": round(ours, 2),
                "baseline / ours": round(baseline / ours, 1),
            }
        )
    return rows
