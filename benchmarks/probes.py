"""`fast`'s probes as shipped against `light`'s, on `fast`'s tokens, over folds of participants."""

from benchmarks.folds import SEEDS, cross_validated, extracted, top1
from benchmarks.harness import Row, Setup
from benchmarks.study_data import gtea, suturing


def measure(setup: Setup) -> list[Row]:
    rows = []
    for dataset, folds, seeds in ((suturing(setup), 4, SEEDS), (gtea(setup), 7, 1)):
        work = extracted(setup, dataset, "fast")
        shipped = [
            cross_validated(setup, work, folds, "fast", f"train.seed={seed}")[0]
            for seed in range(seeds)
        ]
        arms = {
            "`fast`, as shipped": shipped,
            "One of its replicas": cross_validated(
                setup, work, folds, "fast", "train.seed=0", by="replica"
            ),
            "One replica of `light`": cross_validated(
                setup, work, folds, "light", "probe.replicas=1"
            ),
        }
        for name, results in arms.items():
            rows.append(
                {"data": dataset.name, "probes": name, "top-1": str(top1(results))}
                | {
                    "change": str(top1(results, shipped)),
                    "reserved": str(top1(results, only=dataset.reserved)),
                }
                | {"each": ", ".join(f"{top1([one]).value:.1f}" for one in results)}
            )
    return rows
