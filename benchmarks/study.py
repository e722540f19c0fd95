"""What each saving costs in accuracy, with real ViT-L tokens. Both datasets stand in for EK-100."""

import csv
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from benchmarks.harness import Row, Setup
from tapjepa.commands.compact import compact
from tapjepa.core.data.annotation_files import read_annotations
from tapjepa.core.data.annotations import Actions, Annotations
from tapjepa.core.data.classes import field_labels
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.recipe import FIELDS, load_recipe
from tapjepa.core.scoring.objectives import log_probability
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.runs import Run
from tapjepa.core.store.work import Work
from tapjepa.demo.dataset import render_dataset
from tapjepa.demo.video import write_video
from tapjepa.extract import run as extraction
from tapjepa.fuse.ensemble import Ensemble
from tapjepa.fuse.holdout import members_of
from tapjepa.probe import train as training

SEEDS = 3
SHOTS = 8
COMPACT_RATIO = 1280 / 9792
CLIPS = ["clip.frames=16", "cache.bits=16"]
PROBES = [
    "probe.replicas=1",
    "probe.width=64",
    "probe.blocks=4",
    "train.batch_clips=16",
    "train.learning_rate=5e-3",
    "cache.draws=1",
]
REFERENCE = "16 bits, all tokens, 1 draw, 4 blocks, mask token 0"


class Dataset(NamedTuple):
    """The test split keeps its labels, which only this study reads."""

    videos: Path
    annotations: Annotations
    draws: int


def rendered(setup: Setup) -> Dataset:
    folder = setup.scratch / "study" / "rendered" / "data"
    render_dataset(folder, {"train": 10, "validation": 12})
    annotations = read_annotations(folder / "annotations")
    splits = {"train": annotations.split("train"), "test": annotations.split("validation")}
    return Dataset(folder, replace(annotations, splits=splits), draws=4)


def ucf9(setup: Setup) -> Dataset:
    """The verb is the direction of playback and the noun is the class, with few shots of each."""
    source, folder = setup.shared("data/ucf9"), setup.scratch / "study" / "ucf9" / "data"
    with (source / "labels.csv").open() as file:
        clips = list(csv.DictReader(file))
    names = sorted({clip["label"] for clip in clips})
    chosen = {"train": [], "test": [clip for clip in clips if clip["split"] == "test"]}
    for name in names:
        groups = {c["group"]: c for c in clips if (c["label"], c["split"]) == (name, "train")}
        chosen["train"] += list(groups.values())[:SHOTS]

    splits = {}
    for split, some in chosen.items():
        rows = []
        for clip in some:
            with av.open(source / "videos" / clip["file"]) as container:
                frames = [frame.to_image() for frame in container.decode(video=0)]
            for verb, played in enumerate((frames, frames[::-1])):
                video = f"{Path(clip['file']).stem}_{verb}"
                if not (path := folder / f"{video}.mp4").exists():
                    write_video(path, played, frames[0].size, fps=25)
                group, start = f"{clip['label']}{clip['group']}", len(frames) * SECOND_NS // 25
                rows.append((video, video, group, start, verb, names.index(clip["label"])))
        columns = list(map(list, zip(*sorted(rows), strict=True)))
        splits[split] = Actions(*columns[:3], *map(np.array, columns[3:]))
    return Dataset(folder, Annotations(splits, ["forward", "back"], names, [], [], [], {}), draws=1)


def arms(dataset: Dataset, setup: Setup) -> dict[str, tuple[Work, list[str]]]:
    """For each arm, its store and its training settings. Arms differ from the first in one way."""
    home = dataset.videos.parent

    def extracted(name: str, *sets: str) -> Work:
        recipe = load_recipe("demo").with_sets([*CLIPS, *sets])
        work = Work(home / name, recipe, dataset.annotations, [dataset.videos], frozenset())
        extraction.extract(work, extraction.Options(device=setup.device_name))
        return Work.open(work.root)

    whole = extracted("whole", f"cache.draws={dataset.draws}")

    def derived(name: str, *sets: str) -> tuple[Work, list[str]]:
        compact(whole, home / name, ["cache.draws=1", *sets])
        return Work.open(home / name), []

    few = f"cache.max_tokens={int(Layout.of(whole.recipe, 1024).tokens * COMPACT_RATIO)}"
    chosen = {
        REFERENCE: (whole, []),
        "8 bits": derived("8-bits", "cache.max_tokens=0"),
        "4 bits": derived("4-bits", "cache.max_tokens=0", "cache.bits=4"),
        **{
            f"`{pooling}` pooling, 8 bits": derived(pooling, few, f"cache.pooling={pooling}")
            for pooling in ("space", "time", "even")
        },
        "1 block": (whole, ["probe.blocks=1"]),
        "mask token 1": (extracted("mask-1", "backbone.mask_token=1"), []),
    }
    if dataset.draws > 1:
        chosen[f"{dataset.draws} draws"] = (whole, [f"cache.draws={dataset.draws}"])
    return chosen


def outcomes(run: Run) -> np.ndarray:
    """[measure, clip]: top-1 for each field in percent, then the action's log-loss.

    Clips whose action never occurs in training are left out.
    """
    actions, classes = run.actions("test"), run.classes
    rows = known_rows(run)
    ensemble = Ensemble([members_of(run, "test", run.recipe.fusion, rows)])
    fused = ensemble.fuse(np.arange(len(rows)), ensemble.mixtures(run.recipe.fusion))
    log_p, labels = (
        classes.by_field(log_probability(fused)),
        field_labels(actions.verbs, actions.nouns),
    )
    true = {field: classes.columns(field, labels[field][rows]) for field in FIELDS}
    top_1 = [100.0 * (log_p[field].argmax(axis=1) == true[field]) for field in FIELDS]
    action = log_p["action"] - np.logaddexp.reduce(log_p["action"], axis=1, keepdims=True)
    return np.stack([*top_1, -action[np.arange(len(rows)), true["action"]]])


def known_rows(run: Run) -> np.ndarray:
    actions = run.actions("test")
    pairs = field_labels(actions.verbs, actions.nouns)["action"]
    return np.flatnonzero(run.classes.columns("action", pairs) >= 0)


def paired(differences: np.ndarray, groups: np.ndarray, digits: int) -> str:
    """The mean of differences [seed, clip], with a 95% bootstrap over seeds and groups of clips."""
    rng, (seeds, _), count = np.random.default_rng(0), differences.shape, groups.max() + 1
    by_seed = rng.multinomial(seeds, np.full(seeds, 1 / seeds), 2000) / seeds
    by_clip = rng.multinomial(count, np.full(count, 1 / count), 2000)[:, groups]
    means = ((by_seed @ differences) * by_clip).sum(axis=1) / by_clip.sum(axis=1)
    low, high = np.percentile(means, [2.5, 97.5])
    return f"{differences.mean():+.{digits}f} [{low:+.{digits}f}, {high:+.{digits}f}]"


def measure(setup: Setup) -> list[Row]:
    rows = []
    for name, dataset in {"rendered": rendered(setup), "ucf9": ucf9(setup)}.items():
        results = {}
        for arm, (work, sets) in arms(dataset, setup).items():
            runs = [
                training.train_probes(
                    work,
                    "-".join([f"seed{seed}", *sets]),
                    [*PROBES, *sets, f"train.seed={seed}"],
                    training.Options(device=setup.device_name, compiled=False),
                )
                for seed in range(SEEDS)
            ]
            results[arm] = np.stack([outcomes(run) for run in runs], axis=1)
            actions = runs[0].actions("test").take(known_rows(runs[0]))
            related = actions.participant_ids if name == "ucf9" else actions.video_ids
            groups = np.unique(related, return_inverse=True)[1]
            verb, noun, action, loss = results[arm].mean(axis=(1, 2))
            *_, top_1_change, loss_change = results[arm] - results[REFERENCE]
            rows.append(
                {
                    "data": name,
                    "arm": arm,
                    "verb top-1": round(verb, 1),
                    "noun top-1": round(noun, 1),
                    "action top-1": round(action, 1),
                    "change": paired(top_1_change, groups, 1),
                    "action log-loss": round(loss, 3),
                    "change in log-loss": paired(loss_change, groups, 3),
                }
            )
    return rows
