"""Finding the run that a training command means, or describing a new one."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.recipe import DIVISION_SETTINGS, Recipe, parse_sets
from tapjepa.core.recipe_files import recipe_settings
from tapjepa.core.sizing import sized
from tapjepa.core.store import lineage
from tapjepa.core.store.lineage import judge
from tapjepa.core.store.new_run import describe_run
from tapjepa.core.store.replicas import EpochEntry
from tapjepa.core.store.runs import Run, fold_folders
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tapjepa.probe.training.schedule import epoch_views


def asked_settings(recipe_name: str | None, sets: Iterable[str]) -> dict[str, Any]:
    """The settings that a command asks for: a recipe's probe, train and fusion; then `--set`.

    The recipe's hold-out settings, and its fusion settings that do not shape training, count only
    if its file states them.
    """
    asked: dict[str, Any] = {}
    if recipe_name:
        stated = recipe_settings(recipe_name)
        for key, value in Recipe().updated(stated).flat("probe", "train", "fusion").items():
            is_kept = key in DIVISION_SETTINGS or key.startswith("fusion.")
            is_stated = any(f"{name}.".startswith(f"{key}.") for name in stated)
            if is_stated or not is_kept or key == "fusion.last_fraction":
                asked[key] = value
    asked |= parse_sets(sets)
    # One way of dividing people (folds, or named participants) replaces the other.
    if asked.get("train.folds") or asked.get("train.holdout_participants"):
        asked = {"train.folds": 0, "train.holdout_participants": []} | asked
    return asked


def runs_to_train(work: Work, store: TokenStore, name: str, asked: Mapping[str, Any]) -> list[Run]:
    """The run of this name, or its folds.

    An existing run goes on with its own settings, and a new run takes the work folder's. For an
    existing run, `asked` may repeat its settings, and may change only its fusion.
    """
    folder = work.run_folder(name)
    old = [Run.open(work, f) for f in fold_folders(folder) or [folder] if Run.exists(f)]
    base = old[0].recipe if old else work.recipe
    recipe = base.updated(asked)
    if old:
        # What `auto` means may have moved since the run began.
        recipe = recipe.updated(
            {k: v for k, v in base.flat("probe", "train").items() if asked.get(k) == "auto"}
        )
    recipe = sized(recipe, work.annotations, store.layout.width)
    recipe.fusion.epochs(recipe.train.epoch_count)
    _require_in_store(work, base, recipe)
    if old:
        judge(lineage.probe_settings(base), lineage.probe_settings(recipe)).require_current(
            f"Run {name} was trained otherwise",
            "Leave that out to resume it, or name a new run with --run.",
        )
        _require_test_scores(name, old, recipe)
    runs = {
        run.folder: replace(run, stored=run.stored.model_copy(update={"recipe": recipe}))
        for run in old
    }
    folders = [folder / f"fold{number}" for number in range(recipe.train.folds)] or [folder]
    if 0 < len(old) < len(folders) and old[0].newer_data_note():
        raise TapJepaError(
            f"Run {name} lacks some folds, and the rows that they were cut from have been edited. "
            "Name a new run with --run."
        )
    views = epoch_views(recipe, recipe.train.epoch_count)
    return [
        runs.get(own) or describe_run(work, store, own, recipe, views, fold)
        for fold, own in enumerate(folders)
    ]


def _require_test_scores(name: str, runs: list[Run], recipe: Recipe) -> None:
    """Refuse to start fusing an epoch whose test scores and probes the run did not keep."""
    first = recipe.test_epochs.start
    replicas = [run.replica(n) for run in runs for n in range(recipe.probe.replicas)]
    if first < runs[0].recipe.test_epochs.start and any(
        len(replica.log(EpochEntry)) >= first and not replica.keeps_probe(first)
        for replica in replicas
    ):
        raise TapJepaError(
            f"Run {name} kept neither the probes nor the test scores of epoch {first}, so it "
            "cannot fuse that one. Name a new run with --run."
        )


def own_settings_note(run: Run, asked: Mapping[str, Any]) -> str | None:
    """A note for the user, if a run's own settings differ from the work folder's."""
    own = lineage.probe_settings(run.recipe)
    folders = lineage.probe_settings(run.work.recipe)
    kept = [f"{k}={v}" for k, v in own.items() if folders[k] not in (v, "auto") and k not in asked]
    return f"Run {run.name} keeps its own settings: {first_few(kept)}." if kept else None


def _require_in_store(work: Work, base: Recipe, recipe: Recipe) -> None:
    judge(lineage.extraction_settings(base), lineage.extraction_settings(recipe)).require_current(
        "Training cannot change the cache",
        "Give that setting to `tapjepa extract`, with a new --work.",
    )
    if missing := set(recipe.extra_gaps) - {*base.extra_gaps, *work.recipe.extra_gaps}:
        raise TapJepaError(
            f"The store has no view {min(missing).name}. Give clip.extra_gaps to `tapjepa "
            "extract`; every run then scores those gaps."
        )
