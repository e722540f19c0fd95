"""From trained runs to the challenge file, with the settings that made it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.recipe_files import fusion_as_toml, read_settings
from tapjepa.core.store import lineage
from tapjepa.core.store.lineage import judge
from tapjepa.core.store.runs import HOLDOUT, TEST, Run
from tapjepa.core.system.console import say
from tapjepa.core.system.files import write_bytes
from tapjepa.fuse.challenge import Supervision, write_challenge
from tapjepa.fuse.fusion import Fusion

Rows = Literal["test", "validation", "holdout"]


def fusion_settings(runs: Sequence[Run], saved: Path | None, sets: Iterable[str]) -> FusionSettings:
    """The first run's own settings, then those of a file, then `--set`."""
    own = runs[0].recipe
    recipe = own.updated(read_settings(saved) if saved else {}).with_sets(sets)
    fixed, now = (lineage.extraction_settings(r) | lineage.probe_settings(r) for r in (own, recipe))
    judge(fixed, now).require_current(
        "After training only fusion.* can change", "Train a new run with that setting."
    )
    return recipe.fusion


def default_rows(fusion: Fusion) -> Rows:
    """The test split; or without one, whatever was kept out of training."""
    if "test" in fusion.annotations.splits:
        return "test"
    say("There is no test split, so the file has the actions that were not trained on.")
    return "validation" if _covers_validation(fusion) else "holdout"


def _covers_validation(fusion: Fusion) -> bool:
    if fusion.runs[0].stored.holdout_split != "validation":
        return False
    return len(fusion.actions(HOLDOUT)) == len(fusion.annotations.split("validation")) > 0


def settings_path(out: Path) -> Path:
    """Where the settings that made a zip are saved."""
    return out.with_suffix(".fusion.toml")


def write_submission(fusion: Fusion, rows: Rows, out: Path, keep: Path | None = None) -> None:
    """Write the zip, and its settings beside it. `keep` is a file that must not be replaced."""
    part = TEST if rows == "test" else HOLDOUT
    actions, first = fusion.actions(part), fusion.runs[0]
    if out.suffix.lower() != ".zip":
        raise TapJepaError(f"--out must end in .zip, and {out} does not.")
    if (
        rows == "validation"
        and "validation" in fusion.annotations.splits
        and not _covers_validation(fusion)
    ):
        raise TapJepaError(
            "--split validation needs a run trained on train alone, and this one trained on part "
            "of validation. Train another with --set train.holdout=1."
        )
    if not len(actions):
        lacking = "test split" if rows == "test" else "action that was not trained on"
        raise TapJepaError(
            f"{first.work.root} has no {lacking}. Add one and extract it, or put the run to use "
            "with `tapjepa predict` or `tapjepa export`."
        )
    saved, text = settings_path(out), fusion_as_toml(fusion.fit.settings).encode()
    if keep and saved.exists() and saved.samefile(keep) and saved.read_bytes() != text:
        raise TapJepaError(f"The settings of {out} would replace {keep}. Give another --out.")
    for run in fusion.runs:
        if diverged := run.replicas_that_are("diverged"):
            say(f"Leaving out the replicas of {run.name} that diverged: {first_few(diverged)}.")
    if note := first.shared_videos_note():
        say(note)
    if unseen := fusion.ensemble(part).count_without_clip(len(actions)):
        say(f"{unseen} {rows} actions have no clip, and get the training prior.")
    supervision = Supervision.of(any(run.stored.trained_on_validation for run in fusion.runs))
    classes = fusion.ensemble().classes
    write_challenge(out, actions.ids, fusion.scores(part), classes, supervision)
    write_bytes(saved, text)
