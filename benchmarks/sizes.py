"""`fast`'s training on 100, 300 and all suturing actions, against a linear model and a grid."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import tapjepa
from benchmarks.folds import SEEDS, extracted
from benchmarks.harness import Row, Setup
from benchmarks.study_data import suturing
from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.holdout import fold_participants
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.store.runs import TEST
from tapjepa.core.store.work import Work
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.members import Selection
from tapjepa.probe.training import run as training

SIZES, BATCHES, RATES = (100, 300, 999), (8, 32), (1.5e-3, 5e-3, 1.5e-2)
PENALTIES = (0.1, 1, 10, 100, 1000)


def probe_hits(
    setup: Setup, work: Work, batch: int | str
) -> dict[tuple[object, float], np.ndarray]:
    """The mean hits of single probes, by batch and rate. Each seed is a replica."""
    sets = ["train.holdout=0", f"train.batch_clips={batch}", f"probe.replicas={SEEDS}"]
    if batch != "auto":
        rates = ",".join(map(str, RATES * SEEDS))
        sets += [f"probe.replicas={SEEDS * len(RATES)}", f"train.learning_rate={rates}"]
    options = training.Options(setup.device_name, recipe="fast")
    (run,) = training.train_probes(work, f"batch-{batch}", sets, options)
    hits, rates = defaultdict(list), run.recipe.train.rates
    for replica in run.converged_replicas():
        alone = Selection.of(run, run.recipe.fusion)._replace(replicas=[replica])
        results = Fusion([run], run.recipe.fusion, [alone]).results(TEST)
        hits[batch, rates[replica % len(rates)]].append(results.hits("top1")["action"])
    return {arm: np.mean(seeds, axis=0) for arm, seeds in hits.items()}


def linear_hits(
    means: dict[str, np.ndarray], train: Actions, test: Actions, penalty: float
) -> np.ndarray:
    model = make_pipeline(StandardScaler(), LogisticRegression(C=1 / penalty, max_iter=500))
    model.fit([means[name] for name in train.ids], train.labels["action"])
    return model.predict([means[name] for name in test.ids]) == test.labels["action"]


def measure(setup: Setup) -> list[Row]:
    dataset = suturing(setup)
    store, everything = extracted(setup, dataset, "fast"), dataset.annotations.split("train")
    actions = everything.take(np.flatnonzero(everything.start_ns >= SECOND_NS))
    reader = tapjepa.open_tokens(store.root, "train")
    means, rows = {name: reader.read(name).encoder.mean(0) for name in actions.ids}, []
    for size in SIZES:
        hits = defaultdict(list)
        for fold, surgeons in enumerate(fold_participants(dataset.annotations, 4)):
            is_tested = np.isin(actions.participant_ids, surgeons)
            chosen = np.random.default_rng(fold).permutation(np.flatnonzero(~is_tested))[:size]
            train, test = actions.take(np.sort(chosen)), actions.take(np.flatnonzero(is_tested))
            annotations = replace(dataset.annotations, splits={"train": train, "test": test})
            root = store.root.with_name(f"size{size}-fold{fold}")
            work = replace(
                store, root=root, request=replace(store.request, annotations=annotations)
            )
            for batch in ("auto", *BATCHES):
                for (own, rate), found in probe_hits(setup, work, batch).items():
                    hits["shipped" if own == "auto" else f"{own}, {rate}"].append(found)
            for penalty in PENALTIES:
                hits[penalty].append(linear_hits(means, train, test, penalty))
        top1 = {arm: round(100 * np.concatenate(folds).mean(), 1) for arm, folds in hits.items()}
        # The penalty is tuned in hindsight, which can only flatter the linear model.
        linear = max(top1.pop(penalty) for penalty in PENALTIES)
        rows.append({"actions": size if size < len(actions) else "all", "linear": linear} | top1)
    return rows
