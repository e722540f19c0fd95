"""The studies' two datasets of real video, as plain csv files."""

from pathlib import Path
from typing import NamedTuple

from benchmarks.harness import Setup
from tapjepa.commands.formats import csv_line
from tapjepa.core.data.annotations import Annotations
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.errors import TapJepaError

VIT_L = {"backbone.checkpoint": "facebook/vjepa2-vitl-fpc64-256", "clip.frames": 8}
GTEA_FPS = 15


class Dataset(NamedTuple):
    name: str
    videos: Path
    annotations: Annotations
    """Every row is in train."""
    reserved: list[str]
    """The participants on whose figures no choice is made."""


def suturing(setup: Setup) -> Dataset:
    """JIGSAWS's 793 suturing gestures, by eight surgeons."""
    if not setup.jigsaws:
        raise TapJepaError("This benchmark needs --jigsaws, with the Suturing folder.")
    rows = []
    for path in sorted(setup.jigsaws.rglob("Suturing_*.txt")):
        if path.parent.name == "transcriptions":
            for first, last, gesture in map(str.split, path.read_text().splitlines()):
                times = [f"{int(frame) / 30:.3f}" for frame in (first, last)]
                rows.append([f"{path.stem}_capture1", *times, gesture, path.stem[-4]])
    return Dataset("suturing", setup.jigsaws, written(setup, "suturing", rows), ["C", "F"])


def gtea(setup: Setup) -> Dataset:
    """A row for each second, with the verb or the background that is under way then.

    There is one person, so each video stands for a participant.
    """
    if not setup.gtea:
        raise TapJepaError("This benchmark needs --gtea, with the videos and their label files.")
    rows, videos = [], sorted(path.stem for path in setup.gtea.rglob("S2_*_C1.mp4"))
    for video in videos:
        labels = next(setup.gtea.rglob(f"{video}.txt")).read_text().split()[::GTEA_FPS]
        rows += [[video, n, n + 1, labels[n], video] for n in range(2, len(labels))]
    return Dataset("GTEA", setup.gtea, written(setup, "gtea", rows), videos[1::2])


def written(setup: Setup, name: str, rows: list[list[object]]) -> Annotations:
    folder = setup.scratch / name / "annotations"
    folder.mkdir(parents=True, exist_ok=True)
    header = ["video", "start", "stop", "label", "participant"]
    (folder / "train.csv").write_text("".join(map(csv_line, [header, *rows])))
    return read_annotations(folder)
