"""Every command, start-up included: on a small dataset, and at the size of the real tables."""

import shutil
from pathlib import Path

import numpy as np

from benchmarks.extraction import TINY, TINY_HEADS, save_checkpoint
from benchmarks.harness import Cost, Row, Setup, command_cost
from benchmarks.label_tokens import label_work
from tapjepa.core.scoring.objectives import logit_of
from tapjepa.core.store.runs import Run
from tapjepa.core.store.work import Work
from tapjepa.demo.dataset import render_dataset
from tapjepa.probe.schedule import describe_run


def random_run(work: Work, name: str, holdout: float) -> None:
    """The default 8 replicas and 9 fused epochs, with noise around the prior for logits."""
    if Run.exists(work, name):
        return
    run = describe_run(work, name, work.recipe.updated({"train.holdout": holdout}))
    rng, centre = np.random.default_rng(0), logit_of(run.classes.priors)
    for part in ("holdout", "test"):
        rows = len(run.actions(part))
        logits = (centre + rng.standard_normal((rows + 100, len(centre)), "f4") / 2).astype("f2")
        for replica in range(8):
            for epoch in run.kept_epochs:
                run.write_scores(replica, epoch, part, logits[rng.integers(100) :][:rows])
            run.end_replica(replica, 20, diverged=False)
    run.save()


def small(setup: Setup, folder: Path) -> dict[str, Cost]:
    """160 rendered actions and a tiny backbone, so that each command's own overhead shows."""
    data, work = folder / "data", f"--work={folder / 'work'}"
    render_dataset(data, {"train": 5, "validation": 2, "test": 1})
    sets = [*TINY_HEADS, f"backbone.checkpoint={save_checkpoint(TINY, folder / 'tiny.pt')}"]
    annotations, video = f"--annotations={data / 'annotations'}", next(data.rglob("*.MP4"))
    inputs = [f"--data={data}", annotations, work, "--recipe=demo", *(f"--set={s}" for s in sets)]
    lines = {
        "--help": ["--help"],
        "check": ["check", *inputs],
        "extract": ["extract", *inputs],
        "verify": ["verify", work],
        "compact": ["compact", work, f"--out={folder / 'compact'}", "--set=cache.max_tokens=24"],
        "train-probes, 1 epoch": [
            "train-probes",
            work,
            "--set=train.holdout=1",
            "--set=train.epochs=1",
        ],
        "submission": ["submission", work],
        "submission --split validation": ["submission", work, "--split=validation"],
        "evaluate": ["evaluate", folder / "work/runs/default/validation.zip", annotations],
        "report": ["report", work],
        "export": ["export", work, f"--out={folder / 'model'}"],
        "predict": ["predict", video, "--at=9", f"--model={folder / 'model'}"],
    }
    return {name: command_cost(*line) for name, line in lines.items()}


def full(setup: Setup, folder: Path) -> dict[str, Cost]:
    """All 89,977 actions with tiny tokens. Submissions fuse 72 files of 13,092 x 4,200 logits."""
    labels = label_work(setup)
    random_run(labels, "most", 0.15)
    random_run(labels, "alone", 1)
    shutil.rmtree(labels.run_folder("one"), ignore_errors=True)
    work, annotations = f"--work={labels.root}", f"--annotations={setup.shared('data/annotations')}"
    one = ["--set=train.epochs=1", "--set=probe.replicas=1", "--set=probe.blocks=1"]
    lines = {
        "check": ["check", annotations, f"--work={folder / 'none'}"],
        "verify": ["verify", work],
        "train-probes, 1 epoch": ["train-probes", work, "--run=one", *one],
        "submission": ["submission", work, "--run=most"],
        "submission, all of validation held out": ["submission", work, "--run=alone"],
        "submission --split validation": ["submission", work, "--run=alone", "--split=validation"],
        "evaluate": ["evaluate", labels.run_folder("alone") / "validation.zip", annotations],
        "report": ["report", work, "--run=most"],
    }
    return {name: command_cost(*line) for name, line in lines.items()}


def measure(setup: Setup) -> list[Row]:
    shutil.rmtree(folder := setup.scratch / "commands", ignore_errors=True)
    rows: dict[str, Row] = {}
    for size in (small, full):
        for name, cost in size(setup, folder).items():
            figures = {"s": round(cost.seconds, 2), "GB": round(cost.peak_gb, 2)}
            row = rows.setdefault(name, {"command": f"`{name}`"})
            row |= {f"{size.__name__}, {unit}": value for unit, value in figures.items()}
    return list(rows.values())
