"""From trained runs to the challenge file, with the settings that made it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import orjson

from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.recipe import FusionSettings, differences, read_settings
from tapjepa.core.scoring.metrics import format_table
from tapjepa.core.store.runs import Run
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import say
from tapjepa.core.system.files import write_bytes
from tapjepa.fuse.balance import final_scores, given_balances
from tapjepa.fuse.challenge import Supervision, write_challenge
from tapjepa.fuse.ensemble import Ensemble
from tapjepa.fuse.holdout import Holdout, members_of


def open_runs(work: Work, names: Sequence[str]) -> list[Run]:
    """A name is a run of `work`. A path is the folder of a run in any work folder."""
    runs = []
    for name in names:
        folder = Path(name).absolute()
        home = Work.open(folder.parent.parent) if "/" in name else work
        runs.append(Run.open(home, folder.name if "/" in name else name))
    return runs


def fusion_settings(run: Run, saved: Path | None, sets: Iterable[str]) -> FusionSettings:
    """The run's own settings, then those of a file, then `--set`."""
    recipe = run.recipe.updated(read_settings(saved) if saved else {}).with_sets(sets)
    fixed = recipe.flat("backbone", "clip", "cache", "probe", "train")
    if changes := differences(run.recipe.flat(), fixed):
        raise TapJepaError(f"After training only fusion.* can change: {first_few(changes, '; ')}.")
    return recipe.fusion


def write_submission(holdout: Holdout, split: Literal["test", "validation"], out: Path) -> None:
    runs = holdout.runs
    actions = runs[0].work.annotations.split(split)
    if out.suffix.lower() != ".zip":
        raise TapJepaError(f"--out must end in .zip, and {out} does not.")
    if not len(actions):
        raise TapJepaError(f"{runs[0].work.root} has no {split} split. Extract it first.")
    if split == "validation" and len(holdout.rows) < len(actions):
        raise TapJepaError(
            "--split validation needs a run trained on train alone, and this one trained on part "
            "of validation. Train another with --set train.holdout=1."
        )
    for run in runs:
        if diverged := run.diverged_replicas():
            say(f"Leaving out the replicas of {run.name} that diverged: {first_few(diverged)}.")

    settings, classes = holdout.fit.settings, holdout.ensemble.classes
    scores = holdout.fit.out_of_fold
    if split == "test":
        rows = np.arange(len(actions))
        ensemble = Ensemble([members_of(run, "test", settings, rows) for run in runs])
        scores = ensemble.fuse(rows, ensemble.mixtures(settings))
        if unseen := np.count_nonzero(np.isnan(scores[:, 0])):
            say(f"{unseen} test actions have no clip, and get the training prior.")
        scores = final_scores(scores, classes, given_balances(settings))
    supervision = Supervision.of(any(run.trained_on_validation for run in runs))
    write_challenge(out, actions.narration_ids, scores, classes, supervision)
    write_bytes(out.with_suffix(".fusion.toml"), _as_toml(settings).encode())


def holdout_table(holdout: Holdout) -> str:
    actions = holdout.actions
    if not len(actions):
        return "No action was held out, so there is no table and nothing was fitted."
    overall = {step: figures["overall"] for step, figures in holdout.figures.items()}
    return (
        f"Held-out MT5R on {len(actions):,} actions of {len(set(actions.video_ids))} videos, "
        f"with 95% intervals over videos\n{format_table('', overall)}"
    )


def _as_toml(settings: FusionSettings) -> str:
    lines = ["[fusion]"]
    for key, value in settings.model_dump(mode="json", exclude_none=True).items():
        entries = (
            {f"{key}.{f}": v for f, v in value.items()} if type(value) is dict else {key: value}
        )
        lines += [f"{name} = {orjson.dumps(entry).decode()}" for name, entry in entries.items()]
    return "\n".join(lines) + "\n"
