"""A rendered dataset in the official layout, with long-tailed classes."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np

from tapjepa.core.data.annotation_files import OFFICIAL_CLASSES, SPLIT_FILES
from tapjepa.core.data.annotations import Ints
from tapjepa.core.system.console import progress
from tapjepa.core.system.files import write_bytes
from tapjepa.core.system.processes import cores
from tapjepa.demo.kitchen import (
    CUE_SECONDS,
    NOUNS,
    SIZE,
    VERBS,
)
from tapjepa.demo.video import FPS, SCENE_SECONDS, kitchen_frames, write_video

JPEG_RATE = 50
ACTIONS_A_VIDEO = 20
PAIRS = 48
PARTICIPANTS = 6
UNSEEN = "P07"
DEMO_VIDEOS = {"train": 26, "validation": 8, "test": 2}


def render_dataset(folder: Path, videos: Mapping[str, int] = DEMO_VIDEOS) -> None:
    """The same dataset every time. Videos that are already there are kept."""
    rng = np.random.default_rng(0)
    pairs = np.array(list(product(range(len(VERBS)), range(len(NOUNS)))))
    pairs = pairs[np.argsort(np.prod(pairs + 2, axis=1) * rng.uniform(0.3, 1, len(pairs)))[:PAIRS]]
    frequency = 1 / np.arange(2, PAIRS + 2)
    labels: dict[str, dict[str, Ints]] = {split: {} for split in videos}
    numbers = iter(range(101, 1000))
    for split, count in videos.items():
        for index in range(count):
            unseen = split != "train" and index % 4 == 1
            participant = UNSEEN if unseen else f"P{index % PARTICIPANTS + 1:02}"
            chosen = rng.choice(PAIRS, ACTIONS_A_VIDEO, p=frequency / frequency.sum())
            labels[split][f"{participant}_{next(numbers)}"] = pairs[chosen]

    everything = {video: rows for split in labels.values() for video, rows in split.items()}
    paths = {video: folder / video[:3] / "videos" / f"{video}.MP4" for video in everything}
    missing = [video for video, path in paths.items() if not path.exists()]
    with (
        ThreadPoolExecutor(cores()) as threads,
        progress("Rendering", len(missing), "video") as bar,
    ):
        frames = (kitchen_frames(video, everything[video]) for video in missing)
        for _ in threads.map(write_video, (paths[video] for video in missing), frames):
            bar.update()
    _write_annotations(folder / "annotations", labels)


def write_csv(folder: Path, name: str, header: str, rows: Iterable[Sequence[object]]) -> None:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header.split(","), *rows])
    write_bytes(folder / f"EPIC_100_{name}.csv", text.getvalue().encode())


def _write_annotations(folder: Path, labels: Mapping[str, Mapping[str, Ints]]) -> None:
    times = "start_timestamp,stop_timestamp,start_frame,stop_frame"
    for split, videos in labels.items():
        header = f"narration_id,participant_id,video_id,{times}"
        header += "" if split == "test" else ",verb_class,noun_class"
        rows = [
            [f"{video}_{index}", video[:3], video, *_times(index), *pair][: header.count(",") + 1]
            for video, pairs in videos.items()
            for index, pair in enumerate(pairs)
        ]
        write_csv(folder, SPLIT_FILES[split], header, rows)

    trained = np.concatenate(list(labels["train"].values()))
    used = {"verb": [verb.name for verb in VERBS], "noun": [noun.name for noun in NOUNS]}
    for column, (field, names) in enumerate(used.items()):
        names += [f"unused-{label}" for label in range(len(names), OFFICIAL_CLASSES[field])]
        write_csv(folder, f"{field}_classes", "id,key", enumerate(names))
        # As in EK-100, the tail is the smallest classes that make up a fifth of training.
        counts = np.bincount(trained[:, column])
        tail = np.argsort(counts, kind="stable")[np.sort(counts).cumsum() <= len(trained) / 5]
        write_csv(folder, f"tail_{field}s", field, [[label] for label in sorted(tail)])
    write_csv(folder, "unseen_participant_ids_validation", "participant_id", [[UNSEEN]])
    info = [ACTIONS_A_VIDEO * SCENE_SECONDS, FPS, "{}x{}".format(*SIZE)]
    rows = [[video, *info] for videos in labels.values() for video in videos]
    write_csv(folder, "video_info", "video_id,duration,fps,resolution", rows)


def _times(index: int) -> list[object]:
    moments = (index * SCENE_SECONDS + CUE_SECONDS, (index + 1) * SCENE_SECONDS)
    stamps = [f"00:{int(seconds // 60):02}:{seconds % 60:05.2f}" for seconds in moments]
    return [*stamps, *(int(seconds * JPEG_RATE) for seconds in moments)]
