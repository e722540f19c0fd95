"""Finding the run that a training command means, or describing a new one."""

from collections.abc import Iterable
from dataclasses import replace

from tapjepa.core.data.holdout import holdout_fraction
from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.recipe import Recipe, parse_sets
from tapjepa.core.store import lineage
from tapjepa.core.store.lineage import judge
from tapjepa.core.store.runs import Run, describe_run
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tapjepa.probe.schedule import epoch_views


def run_to_train(work: Work, store: TokenStore, name: str, sets: Iterable[str]) -> Run:
    """A run that exists goes on with its own settings, and a new one takes the work folder's.

    `--set` may repeat the settings of a run that exists, and may change its fusion.
    """
    folder = work.run_folder(name)
    old = Run.open(work, folder) if Run.exists(folder) else None
    base = old.recipe if old else work.recipe
    recipe = _resolved(work, base.with_sets(sets))
    recipe.fusion.epochs(recipe.train.epochs)
    judge(lineage.extraction_settings(base), lineage.extraction_settings(recipe)).require_current(
        "Training cannot change the cache",
        "Give that setting to `tapjepa extract`, with a new --work.",
    )
    if missing := set(recipe.extra_gaps) - {*base.extra_gaps, *work.recipe.extra_gaps}:
        raise TapJepaError(
            f"The store has no view {min(missing).name}. Give clip.extra_gaps to `tapjepa "
            "extract`; every run then scores those gaps."
        )
    if old is None:
        return describe_run(work, store, folder, recipe, epoch_views(recipe, recipe.train.epochs))
    judge(lineage.probe_settings(base), lineage.probe_settings(recipe)).require_current(
        f"Run {name} was trained otherwise",
        "Leave that out to resume it, or name a new run with --run.",
    )
    return replace(old, stored=old.stored.model_copy(update={"recipe": recipe}))


def own_settings_note(run: Run, sets: Iterable[str]) -> str | None:
    """What to tell someone who may expect the work folder's settings, where the run's differ."""
    own, given = lineage.probe_settings(run.recipe), parse_sets(sets)
    folders = lineage.probe_settings(_resolved(run.work, run.work.recipe))
    kept = [f"{k}={v}" for k, v in own.items() if v != folders[k] and k not in given]
    return f"Run {run.name} keeps its own settings: {first_few(kept)}." if kept else None


def _resolved(work: Work, recipe: Recipe) -> Recipe:
    """A run states its hold-out outright, so that it keeps its meaning if a split is added."""
    fraction = holdout_fraction(work.annotations, recipe.train.holdout)
    return recipe.updated({"train.holdout": fraction})
