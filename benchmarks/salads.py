"""History on 50Salads, from a real recogniser's outputs, through the real trainer and fusion."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from benchmarks.harness import Row, Setup
from benchmarks.stores import fill_store
from tapjepa.core.data.annotations import Actions, Annotations
from tapjepa.core.data.labels import LabelSpace
from tapjepa.core.data.windows import SECOND_NS, ClipId
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.request import Request
from tapjepa.core.store.runs import TEST
from tapjepa.fuse.fusion import Fusion
from tapjepa.probe.training import run as training

SEEDS = 3
ROWS_A_SECOND, CLASSES, ROWS_A_CLIP = 3, 18, 12
LAYOUT = Layout(2 * ROWS_A_CLIP - 2, 1, 32, 16, 0, "time")
SETTINGS = {
    "clip.frames": LAYOUT.frames,
    "clip.fps": LAYOUT.frames / 4,
    "cache.draws": 0,
    "cache.bits": 16,
    "history.enabled": True,
    "probe.heads": 4,
    "probe.blocks": 1,
    "probe.replicas": 4,
    "train.holdout": 0.25,
    "train.batch_clips": 32,
    "train.learning_rate": 3e-3,
}


def actions_of(data: dict[str, np.ndarray], videos: list[str]) -> Actions:
    """An action starts where the true class changes to one other than the background, 0."""
    rows = []
    for video in videos:
        true = data[f"{video}/Y"].ravel()
        changes = np.flatnonzero(np.diff(true, prepend=0, append=-1))
        for start, stop in pairwise(changes):
            if true[start]:
                times = (row * SECOND_NS // ROWS_A_SECOND for row in (start, stop))
                rows.append((f"{video}_{start:05}", video, *times, true[start] - 1))
    ids, names, *numbers = map(list, zip(*sorted(rows), strict=True))
    starts, stops, labels = (np.array(column, np.int64) for column in numbers)
    return Actions(ids, names, names, starts, stops, {"action": labels})


def measure(setup: Setup) -> list[Row]:
    data = dict(np.load(setup.shared("data/salads/recogniser.npz")))
    folds = {name[:-6]: int(value) for name, value in data.items() if name.endswith("/split")}

    def tokens_of(clip: ClipId) -> torch.Tensor:
        """The recogniser's rows for the clip's 4 s, each with its place."""
        last = (clip.start_ns - SECOND_NS) * ROWS_A_SECOND // SECOND_NS
        rows = data[f"{clip.video_id}/X"][np.arange(last - ROWS_A_CLIP + 1, last + 1).clip(min=0)]
        tokens = np.hstack([4 * rows, np.eye(ROWS_A_CLIP, LAYOUT.width - CLASSES)])
        return torch.from_numpy(tokens).float()

    results = []
    for fold in sorted(set(folds.values())):
        splits = {
            split: actions_of(
                data, [v for v, own in folds.items() if (own == fold) == (split == "test")]
            )
            for split in ("train", "test")
        }
        space = LabelSpace({"action": [str(label) for label in range(1, CLASSES)]})
        request = Request(Recipe().updated(SETTINGS), Annotations(splits, space, layout="plain"))
        work = fill_store(setup.scratch / f"salads{fold}", request, LAYOUT, tokens_of).work
        found = []
        for seed in range(SEEDS):
            options = training.Options(setup.device_name)
            (run,) = training.train_probes(work, f"seed{seed}", [f"train.seed={seed}"], options)
            fusion = Fusion([run], run.recipe.fusion)
            top1 = [
                fusion.results(TEST, uses).hits("top1")["action"].mean() for uses in (False, True)
            ]
            sets = [f"train.seed={seed}", "history.enabled=false"]
            (run,) = training.train_probes(
                work, f"fast{seed}", sets, replace(options, recipe="fast")
            )
            top1.append(
                Fusion([run], run.recipe.fusion).results(TEST).hits("top1")["action"].mean()
            )
            found.append([*(100 * np.array(top1)), bool(fusion.fit.settings.history_weights)])
        results.append(found)
    by_seed = np.mean(results, axis=0)
    return [
        {
            "seed": seed,
            "4 s alone": alone,
            "with history": both,
            "gain": both - alone,
            "folds that use it": f"{used:.0%}",
            "`fast`'s probes, 4 s alone": fast,
        }
        for seed, (alone, both, fast, used) in zip(
            [*range(SEEDS), "mean"], [*by_seed, by_seed.mean(0)], strict=True
        )
    ]
