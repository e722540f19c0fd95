"""A loaded model's time for one prediction, beside its backbone and probes; and its memory."""

import shutil
import time
from collections.abc import Callable
from itertools import count, islice
from pathlib import Path
from statistics import median

import av
import numpy as np
import psutil
import torch

import tapjepa
from benchmarks.extraction import TINY, TINY_HEADS, save_checkpoint
from benchmarks.harness import Row, Setup, command_cost, in_turn, ratio_range
from tapjepa.core.store.runs import open_runs
from tapjepa.demo.dataset import render_dataset
from tapjepa.probe.models.build_and_run import ProbeRunner
from tapjepa.probe.models.shape import ProbeShape

CALLS = 5


def trained_work(folder: Path, name: str, *sets: str) -> Path:
    """The demo recipe's tokens and 72 narrow attentive probes, on a little rendered data."""
    render_dataset(data := folder / "data", {"train": 1, "validation": 2})
    inputs = [f"--data={data}", f"--annotations={data / 'annotations'}", "--recipe=demo"]
    sets = ("cache.draws=0", "train.holdout=1", "train.epochs=20", *sets)
    sets += ("probe.kind=attentive", "probe.heads=4", "fusion.last_fraction=0.45")
    command_cost("extract", *inputs, f"--work={folder / name}", *(f"--set={s}" for s in sets))
    command_cost("train-probes", f"--work={folder / name}")
    return folder / name


def timer(action: Callable[[], object]) -> Callable[[], float]:
    def seconds() -> float:
        started = time.perf_counter()
        for _ in range(CALLS):
            action()
        return (time.perf_counter() - started) / CALLS

    action()
    return seconds


def parts_alone(work: Path, device: str) -> Callable[[], object]:
    """The public backbone on ready crops, then every fused probe on its tokens."""
    (run,) = open_runs(work, ["default"])
    backbone = tapjepa.load_backbone(run.recipe.backbone.checkpoint, device=device)
    runner = ProbeRunner(ProbeShape(run.recipe, run.store.layout, run.classes), backbone.device)
    probes = [runner.load_probe(r.checked_probe(e)) for r in run.replicas for e in run.fused_epochs]
    side = run.recipe.clip.resolution
    crops = np.zeros((1, run.recipe.clip.frames, side, side, 3), np.uint8)

    @torch.no_grad()
    def run_once() -> object:
        tokens = torch.cat(backbone(crops, [1.0]), dim=1)
        with runner.autocast():
            return torch.stack([probe(tokens) for probe in probes]).cpu()

    return run_once


def latency(setup: Setup, folder: Path) -> list[Row]:
    work = trained_work(folder, "vitl")
    model, video = (
        tapjepa.load_model(work=work, device=setup.device_name),
        next(folder.rglob("*.MP4")),
    )
    with av.open(video) as container:
        frames = np.stack(
            [f.to_ndarray(format="rgb24") for f in islice(container.decode(video=0), 32)]
        )
    stream = model.watch(((n / 16, frames[n % 32]) for n in count()), every=1.0)
    large, times = setup.shared("data/ek100_1080p/P08_05_128.mp4"), count(10, 3)
    calls = {
        "alone": parts_alone(work, setup.device_name),
        "`predict`, an array": lambda: model.predict(frames, fps=16),
        "`predict`, a small file": lambda: model.predict(video, 10 + next(times) % 50),
        "`predict`, a 1080p file": lambda: model.predict(large, 2.5),
        "`watch`": lambda: next(stream),
    }
    seconds = in_turn({name: timer(call) for name, call in calls.items()})
    return [
        {
            "call": name,
            "s": median(some),
            "to backbone and probes": ratio_range(some, seconds["alone"]),
        }
        for name, some in seconds.items()
    ]


def an_hour(setup: Setup, folder: Path) -> list[Row]:
    """A tiny backbone, so that an hour at 10 fps takes minutes. History is on."""
    checkpoint = f"backbone.checkpoint={save_checkpoint(TINY, folder / 'tiny.pt')}"
    sets = [
        *TINY_HEADS,
        checkpoint,
        "history.enabled=true",
        "fusion.history=on",
        "probe.replicas=1",
    ]
    shutil.rmtree(folder / "tiny", ignore_errors=True)
    model = tapjepa.load_model(work=trained_work(folder, "tiny", *sets), device=setup.device_name)
    pixels, sizes = np.zeros((360, 640, 3), np.uint8), {}
    for prediction in model.watch(((n / 10, pixels) for n in range(36_000)), every=1.0):
        if prediction.at in (60, 1800, 3600):
            sizes[f"MB at {prediction.at:g} s"] = round(psutil.Process().memory_info().rss / 1e6)
    return [{"call": "`watch`, for an hour"} | sizes]


def measure(setup: Setup) -> list[Row]:
    folder = setup.scratch / "live"
    # The hour goes first, since the memory that ViT-L frees would hide any growth.
    return an_hour(setup, folder) + latency(setup, folder)
