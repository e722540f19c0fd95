"""What each saving costs in accuracy, with real ViT-L tokens. The datasets stand in for EK-100."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.harness import Row, Setup
from benchmarks.stores import fill_store
from benchmarks.study_chart import draw_study
from benchmarks.study_data import suturing_folds, ucf9
from tapjepa.commands.compact import compact
from tapjepa.commands.job_cost import JobCost
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.data.windows import EVALUATION, ClipId
from tapjepa.core.nn.codec import decode
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.request import Request
from tapjepa.core.store.runs import TEST, Run
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import say
from tapjepa.extract.plan import Plan
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.members import Selection
from tapjepa.probe import train as training

SEEDS = 3
"""Each replica is one: they are scored apart."""
COMMON = {"probe.replicas": SEEDS, "train.holdout": 0, "cache.draws": 2, "train.plain_epochs": 0.5}
REFERENCE = "plain + 2 draws, 8 bits, 1 block"
DEEP, LIGHT = "4 blocks, as in `full`", "plain + 1 draw, 4 bits, as in `light`"


class Arm(NamedTuple):
    """How an arm differs from the reference: in its run, and in its store."""

    run: dict[str, object] = {}  # noqa: RUF012
    store: dict[str, object] = {}  # noqa: RUF012
    kept_channels: float = 1.0


ARMS = {
    REFERENCE: Arm(),
    "4 draws, no plain view": Arm({"cache.draws": 4, "cache.plain": False}),
    "plain + 4 draws": Arm({"cache.draws": 4}),
    "plain + 1 draw": Arm({"cache.draws": 1}),
    "plain alone": Arm({"cache.draws": 0}),
    "plain in 1/4 of the epochs": Arm({"train.plain_epochs": 0.25}),
    "plain in 3/4 of the epochs": Arm({"train.plain_epochs": 0.75}),
    "4 bits": Arm(store={"cache.bits": 4}),
    "pooled to 1/8, as in `compact`": Arm(store={"cache.max_tokens": 24}),
    "1/8 of the channels": Arm(kept_channels=1 / 8),
    "75% token dropout": Arm({"train.token_dropout": 0.75}),
    "a probe 1/4 as wide": Arm({"probe.width": 32}),
    "a probe as wide as the tokens": Arm(
        {"probe.width": 0, "probe.heads": 16, "train.learning_rate": 3e-4}
    ),
    DEEP: Arm({"probe.blocks": 4}),
    LIGHT: Arm({"cache.draws": 1}, {"cache.bits": 4}),
}


def slug(settings: dict[str, object]) -> str:
    return "+".join(f"{key.split('.')[1]}={value}" for key, value in settings.items()) or "default"


def as_sets(settings: dict[str, object]) -> list[str]:
    return [f"{key}={str(value).lower()}" for key, value in settings.items()]


def store_of(whole: Work, arm: Arm) -> Work:
    if arm.kept_channels < 1:
        return narrowed(whole, arm.kept_channels)
    if not arm.store:
        return whole
    root = whole.root.with_name(slug(arm.store))
    compact(whole.root, root, as_sets({"cache.max_tokens": 0, "cache.draws": 2} | arm.store))
    return Work.open(root)


def narrowed(whole: Work, fraction: float) -> Work:
    """Every token, projected on the principal components of the first training clips."""
    store = TokenStore(whole)
    buffer, width = store.layout.buffer(1), round(store.layout.width * fraction)

    def tokens_of(clip: ClipId) -> torch.Tensor:
        store.read_into(clip, buffer[0])
        return decode(torch.from_numpy(buffer), store.layout)[0]

    plain = [c for c in store.stored_clips() if (c.split, c.view) == ("train", EVALUATION)]
    sample = torch.cat([tokens_of(clip) for clip in plain[:: max(1, len(plain) // 64)]])
    basis = torch.linalg.eigh(sample.T.cov())[1][:, -width:]
    request = replace(whole.request, recipe=whole.recipe.updated({"cache.draws": 2}))
    layout, root = replace(store.layout, width=width), whole.root.with_name(f"channels={width}")
    return fill_store(
        root, request, layout, lambda clip: (tokens_of(clip) - sample.mean(0)) @ basis
    ).work


def outcomes(run: Run) -> tuple[np.ndarray, list[str]]:
    """[measure, seed, clip]: the action's top-1 and log-loss; and each clip's related group.

    Clips whose action never occurs in training are left out.
    """
    actions, found = run.table(TEST), []
    true = run.classes.columns("action", actions.labels["action"])
    for replica in run.replica_numbers:
        selection = Selection.of(run, run.recipe.fusion)._replace(replicas=[replica])
        ensemble = Fusion([run], run.recipe.fusion, [selection]).ensemble(TEST)
        fused = ensemble.fuse(np.arange(len(actions)), ensemble.mixtures(run.recipe.fusion))
        is_scored = ~np.isnan(fused[:, 0]) & (true >= 0) & (run.classes.counts["action"][true] > 0)
        log_p = run.classes.by_field(ensemble.objective.log_probability(fused[is_scored]))["action"]
        log_p -= np.logaddexp.reduce(log_p, axis=1, keepdims=True)
        own = true[is_scored]
        found.append([100.0 * (log_p.argmax(axis=1) == own), -log_p[np.arange(len(own)), own]])
    scored = actions.take(np.flatnonzero(is_scored))
    related = scored.participant_ids if run.classes.pairs else scored.video_ids
    return np.stack(found, axis=1), related


def paired(differences: np.ndarray, groups: list[str]) -> tuple[float, float, float]:
    """The mean of differences [seed, clip], with a 95% bootstrap over seeds and groups of clips."""
    rng, group = np.random.default_rng(0), np.unique(groups, return_inverse=True)[1]
    seeds, count = len(differences), group.max() + 1
    by_seed = rng.multinomial(seeds, np.full(seeds, 1 / seeds), 2000) / seeds
    by_clip = rng.multinomial(count, np.full(count, 1 / count), 2000)[:, group]
    means = ((by_seed @ differences) * by_clip).sum(axis=1) / by_clip.sum(axis=1)
    return differences.mean(), *np.percentile(means, [2.5, 97.5])


def cost_on_ek100(setup: Setup, arm: Arm) -> tuple[float, float]:
    """The EFLOP and TB of the same choices with ViT-G and one block as wide as its tokens."""
    settings = {"probe.blocks": 1, "cache.draws": 2} | arm.run | arm.store
    settings |= {"cache.max_tokens": 1280} if "cache.max_tokens" in settings else {}
    settings |= {"probe.width": 416} if settings.get("probe.width") else {}
    request = Request(
        Recipe().updated(settings), read_annotations(setup.shared("data/annotations"))
    )
    plan = Plan.of(setup.scratch / "nowhere", request, round(1664 * arm.kept_channels))
    cost = JobCost.of(plan)
    return (cost.extraction_flops + cost.training_flops) / 1e18, plan.needed_bytes / 1e12


def study(setup: Setup, name: str, folds: list[Work]) -> list[Row]:
    options, results, rows = training.Options(setup.device_name, compiled=False), {}, []

    def changes(arm: str, against: str) -> Row:
        top1, loss = (paired(some, groups) for some in results[arm] - results[against])
        return {
            "change": "{:+.1f} [{:+.1f}, {:+.1f}]".format(*top1),
            "change in log-loss": "{:+.2f} [{:+.2f}, {:+.2f}]".format(*loss),
        }

    for arm_name, arm in ARMS.items():
        if arm.run.get("cache.draws", 0) > folds[0].recipe.cache.draws:
            continue
        sets = as_sets(COMMON | arm.run)
        runs = [
            training.train_probes(store_of(w, arm), slug(arm.run), sets, options) for w in folds
        ]
        found, related = zip(*map(outcomes, runs), strict=True)
        results[arm_name], groups = (
            np.concatenate(found, axis=2),
            [g for some in related for g in some],
        )
        top1, loss = results[arm_name].mean(axis=(1, 2))
        flops, size = cost_on_ek100(setup, arm)
        row = {"data": name, "arm": arm_name, "EFLOP": round(flops, 1), "TB": round(size, 2)}
        row |= {"top-1": round(top1, 1), "log-loss": round(loss, 2)}
        rows.append(row | (changes(arm_name, REFERENCE) if arm_name != REFERENCE else {}))
        say(str(rows[-1]))
    return [
        *rows,
        {"data": name, "arm": "`light`'s choices against `full`'s"} | changes(LIGHT, DEEP),
    ]


def measure(setup: Setup) -> list[Row]:
    suturing = study(setup, "suturing", suturing_folds(setup))
    draw_study(suturing[:-1], setup.scratch / "study.png")
    return suturing + study(setup, "ucf9", ucf9(setup))
