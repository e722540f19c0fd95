"""The training run: check the store and the run's name, then do what is left to do."""

import math
import re
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace

from tapjepa.core.errors import StoreError, TapJepaError, first_few
from tapjepa.core.nn.devices import choose_device
from tapjepa.core.recipe import Recipe, differences
from tapjepa.core.store.runs import Run
from tapjepa.core.store.tokens import TokenStore, pending_views
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import say
from tapjepa.core.system.files import remove_abandoned
from tapjepa.core.system.locks import locked
from tapjepa.core.system.processes import CACHE_GB, Rank
from tapjepa.probe.group import from_first, process_group
from tapjepa.probe.loop import Loop
from tapjepa.probe.schedule import Schedule, describe_run
from tapjepa.probe.scoring import Scorer, scored_views
from tapjepa.probe.step import Engine
from tapjepa.probe.stream import TokenStream


@dataclass(frozen=True)
class Options:
    device: str = "auto"
    replicas: str | None = None
    compiled: bool | None = None
    cache_gb: float = CACHE_GB


def train_probes(work: Work, name: str, sets: Iterable[str], options: Options) -> Run:
    recipe = _training_recipe(work, sets)
    numbers = parse_replicas(options.replicas, recipe.probe.replicas)
    store = TokenStore(work)
    store.require_complete(pending_views(replace(work, recipe=recipe)))
    run, rank = _stored_or_new(describe_run(work, name, recipe)), Rank.in_job()
    schedule, views = Schedule.of(run, store), scored_views(run, store)
    device = choose_device(options.device)
    engine = Engine(recipe, store.layout, run.classes, device, len(numbers), options.compiled)
    # The name is taken only now that the settings are known to work.
    with locked(work.lock_file("runs")):
        if _stored_or_new(run) is run:
            run.save()

    clips = schedule.clips + sum(map(len, views.values()))
    fits = clips * store.layout.dtype.itemsize <= options.cache_gb * 1e9
    share = math.ceil(min(recipe.train.batch_clips, clips) / rank.total)
    scorer = Scorer(run, views, engine, TokenStream(store, device, share, keep=fits))
    with process_group(device), ExitStack() as locks:
        for number in numbers if rank.number == 0 else ():
            lock = work.lock_file(f"train-{name}-{number}")
            locks.enter_context(locked(lock, f"training replica {number} of run {name}"))
            remove_abandoned(run.replica_folder(number), older_than_seconds=0)
        if unfinished := from_first([n for n in numbers if run.status(n) == "unfinished"]):
            Loop(unfinished, schedule, scorer).train()
        finished = from_first([n for n in numbers if run.status(n) == "finished"])
        if stale := from_first(scorer.outdated(finished)):
            scorer.score_again(stale)
    if not finished:
        raise TapJepaError("Every replica diverged. Train a new run with a lower learning rate.")
    if rank.number == 0:
        lead = "Done" if unfinished or stale else "Nothing to do"
        say(f"{lead}: {len(finished)} of {len(numbers)} replicas are trained in {run.folder}.")
    return run


def _training_recipe(work: Work, sets: Iterable[str]) -> Recipe:
    recipe = work.recipe.with_sets(sets)
    fixed = recipe.flat("backbone", "clip", "cache")
    if recipe.cache.draws <= work.recipe.cache.draws:
        del fixed["cache.draws"]
    if changes := differences(work.recipe.flat(), fixed):
        raise TapJepaError(
            f"Training cannot change the cache: {first_few(changes, '; ')}. "
            "Give that setting to `extract` or `compact`."
        )
    recipe.fusion.epochs(recipe.train.epochs)
    return recipe


def _stored_or_new(run: Run) -> Run:
    if not Run.exists(run.work, run.name):
        return run
    stored = Run.open(run.work, run.name)
    settings = run.recipe.flat("probe", "train") | {"cache.draws": run.recipe.cache.draws}
    if changes := differences(stored.recipe.flat(), settings):
        raise StoreError(
            f"Run {run.name} was trained otherwise: {first_few(changes, '; ')}. "
            "Give those settings again, or name a new run with --run."
        )
    return stored


def parse_replicas(text: str | None, count: int) -> list[int]:
    """`0-3` or `0,2,5-7`, counted from 0."""
    numbers: set[int] = set()
    for part in (text or f"0-{count - 1}").split(","):
        match = re.fullmatch(r"(\d+)(?:-(\d+))?", part.strip())
        if not match or not int(match[1]) <= int(match[2] or match[1]) < count:
            raise TapJepaError(f"--replicas takes numbers from 0 to {count - 1}, as in 0-3 or 0,2.")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(numbers)
