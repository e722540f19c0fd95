"""`fast`'s probes against the usual ones, on the EK-100 simulation. It is not EK-100 accuracy."""

import numpy as np

from benchmarks.harness import Row, Setup
from benchmarks.history import SEEDS, figures, other_videos_results
from benchmarks.recogniser import recogniser_work
from tapjepa.probe.training import run as training

SETS = ["history.enabled=false", "train.holdout=1", "probe.replicas=2"]


def measure(setup: Setup) -> list[Row]:
    work, rows = recogniser_work(setup), []
    for name, recipe in (("usual", None), ("fast", "fast")):
        options = training.Options(setup.device_name, recipe=recipe)
        (run,) = training.train_probes(work, name, SETS, options)
        draws = [figures(other_videos_results([run], run.recipe.fusion, n)) for n in range(SEEDS)]
        rows.append({"probes": name} | {key: np.mean([d[key] for d in draws]) for key in draws[0]})
    return rows
