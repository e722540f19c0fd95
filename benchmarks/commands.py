"""Every command, start-up included: on a small dataset, and at the size of the real tables."""

import shutil
import time
from pathlib import Path

import numpy as np

import tapjepa
from benchmarks.extraction import TINY, TINY_HEADS, save_checkpoint
from benchmarks.harness import Cost, Row, Setup, command_cost
from benchmarks.recogniser import recogniser_work
from tapjepa.core.scoring.objectives import focal_logit
from tapjepa.core.store.new_run import describe_run
from tapjepa.core.store.runs import HOLDOUT, TEST, Part, Run
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tapjepa.demo.dataset import render_dataset

FULL_SIZE = {"probe.replicas": 8, "train.epochs": 20, "train.learning_rate": 1e-3}
COMPARED_RUNS = 10


def random_run(
    work: Work, name: str, holdout: float, parts: list[Part], scan_for: str = ""
) -> None:
    """The default 8 replicas and 9 fused epochs, with noise around the prior for logits."""
    if Run.exists(folder := work.run_folder(name)):
        return
    recipe = work.recipe.updated(FULL_SIZE | {"train.holdout": holdout})
    recipe = recipe.updated(
        {f"{use}.enabled": use == scan_for for use in ("history", "continuous")}
    )
    run, rng = (
        describe_run(work, TokenStore(work), folder, recipe, []),
        np.random.default_rng(list(name.encode())),
    )
    for part in parts + [Part(part.rows, recipe.scan) for part in parts if scan_for]:
        is_scan, rows, origin = (
            part.view.kind == "scan",
            len(run.table(part)),
            run.origin_of(part),
        )
        centre = run.outputs.scan_bias() if is_scan else focal_logit(run.classes.priors)
        logits = (centre + rng.standard_normal((rows + 100, len(centre)), "f4") / 2).astype("f2")
        for replica in run.replicas:
            for epoch in run.fused_epochs[-1:] if is_scan else run.fused_epochs:
                replica.write_scores(epoch, str(part), logits[rng.integers(100) :][:rows], origin)
    for replica in run.replicas:
        replica.commit()
        replica.end(20, diverged=False)
    run.save()


def call_costs(root: Path) -> dict[str, Cost]:
    """The Python calls, once torch is imported. Their memory is not measured."""
    costs, open_tokens, dataset = {}, tapjepa.open_tokens, tapjepa.TokenDataset

    def timed(name: str, call):
        started = time.perf_counter()
        result = call()
        costs[name] = Cost(time.perf_counter() - started, np.nan)
        return result

    reader = timed("open_tokens", lambda: open_tokens(root, "validation"))
    timed(
        "read, 20 clips",
        lambda: [reader.read(name) for name in reader.narration_ids[1:21] if name[-2:] != "_0"],
    )
    timed("TokenDataset", lambda: dataset(root, "train"))
    data = dataset(root, "validation")
    scores = [np.random.default_rng(0).random((len(data), size), np.float32) for size in data.sizes]
    timed("metrics", lambda: tapjepa.metrics(scores[2], data.labels["action"]))
    timed("balance", lambda: tapjepa.balance(scores[2], data.class_counts["action"]))
    timed(
        "write_challenge",
        lambda: tapjepa.write_challenge(root / "a.zip", data.ids, *scores, data.classes.pairs),
    )
    return costs


def small(setup: Setup, folder: Path) -> dict[str, Cost]:
    """160 rendered actions and a tiny backbone, so that each command's own overhead shows."""
    data, work = folder / "data", f"--work={folder / 'work'}"
    render_dataset(data, {"train": 5, "validation": 2, "test": 1})
    sets = [*TINY_HEADS, f"backbone.checkpoint={save_checkpoint(TINY, folder / 'tiny.pt')}"]
    annotations, video = f"--annotations={data / 'annotations'}", next(data.rglob("*.MP4"))
    inputs = [f"--data={data}", annotations, work, "--recipe=demo", *(f"--set={s}" for s in sets)]
    every = ["predict", video, "--every=1", f"--model={folder / 'model'}"]
    written = folder / "work/runs/default/validation.zip"
    lines = {
        "--help": ["--help"],
        "check": ["check", *inputs],
        "pilot": ["pilot", *(flag for flag in inputs if flag != work)],
        "extract": ["extract", *inputs, "--set=continuous.enabled=true"],
        "verify": ["verify", work],
        "compact": ["compact", work, f"--out={folder / 'compact'}", "--set=cache.max_tokens=24"],
        "train-probes, 1 epoch": [
            "train-probes",
            work,
            "--set=train.holdout=1",
            "--set=train.epochs=1",
        ],
        "status": ["status", work],
        "submission": ["submission", work],
        "submission --split validation": ["submission", work, "--split=validation"],
        "evaluate": ["evaluate", written, annotations],
        "add-run": ["add-run", "theirs", work, f"--validation={written}", "--scores=logits"],
        "compare": ["compare", work],
        "compare --continuous": ["compare", work, "--continuous"],
        "report": ["report", work],
        "export": ["export", work, f"--out={folder / 'model'}"],
        "export --average": ["export", work, f"--out={folder / 'average'}", "--average"],
        "predict": ["predict", video, "--at=9", f"--model={folder / 'model'}"],
        "predict --every 1": every,
        "predict --every 1 --overlay": [*every, f"--overlay={folder / 'overlay.mp4'}"],
    }
    return {name: command_cost(*line) for name, line in lines.items()} | call_costs(folder / "work")


def full(setup: Setup, folder: Path) -> dict[str, Cost]:
    """All 89,977 actions with tiny tokens. Each run has 72 files of 4,200 logits an action."""
    store = recogniser_work(setup)
    opened = Work.borrow(setup.scratch / "full-size", store.root)
    random_run(opened, "most", 0.15, [HOLDOUT, TEST], scan_for="history")
    random_run(opened, "always", 0.15, [HOLDOUT], scan_for="continuous")
    random_run(opened, "alone", 1, [HOLDOUT])
    compared = [f"compared{number}" for number in range(COMPARED_RUNS)]
    for name in compared:
        random_run(opened, name, 0.15, [HOLDOUT])
    for name in ("one", "theirs"):
        shutil.rmtree(opened.run_folder(name), ignore_errors=True)
    work, annotations = f"--work={opened.root}", f"--annotations={setup.shared('data/annotations')}"
    one = ["--set=train.epochs=1", "--set=probe.replicas=1", "--set=history.enabled=false"]
    written = opened.run_folder("alone") / "validation.zip"
    lines = {
        "convert-rulstm": [
            "convert-rulstm",
            setup.shared("data/rulstm/ek55"),
            f"--out={folder / 'ek55'}",
        ],
        "check": ["check", annotations, f"--work={folder / 'none'}"],
        "verify": ["verify", work],
        "train-probes, 1 epoch": ["train-probes", work, "--run=one", *one],
        "status": ["status", work],
        "submission": ["submission", work, "--run=most", "--set=fusion.history=off"],
        "submission, with history": ["submission", work, "--run=most", "--set=fusion.history=on"],
        "submission --split validation": ["submission", work, "--run=alone", "--split=validation"],
        "evaluate": ["evaluate", written, annotations],
        "add-run": ["add-run", "theirs", work, f"--validation={written}", "--scores=logits"],
        "compare": ["compare", *compared, work],
        "compare --continuous": ["compare", "always", work, "--continuous"],
        "report": ["report", work, "--run=most"],
    }
    return {name: command_cost(*line) for name, line in lines.items()} | call_costs(opened.root)


def measure(setup: Setup) -> list[Row]:
    shutil.rmtree(folder := setup.scratch / "commands", ignore_errors=True)
    rows: dict[str, Row] = {}
    for size in (small, full):
        for name, cost in size(setup, folder).items():
            figures = {"s": round(cost.seconds, 2), "GB": round(cost.peak_gb, 2)}
            row = rows.setdefault(name, {"command": f"`{name}`"})
            row |= {
                f"{size.__name__}, {unit}": value for unit, value in figures.items() if value >= 0
            }
    return list(rows.values())
