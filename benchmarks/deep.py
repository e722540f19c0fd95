"""Whether an inner block serves `full`'s four-block probes too. They are 128 wide here."""

from benchmarks.folds import cross_validated, extracted, top1
from benchmarks.harness import Row, Setup
from benchmarks.study_data import suturing

NARROW = ["probe.width=128", "probe.heads=4", "probe.replicas=1", "train.learning_rate=1e-3"]


def measure(setup: Setup) -> list[Row]:
    dataset, results = suturing(setup), {}
    for depth in (1, 0.67):
        work = extracted(setup, dataset, "full", "cache.draws=0", f"backbone.depth={depth}")
        results[depth] = cross_validated(setup, work, 4, "full", *NARROW)
    return [
        {"depth": depth, "top-1": str(top1(own)), "change": str(top1(own, results[1]))}
        for depth, own in results.items()
    ]
