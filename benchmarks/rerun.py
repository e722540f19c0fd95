"""An epoch of 8 replicas at ViT-G's width: `fast` here, against `light` in another checkout."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from benchmarks.harness import Row, Setup
from tapjepa.core.errors import TapJepaError

WIDTH, CLIPS = 1664, 256
MAKE_STORE = f"""
import pathlib, sys
from benchmarks.stores import random_store
from tapjepa.core.recipe_files import load_recipe
random_store(pathlib.Path(sys.argv[1]), load_recipe(sys.argv[2]), {WIDTH}, {CLIPS})
"""
# There is nothing to learn from noise, and at the usual rate a few steps on it diverge.
SETS = ["train.epochs=2", "train.batch_clips=128", "train.learning_rate=1e-6"]


def second_epoch_seconds(setup: Setup, checkout: Path, recipe: str, *sets: str) -> float:
    """Each checkout makes its own store, and trains with its own code."""
    work = (setup.scratch / f"rerun-{recipe}").absolute()
    train = ["-m", "tapjepa", "train-probes", f"--work={work}", f"--device={setup.device_name}"]
    train += [f"--set={setting}" for setting in (*SETS, *sets)]
    shutil.rmtree(work, ignore_errors=True)
    for line in (["-c", MAKE_STORE, work, recipe], train):
        environment = os.environ | {"PYTHONPATH": str(checkout.absolute())}
        subprocess.run([sys.executable, *line], cwd=checkout, env=environment, check=True)
    _, second = (work / "runs/default/replica0/epochs.jsonl").read_text().splitlines()
    shutil.rmtree(work)
    return json.loads(second)["seconds"]


def measure(setup: Setup) -> list[Row]:
    if not setup.checkout:
        raise TapJepaError("This benchmark needs --checkout, with the files of another commit.")
    light = second_epoch_seconds(setup, setup.checkout, "light")
    # As wide as on EK-100, where a few clips would get a narrower probe.
    fast = second_epoch_seconds(setup, Path(__file__).parents[1], "fast", "probe.width=512")
    return [{"`light` there, s": light, "`fast` here, s": fast, "ratio": light / fast}]
