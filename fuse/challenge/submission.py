"""From trained runs to the challenge file, with the settings that made it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from tapjepa.core.arrays import Floats
from tapjepa.core.data.labels import Classes, LabelSpace, pair_codes, split_codes
from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.recipe_files import fusion_as_toml, read_settings
from tapjepa.core.store import lineage
from tapjepa.core.store.lineage import judge
from tapjepa.core.store.runs import HOLDOUT, TEST, Run
from tapjepa.core.system.console import say
from tapjepa.core.system.files import write_bytes
from tapjepa.fuse.challenge.writer import LEAST_GAP_SECONDS, Supervision, write_challenge
from tapjepa.fuse.fusion import Fusion

Rows = Literal["test", "validation", "holdout"]


def fusion_settings(runs: Sequence[Run], saved: Path | None, sets: Iterable[str]) -> FusionSettings:
    """The fusion settings: the first run's, overridden by a saved file's and then by `--set`.

    A run that was added with `--balanced` has balance off only for its own scores, so it does not
    count as the first.
    """
    own = next((run for run in runs if not run.came_balanced), runs[0]).recipe
    recipe = own.updated(read_settings(saved) if saved else {}).with_sets(sets)
    fixed, now = (lineage.extraction_settings(r) | lineage.probe_settings(r) for r in (own, recipe))
    judge(fixed, now).require_current(
        "After training only fusion.* can change", "Train a new run with that setting."
    )
    return recipe.fusion


def default_rows(fusion: Fusion) -> Rows:
    """The rows to submit: the test split, or else whatever was kept out of training."""
    if "test" in fusion.annotations.splits:
        return "test"
    say("There is no test split, so the file has the actions that were not trained on.")
    return "validation" if _covers_validation(fusion) else "holdout"


def _covers_validation(fusion: Fusion) -> bool:
    first = fusion.runs[0]
    if first.stored.holdout_split != "validation" or first.recipe.train.splits_anew:
        return False
    return len(fusion.actions(HOLDOUT)) == len(fusion.annotations.split("validation")) > 0


def _settings_path(out: Path) -> Path:
    """Where the settings that made a zip are saved."""
    return out.with_suffix(".fusion.toml")


def write_submission(fusion: Fusion, rows: Rows, out: Path, keep: Path | None = None) -> None:
    """Write the zip, and its settings beside it. `keep` is a file that must not be replaced."""
    part = TEST if rows == "test" else HOLDOUT
    actions, first = fusion.actions(part), fusion.runs[0]
    if any(run.recipe.train.folds for run in fusion.runs):
        raise TapJepaError(
            "A fold scores only the people whom it keeps out, so it gives no challenge file. Train "
            "another run with --set train.folds=0."
        )
    if out.suffix.lower() != ".zip":
        raise TapJepaError(f"--out must end in .zip, and {out} does not.")
    if (
        rows == "validation"
        and "validation" in fusion.annotations.splits
        and not _covers_validation(fusion)
    ):
        raise TapJepaError(
            "--split validation needs a run trained on train alone, and this one trained on part "
            "of validation or holds out other actions. Train another with --set train.holdout=1."
        )
    if not len(actions):
        lacking = "test split" if rows == "test" else "action that was not trained on"
        raise TapJepaError(
            f"{first.work.root} has no {lacking}. Add one and extract it, or put the run to use "
            "with `tapjepa predict` or `tapjepa export`."
        )
    _require_challenge_gap(fusion, rows)
    saved, text = _settings_path(out), fusion_as_toml(fusion.fit.settings).encode()
    if keep and saved.exists() and saved.samefile(keep) and saved.read_bytes() != text:
        raise TapJepaError(f"The settings of {out} would replace {keep}. Give another --out.")
    for run in fusion.runs:
        if diverged := run.replicas_that_are("diverged"):
            say(f"Leaving out the replicas of {run.name} that diverged: {first_few(diverged)}.")
    notes = [first.shared_videos_note(), *(run.newer_data_note() for run in fusion.runs)]
    for note in filter(None, notes):
        say(note)
    if unseen := fusion.ensemble(part).count_without_clip(len(actions)):
        say(f"{unseen} {rows} actions have no clip, and get the training prior.")
    scores, classes = fusion.scores(part), fusion.ensemble().classes
    today = first.work.annotations
    has_todays_classes = (
        fusion.space == today.space and classes.annotated.sizes == today.space.sizes
    )
    if today.layout == "plain" and not has_todays_classes:
        scores, classes = _renumbered(scores, classes, fusion.space, today.space)
    write_challenge(out, actions.ids, scores, classes, _supervision(fusion))
    write_bytes(saved, text)


def _require_challenge_gap(fusion: Fusion, rows: Rows) -> None:
    """Refuse an EK-100 test file whose gap is shorter than the challenge allows.

    A validation file may be for a study, so it gets only a warning.
    """
    first = fusion.runs[0]
    if fusion.annotations.layout != "epic" or first.recipe.clip.gap >= LEAST_GAP_SECONDS:
        return
    breach = (
        f"Run {first.name} has clip.gap={first.recipe.clip.gap:g}, and the challenge allows no "
        f"frame from the last {LEAST_GAP_SECONDS:g} s before an action."
    )
    if rows == "test":
        raise TapJepaError(
            f"{breach} Extract into another --work with clip.gap={LEAST_GAP_SECONDS:g}, or judge "
            "this run with `tapjepa compare`."
        )
    say(f"{breach} Its figures cannot be compared with the challenge's.")


def _supervision(fusion: Fusion) -> Supervision:
    if levels := fusion.settings.supervision:
        return Supervision(*levels)
    return Supervision.of(any(run.stored.trained_on_validation for run in fusion.runs))


def _renumbered(
    scores: Floats, classes: Classes, own: LabelSpace, today: LabelSpace
) -> tuple[Floats, Classes]:
    """The scores under today's class numbers, by which the file will be read.

    A class that the runs do not know ranks last, and a class that has left the dataset is dropped.
    """
    fields, counts, columns, numbers = classes.by_field(scores), {}, [], {}
    for field, names in today.names.items():
        places = {name: number for number, name in enumerate(names)}
        known = own.names[field][: len(classes.counts[field])]
        numbers[field] = np.array([places.get(name, -1) for name in known])
        is_kept = numbers[field] >= 0
        column = np.repeat(fields[field].min(axis=1, keepdims=True) - 1, len(names), axis=1)
        column[:, numbers[field][is_kept]] = fields[field][:, is_kept]
        counts[field] = np.zeros(len(names), np.int64)
        columns.append(column)
    if not classes.pairs:
        return np.hstack(columns), Classes(counts, [])
    verbs, nouns = split_codes(classes.labels["action"])
    verbs, nouns = numbers["verb"][verbs], numbers["noun"][nouns]
    kept = np.flatnonzero((verbs >= 0) & (nouns >= 0))
    if not len(kept):
        raise TapJepaError("None of the run's actions is among today's classes. Train a new run.")
    codes, order = np.unique(pair_codes(verbs[kept], nouns[kept]), return_index=True)
    counts["action"] = np.zeros(len(codes), np.int64)
    columns.append(fields["action"][:, kept[order]])
    return np.hstack(columns), Classes.with_pairs(counts, codes)
