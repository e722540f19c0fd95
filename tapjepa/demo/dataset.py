"""A rendered dataset in the official layout, with long-tailed classes."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import Split
from tapjepa.core.data.epic_files import OFFICIAL_CLASSES, SPLIT_FILES
from tapjepa.core.data.labels import FieldName
from tapjepa.core.system.console import progress
from tapjepa.core.system.files import write_bytes
from tapjepa.core.system.processes import cores
from tapjepa.demo.kitchen import (
    CUE_SECONDS,
    FPS,
    NOUNS,
    SCENE_SECONDS,
    SIZE,
    VERBS,
    kitchen_frames,
    write_video,
)

JPEG_RATE = 50
ACTIONS_A_VIDEO = 20
ERRAND_STEPS = 5
PARTICIPANTS = 6
UNSEEN = "P07"
DEMO_VIDEOS: Mapping[Split, int] = {"train": 14, "validation": 8, "test": 2}
PLAIN_VIDEOS: Mapping[Split, int] = {"train": 6, "validation": 2}
FIRST_NUMBERS = {"train": 101, "validation": 127, "test": 135}


def render_dataset(folder: Path, videos: Mapping[Split, int] = DEMO_VIDEOS) -> None:
    """Render the dataset, the same every time. A folder that has it already is left alone."""
    if (folder / "annotations" / "EPIC_100_video_info.csv").exists():
        return
    rng = np.random.default_rng(0)
    errands = [rng.permutation(len(VERBS))[:ERRAND_STEPS] for _ in NOUNS]
    labels: dict[Split, dict[str, Ints]] = {split: {} for split in videos}
    number = 0
    for split, count in videos.items():
        for index in range(count):
            number = max(number + 1, FIRST_NUMBERS[split])
            unseen = split != "train" and index % 4 == 1
            participant = UNSEEN if unseen else f"P{index % PARTICIPANTS + 1:02}"
            labels[split][f"{participant}_{number}"] = _run_errands(errands, rng)

    everything = {video: rows for split in labels.values() for video, rows in split.items()}
    paths = (folder / video[:3] / "videos" / f"{video}.MP4" for video in everything)
    with (
        ThreadPoolExecutor(cores()) as threads,
        progress("Rendering", len(everything), "video") as bar,
    ):
        for _ in threads.map(
            write_video, paths, map(kitchen_frames, everything, everything.values(), strict=True)
        ):
            bar.update()
    _write_plain_sample(folder / "plain", labels)
    _write_annotations(folder / "annotations", labels)


def _run_errands(errands: Sequence[Ints], rng: np.random.Generator) -> Ints:
    """One video's verbs and nouns [action, 2]. An errand is a few verbs on one noun, in order."""
    frequency = 1 / np.arange(4, len(NOUNS) + 4)
    actions: list[tuple[int, int]] = []
    while len(actions) < ACTIONS_A_VIDEO:
        noun = int(rng.choice(len(NOUNS), p=frequency / frequency.sum()))
        actions += [(verb, noun) for verb in errands[noun][: rng.integers(3, ERRAND_STEPS + 1)]]
    return np.array(actions[:ACTIONS_A_VIDEO])


def write_csv(folder: Path, name: str, header: str, rows: Iterable[Sequence[object]]) -> None:
    """Write EPIC_100_name.csv."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([header.split(","), *rows])
    write_bytes(folder / f"EPIC_100_{name}.csv", text.getvalue().encode())


def _write_plain_sample(folder: Path, labels: Mapping[Split, Mapping[str, Ints]]) -> None:
    """A few of the videos as plain csv files, with which to try the tutorials."""
    for split, count in PLAIN_VIDEOS.items():
        lines = ["video,start,verb,noun"] + [
            f"{video},{index * SCENE_SECONDS + CUE_SECONDS},{VERBS[verb].name},{NOUNS[noun].name}"
            for video, pairs in list(labels.get(split, {}).items())[:count]
            for index, (verb, noun) in enumerate(pairs)
        ]
        write_bytes(folder / f"{split}.csv", "\n".join([*lines, ""]).encode())


def _write_annotations(folder: Path, labels: Mapping[Split, Mapping[str, Ints]]) -> None:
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
    used: dict[FieldName, list[str]] = {
        "verb": [verb.name for verb in VERBS],
        "noun": [noun.name for noun in NOUNS],
    }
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
    """An action counts as under way until the next one starts."""
    moments = (index * SCENE_SECONDS + CUE_SECONDS, (index + 1) * SCENE_SECONDS + CUE_SECONDS)
    stamps = [f"00:{int(seconds // 60):02}:{seconds % 60:05.2f}" for seconds in moments]
    return [*stamps, *(int(seconds * JPEG_RATE) for seconds in moments)]
