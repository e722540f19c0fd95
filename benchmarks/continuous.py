"""Continuous anticipation with `fast` as shipped, over folds of participants, and what it costs."""

import time
from collections.abc import Iterator, Sequence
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
from tapjepa.core.scoring.metrics import Figure
from tapjepa.core.store.runs import open_folds
from tapjepa.core.store.work import Work
from tapjepa.fuse.continuous.figures import NO_VIDEO, Measure, Outcomes, among, measures
from tapjepa.fuse.results import Results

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


def mean_measures(seeds: list[Outcomes]) -> Iterator[Measure]:
    """Each figure and the ends of its interval, as means over the seeds."""
    for line in zip(*map(measures, seeds), strict=True):
        yield line[0]._replace(figure=Figure(*np.mean([one.figure for one in line], axis=0)))


def whole_videos(dataset: Dataset, work: Work, seeds: int) -> Iterator[Row]:
    runs = [open_folds(work, work.run_folder(f"fast+seed={seed}")) for seed in range(seeds)]
    models, baselines = zip(*(outcomes_of(folds, "holdout") for folds in runs), strict=True)
    columns = {
        "all": models,
        "reserved": [among(model, "participant", dataset.reserved) for model in models],
        NO_VIDEO: baselines,
    }
    for line in zip(*map(mean_measures, columns.values()), strict=True):
        figures = dict(zip(columns, map(str, line), strict=True))
        yield {"data": dataset.name, "figure": line[0].title} | figures


def before_actions(
    setup: Setup, dataset: Dataset, work: Work, folds: int, seeds: int
) -> Iterator[Row]:
    def trained(*sets: str, fusion_sets: Sequence[str] = ()) -> Results:
        return cross_validated(setup, work, folds, "fast", *sets, fusion_sets=fusion_sets)[0]

    with_grid, without = (
        [trained(f"train.seed={seed}", *sets) for seed in range(seeds)]
        for sets in ([], ["continuous.enabled=false"])
    )
    changes = {
        "Top-1 at 1 s": (with_grid, None),
        "Its change from training without": (with_grid, without),
    }
    if dataset.name == "suturing":
        for use in ("auto", "on"):
            remembering = trained("history.enabled=true", fusion_sets=[f"fusion.history={use}"])
            changes[f"Its change with history, {use}"] = [remembering], with_grid[:1]
    for title, (results, minus) in changes.items():
        yield {
            "data": dataset.name,
            "figure": title,
            "all": str(top1(results, minus)),
            "reserved": str(top1(results, minus, dataset.reserved)),
        }


def measure(setup: Setup) -> list[Row]:
    rows: list[Row] = []
    for dataset, folds, seeds in ((suturing(setup), 4, SEEDS), (gtea_actions(setup), 7, 1)):
        work = extracted(setup, dataset, "fast", CONTINUOUS)
        rows += before_actions(setup, dataset, work, folds, seeds)
        rows += whole_videos(dataset, work, seeds)
        if dataset.name == "suturing":
            rows += speed(setup, dataset, work)
    return rows
