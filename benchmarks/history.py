"""History on EK-100's real labels, through a simulated recogniser. It is not EK-100 accuracy."""

import numpy as np

from benchmarks.harness import Row, Setup
from benchmarks.recogniser import recogniser_work
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.scoring.metrics import class_mean
from tapjepa.core.store.runs import HOLDOUT, Run
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.results import Results
from tapjepa.probe.training import run as training

SEEDS = 3
FITTED_VIDEOS = 21
"""As many as the default hold-out has."""
PAPER, BALANCE = "the paper's fusion", "balance alone"
RANKINGS = {
    PAPER: FusionSettings(balance="off", history="off"),
    BALANCE: FusionSettings(history="off"),
    "balance and history": FusionSettings(),
}


def fitted_on(runs: list[Run], settings: FusionSettings, seed: int) -> tuple[Fusion, np.ndarray]:
    """A fusion that is fitted on some validation videos, and the rows of all the others."""
    fusion = Fusion(runs, settings)
    actions = fusion.actions(HOLDOUT)
    videos = np.random.default_rng(seed).permutation(sorted(set(actions.video_ids)))
    is_fitted = actions.in_videos(videos[:FITTED_VIDEOS].tolist())
    fusion.held_rows = np.flatnonzero(is_fitted)
    return fusion, np.flatnonzero(~is_fitted)


def other_videos_results(runs: list[Run], settings: FusionSettings, seed: int) -> Results:
    fusion, others = fitted_on(runs, settings, seed)
    return fusion.results(HOLDOUT).take(others)


def figures(results: Results) -> dict[str, float]:
    labels, hits = results.actions.labels, results.hits("mt5r")
    recalls = {f"{field} MT5R": class_mean(hits[field], labels[field]) for field in labels}
    return recalls | {"action top-1": 100 * results.hits("top1")["action"].mean()}


def measure(setup: Setup) -> list[Row]:
    work, options = recogniser_work(setup), training.Options(device=setup.device_name)
    found = {name: [] for name in RANKINGS}
    for seed in range(SEEDS):
        (run,) = training.train_probes(work, f"seed{seed}", [f"train.seed={seed}"], options)
        for name, settings in RANKINGS.items():
            found[name].append(figures(other_videos_results([run], settings, seed)))
    actions = {name: np.array([f["action MT5R"] for f in seeds]) for name, seeds in found.items()}
    rows = []
    for name, seeds in found.items():
        row = {"ranking": name} | {
            key: round(np.mean([f[key] for f in seeds]), 1) for key in seeds[0]
        }
        for other in (BALANCE, PAPER):
            by_seed = ", ".join(f"{ratio:.2f}" for ratio in actions[name] / actions[other])
            row[f"to {other}"] = f"{actions[name].mean() / actions[other].mean():.2f} ({by_seed})"
        rows.append(row)
    return rows
