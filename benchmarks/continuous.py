"""Continuous anticipation with `fast` as shipped, over folds of participants, and what it costs."""

from itertools import groupby

from benchmarks.folds import SEEDS, cross_validated, extracted, top1
from benchmarks.harness import Row, Setup
from benchmarks.study_data import GTEA_FPS, Dataset, gtea, suturing, written
from tapjepa.commands.compare_continuous import outcomes_of
from tapjepa.core.store.runs import open_folds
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


def measure(setup: Setup) -> list[Row]:
    rows = []
    for dataset, folds in ((suturing(setup), 4), (gtea_actions(setup), 7)):
        work = extracted(setup, dataset, "fast", CONTINUOUS)
        with_grid, without = (
            [
                cross_validated(setup, work, folds, "fast", f"train.seed={seed}", *sets)[0]
                for seed in range(SEEDS)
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
    return rows
