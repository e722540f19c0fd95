"""Continuous anticipation with `fast` as shipped, over folds of participants, and what it costs."""

import time
from collections.abc import Iterator
from functools import partial
from itertools import groupby, islice
from statistics import median

import av
import numpy as np

import tapjepa
from benchmarks.folds import SEEDS, cross_validated, extracted, top1
from benchmarks.harness import Row, Setup, in_turn, ratio_range
from benchmarks.study_data import GTEA_FPS, Dataset, gtea, suturing, written
from tapjepa.commands.compare.continuous import outcomes_of
from tapjepa.core.store.runs import open_folds
from tapjepa.core.store.work import Work
from tapjepa.fuse.continuous.figures import NO_VIDEO, among, measures

CONTINUOUS = "continuous.enabled=true"


def gtea_actions(setup: Setup) -> Dataset:
    """GTEA with a row for each stretch of one verb."""
    dataset, rows = gtea(setup), []
    for video in sorted(dataset.annotations.video_ids):
        labels, frame = next(dataset.videos.rglob(f"{video}.txt")).read_text().split(), 0
        for label, same in groupby(labels):
            first, frame = frame, frame + len(list(same))
            if label != "background":
                rows.append(
                    [video, f"{first / GTEA_FPS:.4f}", f"{frame / GTEA_FPS:.4f}", label, video]
                )
    return dataset._replace(name="GTEA actions", annotations=written(setup, "gtea-actions", rows))


def delays(model: tapjepa.Model, frames: list[tuple[float, np.ndarray]]) -> list[float]:
    """Frames are handed over at their own times. Each delay is from a cut-off to its answer."""

    def camera() -> Iterator[tuple[float, np.ndarray]]:
        for seconds, pixels in frames:
            time.sleep(max(0, started + seconds - time.perf_counter()))
            yield seconds, pixels

    started = time.perf_counter()
    return [time.perf_counter() - started - (p.at - 1) for p in model.watch(camera(), live=True)]


def speed(setup: Setup, dataset: Dataset, work: Work) -> list[Row]:
    """The first fold's models, on the first 30 s of a video that they did not train on."""
    runs = {"with": "fast+seed=0", "without": "fast+seed=0+enabled=false"}
    how = {"work": work.root, "device": setup.device_name, "products": "int8"}
    models = {
        k: tapjepa.load_model(run=work.run_folder(v) / "fold0", **how) for k, v in runs.items()
    }
    with av.open(next(dataset.videos.rglob("Suturing_B001_capture1.avi"))) as video:
        decoded = enumerate(islice(video.decode(video=0), 900))
        frames = [(number / 30, frame.to_ndarray(format="rgb24")) for number, frame in decoded]

    def seconds_each(model: tapjepa.Model) -> float:
        started = time.perf_counter()
        count = len(list(model.watch(frames)))
        return (time.perf_counter() - started) / count

    seconds = in_turn({name: partial(seconds_each, model) for name, model in models.items()}, 5)
    late = delays(models["with"], frames)
    figures = {
        "Seconds a prediction": median(seconds["with"]),
        "The same without the new outputs": median(seconds["without"]),
        "Their ratio": ratio_range(seconds["with"], seconds["without"]),
        "Live answers in 30 s": len(late),
        "Median and worst delay, s": f"{median(late):.2f}, {max(late):.2f}",
    }
    return [{"data": dataset.name, "figure": name, "all": n} for name, n in figures.items()]


def measure(setup: Setup) -> list[Row]:
    rows = []
    for dataset, folds, seeds in ((suturing(setup), 4, SEEDS), (gtea_actions(setup), 7, 1)):
        work = extracted(setup, dataset, "fast", CONTINUOUS)
        with_grid, without = (
            [
                cross_validated(setup, work, folds, "fast", f"train.seed={seed}", *sets)[0]
                for seed in range(seeds)
            ]
            for sets in ([], ["continuous.enabled=false"])
        )
        model, baseline = outcomes_of(open_folds(work, work.run_folder("fast+seed=0")), "holdout")
        columns = {
            "all": model,
            "reserved": among(model, "participant", dataset.reserved),
            NO_VIDEO: baseline,
        }
        for line in zip(*map(measures, columns.values()), strict=True):
            figures = dict(zip(columns, map(str, line), strict=True))
            rows.append({"data": dataset.name, "figure": line[0].title} | figures)
        for title, minus in (("Top-1 at 1 s", None), ("Its change from training without", without)):
            rows.append(
                {"data": dataset.name, "figure": title, "all": str(top1(with_grid, minus))}
                | {"reserved": str(top1(with_grid, minus, dataset.reserved))}
            )
        if dataset.name == "suturing":
            remembering = cross_validated(setup, work, folds, "fast", "history.enabled=true")
            change = top1(remembering, with_grid[:1])
            rows.append({"data": dataset.name, "figure": "With history", "all": str(change)})
            rows += speed(setup, dataset, work)
    return rows
