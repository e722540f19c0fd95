"""Eight replicas on one single-threaded process, and on two. Start-up is left out."""

import os
import shutil
import subprocess
import sys
from functools import partial
from statistics import median

from benchmarks.harness import Row, Setup, in_turn, ratio_range
from benchmarks.stores import random_store
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.replicas import EpochEntry
from tapjepa.core.store.runs import open_runs
from tapjepa.core.store.work import Work

SETTINGS = {"clip.frames": 8, "clip.resolution": 96, "train.epochs": 2, "train.batch_clips": 32}
WIDTH, CLIPS = 256, 64


def training_seconds(work: Work, processes: int) -> float:
    """From the first step to the last save, of the process that takes longest."""
    shutil.rmtree(work.run_folder("default"), ignore_errors=True)
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={processes}"]
    line = [sys.executable, *launcher, "-m", "--", "tapjepa", "train-probes", f"--work={work.root}"]
    subprocess.run([*line, "--device=cpu"], check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    (run,) = open_runs(work.root, ["default"])
    began = min(
        (replica.path / "epoch1.holdout.npy").stat().st_mtime - replica.log(EpochEntry)[0].seconds
        for replica in run.replicas
    )
    return max((replica.path / "outcome.json").stat().st_mtime for replica in run.replicas) - began


def measure(setup: Setup) -> list[Row]:
    work = random_store(setup.scratch / "scaling", Recipe().updated(SETTINGS), WIDTH, CLIPS).work
    times = in_turn({str(count): partial(training_seconds, work, count) for count in (1, 2)})
    return [
        {
            "one process, s": median(times["1"]),
            "two, s": median(times["2"]),
            "one / two": ratio_range(times["1"], times["2"]),
        }
    ]
