"""The study's two datasets of real video, as token stores with a labelled test split."""

import csv
import os
from dataclasses import replace
from pathlib import Path

import av
import numpy as np

from benchmarks.harness import Setup
from tapjepa.commands.formats import csv_line
from tapjepa.core.data.annotations import Annotations
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe_files import load_recipe
from tapjepa.core.store.editing import follow_editions, open_for_writing
from tapjepa.core.store.request import Request
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tapjepa.demo.video import write_video
from tapjepa.extract.options import Options
from tapjepa.extract.run import extract

FINAL_SURGEONS = "CF"
"""They are kept for the tutorial's table, so no choice is made on them."""
FOLD_SURGEONS = ("BG", "DH", "EI")
UCF_SHOTS = 8
DRAWS = 4


def write_table(path: Path, header: str, rows: list[list[object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(map(csv_line, [header.split(","), *rows])))


def suturing_annotations(setup: Setup) -> Path:
    """The plain csv files that the tutorial makes."""
    if not setup.jigsaws:
        raise TapJepaError("This benchmark needs --jigsaws, with the Suturing folder.")
    folder, rows = setup.scratch / "suturing" / "annotations", {"train": [], "validation": []}
    for path in sorted(setup.jigsaws.glob("transcriptions/*.txt")):
        surgeon = path.stem[-4]
        for first, last, gesture in map(str.split, path.read_text().splitlines()):
            times = [f"{int(frame) / 30:.3f}" for frame in (first, last)]
            split = "validation" if surgeon in FINAL_SURGEONS else "train"
            rows[split].append([f"{path.stem}_capture1", *times, gesture, surgeon])
    for split, some in rows.items():
        write_table(folder / f"{split}.csv", "video,start,stop,label,participant", some)
    return folder


def extracted(setup: Setup, root: Path, annotations: Path, videos: Path, draws: int) -> TokenStore:
    recipe = load_recipe("demo").updated({"cache.draws": draws})
    extract(
        root, Request(recipe, read_annotations(annotations)), [videos], Options(setup.device_name)
    )
    return TokenStore(Work.open(root))


def suturing_folds(setup: Setup) -> list[Work]:
    """Each fold trains on four surgeons and tests on two."""
    folder = suturing_annotations(setup)
    store = extracted(setup, folder.with_name("work"), folder, setup.jigsaws / "video", DRAWS)
    actions, folds = store.work.annotations.split("train"), []
    for surgeons in FOLD_SURGEONS:
        is_tested = np.isin(actions.participant_ids, list(surgeons))
        splits = {
            "train": actions.take(np.flatnonzero(~is_tested)),
            "test": actions.take(np.flatnonzero(is_tested)),
        }
        annotations = replace(store.work.annotations, splits=splits)
        folds.append(linked(store, folder.with_name(surgeons) / "whole", annotations))
    return folds


def linked(source: TokenStore, root: Path, annotations: Annotations) -> Work:
    """A store of the same clips in other splits, made of links."""
    request = Request(
        source.work.recipe.updated({"history.enabled": False, "clip.extra_gaps": []}), annotations
    )
    store = open_for_writing(root, request, [], source.layout, source.fingerprint)
    follow_editions(store, source)
    paths = {(clip.action_id, clip.view): source.chunk_path(clip) for clip in source.stored_clips()}
    for clip in store.pending(request):
        os.link(paths[clip.action_id, clip.view], store.chunk_path(clip))
    return store.work


def ucf9(setup: Setup) -> list[Work]:
    """The verb is the direction of playback and the noun is the class, with few shots of each."""
    source, folder = setup.shared("data/ucf9"), setup.scratch / "ucf9"
    with (source / "labels.csv").open() as file:
        clips = list(csv.DictReader(file))
    chosen = {"train": [], "test": [clip for clip in clips if clip["split"] == "test"]}
    for name in sorted({clip["label"] for clip in clips}):
        groups = {c["group"]: c for c in clips if (c["label"], c["split"]) == (name, "train")}
        chosen["train"] += list(groups.values())[:UCF_SHOTS]
    for split, some in chosen.items():
        rows = []
        for clip in some:
            with av.open(source / "videos" / clip["file"]) as container:
                frames = [frame.to_image() for frame in container.decode(video=0)]
            for verb, played in (("forward", frames), ("back", frames[::-1])):
                video = f"{Path(clip['file']).stem}_{verb}"
                if not (path := folder / "videos" / f"{video}.mp4").exists():
                    write_video(path, played, frames[0].size, fps=25)
                rows.append(
                    [video, len(frames) / 25, verb, clip["label"], clip["label"] + clip["group"]]
                )
        write_table(
            folder / "annotations" / f"{split}.csv", "video,start,verb,noun,participant", rows
        )
    return [extracted(setup, folder / "whole", folder / "annotations", folder / "videos", 2).work]
