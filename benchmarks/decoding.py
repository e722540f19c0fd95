"""CPU time of the input side from 1080p, against seeking with decord and augmenting full frames."""

import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.footage import action_starts, looped_video
from benchmarks.harness import Row, Setup
from tapjepa.extract.augment import Augmentation
from tapjepa.extract.clips import cut_clips
from tapjepa.extract.sources import Source
from tapjepa.recipe import Recipe
from tapjepa.windows import SECOND_NS, View, clip_rng, gap_ns, instants_ns

SECONDS, DRAWS, BASELINE_CLIPS = 60, 4, 12


def our_seconds(path: Path, views: list[View], use_decord: bool) -> float:
    started = time.process_time()
    clips = cut_clips(Source("loop", path, "video"), views, Recipe(), use_decord, lambda: None)
    count = sum(1 for _ in clips)
    return (time.process_time() - started) / count


def baseline_seconds(path: Path, views: list[View]) -> float:
    """The same operations with the same parameters as ours, but before the crop."""
    import decord

    started = time.process_time()
    for view in views:
        video = decord.VideoReader(str(path), num_threads=1)
        instants = instants_ns(view.start_ns - gap_ns(0, view.narration_id, view.draw), 32)
        frames = video.get_batch([int(ns / SECOND_NS * video.get_avg_fps()) for ns in instants])
        del video
        augment = Augmentation(clip_rng(0, view.narration_id, view.draw).spawn(1)[0], 384)
        operations, augment.operations = augment.operations, []
        clip = []
        for image in map(Image.fromarray, frames.asnumpy()):
            for operation in operations:
                image = operation(image)
            clip.append(augment(image))
        np.stack(clip)
    return (time.process_time() - started) / len(views)


def measure(setup: Setup) -> list[Row]:
    path = looped_video(setup, SECONDS)
    views = [
        View("train", 0, draw, f"action{start}", "loop", start * SECOND_NS)
        for start in action_starts(SECONDS)
        for draw in range(DRAWS)
    ]
    baseline = baseline_seconds(path, views[:BASELINE_CLIPS])
    seconds = {
        "baseline": baseline,
        "ours": our_seconds(path, views, True),
        "ours, `--no-decord`": our_seconds(path, views, False),
    }
    return [
        {
            "4 draws, 32 frames, 384 px": name,
            "CPU s a clip": round(value, 2),
            "baseline / this": round(baseline / value, 1),
        }
        for name, value in seconds.items()
    ]
