"""Fitted weights and averaging, on the simulated recogniser. It is not EK-100 accuracy."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, Setup
from benchmarks.history import SEEDS, figures, fitted_on, other_videos_results
from benchmarks.recogniser import recogniser_work
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.store.runs import HOLDOUT, Run
from tapjepa.inference.export.run import Slimmer
from tapjepa.probe.training import run as training

WEIGHTS = {"uniform": FusionSettings(fit_weights=False), "fitted": FusionSettings()}


def action_mt5r(runs: list[Run], settings: FusionSettings) -> float:
    """The mean over some choices of the videos that fusion is fitted on."""
    results = (other_videos_results(runs, settings, seed) for seed in range(SEEDS))
    return round(np.mean([figures(some)["action MT5R"] for some in results]), 1)


def measure(setup: Setup) -> list[Row]:
    work, options = recogniser_work(setup), training.Options(device=setup.device_name)

    def trained(name: str, *sets: str) -> Run:
        return training.train_probes(work, name, ["history.enabled=false", *sets], options)[0]

    rows = []
    overfit = ("train.epochs=20", "train.learning_rate=3e-3", "train.weight_decay=0")
    pairs = {
        "an overfit": [
            trained("strong", "probe.replicas=1"),
            trained("overfit", "probe.replicas=1", *overfit),
        ],
        "an undertrained": [trained("strong-and-weak", "train.learning_rate=1e-3,1e-5")],
    }
    for weak, runs in pairs.items():
        for name, settings in WEIGHTS.items():
            probes = f"A strong and {weak} member, {name} weights"
            rows.append({"probes": probes, "balanced": action_mt5r(runs, settings)})

    long = trained("twenty-epochs", "train.epochs=20")
    full, others = fitted_on([long], FusionSettings(), 0)
    with tempfile.TemporaryDirectory() as scratch:
        averaged = Slimmer(full, True, None, setup.device_name, Path(scratch)).fusion
    averaged.held_rows = full.held_rows
    for name, fusion in {"9 fused epochs of 20": full, "their averaged weights": averaged}.items():
        score = figures(fusion.results(HOLDOUT).take(others))["action MT5R"]
        rows.append({"probes": f"Two replicas, {name}", "balanced": round(score, 2)})
    return rows
