"""Fusion on the real label distribution. It uses no video, so it is not EK-100 accuracy."""

from collections import defaultdict

import numpy as np

from benchmarks.harness import Row, Setup
from benchmarks.label_tokens import label_work
from tapjepa.core.recipe import FIELDS, FusionSettings
from tapjepa.core.scoring.metrics import SUBSETS, hits_of, nine_figures, top_labels
from tapjepa.core.store.runs import Run
from tapjepa.fuse.ensemble import Ensemble
from tapjepa.fuse.fitting import Fit, fit_fusion
from tapjepa.fuse.holdout import members_of
from tapjepa.probe import train as training

SEEDS = 3
PROBES = ["train.holdout=1", "probe.heads=4", "probe.blocks=2"]
TUNED = ["probe.replicas=2", "train.epochs=8", "train.learning_rate=1e-3", "train.weight_decay=0.1"]
OVERFIT = [
    "probe.replicas=1",
    "train.epochs=20",
    "train.learning_rate=1e-3",
    "train.weight_decay=0",
]
PAPER = FusionSettings(balance="off")


def fitted(run: Run, rows: np.ndarray, settings: FusionSettings) -> Fit:
    ensemble = Ensemble([members_of(run, "holdout", settings, rows)])
    return fit_fusion(ensemble, run.actions("holdout").take(rows), settings)


def figures(run: Run, rows: np.ndarray, settings: FusionSettings) -> list[float]:
    """The settings must leave nothing to fit on the rows that are scored."""
    actions = run.actions("holdout").take(rows)
    hits = hits_of(top_labels(fitted(run, rows, settings).out_of_fold, run.classes), actions)
    nine = nine_figures(hits, actions, run.work.annotations)
    return [nine[subset][field][0] for subset in SUBSETS for field in FIELDS]


def compare(run: Run, seed: int) -> dict[str, list[float]]:
    """Fusion is fitted on a random tenth of the validation videos, and scored on the rest."""
    videos = np.array(run.actions("holdout").video_ids)
    shuffled = np.random.default_rng(seed).permutation(np.unique(videos))
    inside = np.isin(videos, shuffled[: len(shuffled) // 10 + 1])
    tenth, rest = np.flatnonzero(inside), np.flatnonzero(~inside)
    holdouts = {"a tenth": tenth, "50 clips": tenth[:50], "nothing": tenth[:0]}
    return {"the paper's fusion": figures(run, rest, PAPER)} | {
        f"ours, fitted on {name}": figures(run, rest, fitted(run, rows, FusionSettings()).settings)
        for name, rows in holdouts.items()
    }


def measure(setup: Setup) -> list[Row]:
    work, options = label_work(setup), training.Options(device=setup.device_name)
    names = [f"{subset} {field}" for subset in SUBSETS for field in FIELDS]
    rows = []
    for kind, sets, seeds in (("tuned", TUNED, SEEDS), ("overfit", OVERFIT, 1)):
        results = defaultdict(list)
        for seed in range(seeds):
            settings = [*PROBES, *sets, f"train.seed={seed}"]
            run = training.train_probes(work, f"{kind}{seed}", settings, options)
            for ranking, nine in compare(run, seed).items():
                results[ranking].append(nine)
        paper = np.array(results["the paper's fusion"])
        for ranking, nines in results.items():
            ratios = ", ".join(f"{ratio:.2f}" for ratio in np.array(nines)[:, 2] / paper[:, 2])
            means = dict(zip(names, np.mean(nines, axis=0).round(1).tolist(), strict=True))
            rows.append(
                {"probes": kind, "ranking": ranking, **means, "action ratio by seed": ratios}
            )
    return rows
