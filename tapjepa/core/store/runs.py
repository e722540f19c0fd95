"""A run: its settings, its classes, its hold-out, and what its probes were made from."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import orjson
from pydantic import Field

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import Actions, Annotations, Split
from tapjepa.core.data.edits import describe_edits
from tapjepa.core.data.holdout import (
    videos_also_in_train,
)
from tapjepa.core.data.labels import Classes
from tapjepa.core.data.moments import Moments
from tapjepa.core.data.windows import EVALUATION, ClipId, View, clip_ids
from tapjepa.core.errors import StoreError, TapJepaError, first_few
from tapjepa.core.recipe import FusionSettings, Recipe
from tapjepa.core.scoring.outputs import Outputs
from tapjepa.core.store import lineage, old_formats, run_rows
from tapjepa.core.store.documents import Document
from tapjepa.core.store.lineage import Facts, judge_overlap
from tapjepa.core.store.replicas import ReplicaFolder, ScoreFile
from tapjepa.core.store.tokens import TokenStore, has_store
from tapjepa.core.store.work import Work


class Part(NamedTuple):
    """What one file of scores covers: the held-out or the test videos, in one view."""

    rows: Literal["holdout", "test"]
    view: View = EVALUATION

    def __str__(self) -> str:
        return self.rows if self.view == EVALUATION else f"{self.rows}-{self.view.name}"


HOLDOUT, TEST = Part("holdout"), Part("test")
WHOLE_DATASET = "the rows that were split anew"


class RunDocument(Document, frozen=True):
    """run.json: a run's settings, classes and hold-out, and the origin of its probes."""

    if_lost: ClassVar[str] = (
        "Without it nothing tells what made the run's probes. Delete the run's folder, or name "
        "a new run with --run."
    )

    recipe: Recipe
    classes: Classes
    holdout_split: Split
    holdout_rows: list[int]
    """The rows of `holdout_split` that are scored and not trained on."""
    trained_on_validation: bool
    left_out_videos: list[str]
    """The videos that were skipped when training began. They stay out, even once extracted."""
    origin: Facts
    copied_videos: list[str] = Field(default_factory=list)
    """Scored videos that have the same content as a training video."""
    imported: bool = False
    """The run is another model's scores, and has no probes."""
    has_ledgers: bool = True


@dataclass(frozen=True)
class Run:
    """A run in a work folder. `store` is None if the tokens have been deleted."""

    work: Work
    store: TokenStore | None
    folder: Path
    stored: RunDocument
    recorded: Annotations
    """The train and validation rows, exactly as they were when the run began."""
    annotations: Annotations
    """The recorded rows with today's labels, and today's test split, in the run's numbering."""

    has_probes: ClassVar[bool] = True

    @property
    def name(self) -> str:
        """The name that `train-probes --run` takes. A fold has the name of its cross-validation."""
        return self.folder.parent.name if self.recipe.train.folds else self.folder.name

    @property
    def recipe(self) -> Recipe:
        """The run's own settings."""
        return self.stored.recipe

    @property
    def classes(self) -> Classes:
        """The columns of the run's scores."""
        return self.stored.classes

    @staticmethod
    def exists(folder: Path) -> bool:
        """Whether a folder holds a run, or what is left of one."""
        return RunDocument.was_written(folder / "run.json") or any(folder.glob("replica*/*"))

    @classmethod
    def open(cls, work: Work, folder: Path) -> Run:
        """Open a run. It is refused unless its probes were made from today's tokens and labels."""
        if folds := fold_folders(folder):
            raise TapJepaError(
                f"Run {folder.name} is a cross-validation, whose figures `tapjepa compare` and "
                "`report` give. For one model, train another run with --set train.folds=0, or "
                f"to predict or export, name a fold, as in --run {folds[0]}."
            )
        if not cls.exists(folder):
            others = first_few(work.run_names())
            advice = f"{work.root} has {others}. Name one of those, or run" if others else "Run"
            raise StoreError(f"There is no run in {folder}. {advice} `tapjepa train-probes`.")
        stored = RunDocument.read(
            folder / "run.json",
            lambda old: old_formats.run(old, work.former_request(), folder.name),
        )
        store = TokenStore(work) if has_store(work.store_path) else None
        is_split_anew = stored.recipe.train.splits_anew
        rows = run_rows.open_rows(work, folder, stored.origin, stored.classes, is_split_anew)
        run = (AddedRun if stored.imported else Run)(work, store, folder, stored, *rows)
        run._require_current()
        return run

    def _require_current(self) -> None:
        changes = run_rows.relabelled(
            self.recorded, self.annotations, self.training_rows, bool(self.recipe.scan)
        )
        run_rows.require_unchanged(self.name, changes + self._changes_to_tokens())

    def _changes_to_tokens(self) -> list[str]:
        if not self.store:
            return []
        now = self.store.fingerprint | self._clip_facts(self.recorded.video_ids)
        return judge_overlap(self.stored.origin, now).changes

    def _clip_facts(self, video_ids: Iterable[str]) -> Facts:
        """The editions of these videos' clips, as facts.

        A store that was made anew knows nothing of the videos that had left the dataset.
        """
        editions = self.store.editions(video_ids) if self.store else {}
        listed = self.work.annotations.video_ids if None in editions.values() else ()
        return lineage.clip_facts({v: e for v, e in editions.items() if e or v in listed})

    def newer_data_note(self) -> str | None:
        """What to tell the user if train or validation has changed since the run began."""
        today = run_rows.without_test(self.work.annotations)
        if self.recipe.train.splits_anew:
            is_same = self.stored.origin[WHOLE_DATASET] == dataset_digest(today)
            edits = "" if is_same else "train or validation has been edited"
        else:
            edits = describe_edits(self.recorded, today)
        if not edits:
            return None
        return (
            f"Newer data exists than run {self.name} was made from: {edits}. The run keeps its own "
            "rows. To train on today's, name a new run with --run."
        )

    def save(self) -> None:
        """Write the run in today's format. run.json comes last, so a kill loses nothing."""
        run_rows.save_rows(self.folder, self.recorded, is_new=not self.exists(self.folder))
        if not self.stored.has_ledgers:
            for replica in map(self.replica, self.replica_numbers):
                replica.commit()
                if outcome := replica.outcome():
                    outcome.write(replica.path / "outcome.json")
        self.stored.model_copy(update={"has_ledgers": True}).write(self.folder / "run.json")

    @property
    def fused_epochs(self) -> range:
        """The epochs that the run's own settings fuse, and whose probes training keeps."""
        return self.recipe.fusion.epochs(self.recipe.train.epoch_count)

    def epochs_under(self, settings: FusionSettings) -> Sequence[int]:
        """The epochs that some fusion settings take."""
        return settings.epochs(self.recipe.train.epoch_count)

    def settings_under(self, settings: FusionSettings) -> dict[str, Any]:
        """What to show of how the run was made, when it is fused under these settings."""
        return self.recipe.model_copy(update={"fusion": settings}).flat()

    @property
    def came_balanced(self) -> bool:
        """Whether the run's scores are ranked for MT5R already."""
        return False

    def require_probes(self) -> None:
        """Refuse a run that has nothing to train, export or predict with."""

    @property
    def replica_numbers(self) -> range:
        """Replicas count from 0."""
        return range(self.recipe.probe.replicas)

    def replica(self, number: int) -> ReplicaFolder:
        """A replica's files, as they are now."""
        unlisted = None
        if not self.stored.has_ledgers:
            request = self.work.former_request()
            unlisted = partial(old_formats.ledger, holdout_rows=self.holdout_rows, request=request)
        origin = self._training_facts | {"the replica's number": number}
        return ReplicaFolder(self.folder / f"replica{number}", origin, unlisted)

    @cached_property
    def _training_facts(self) -> Facts:
        made_from = lineage.digest(orjson.dumps(self.stored.origin, option=orjson.OPT_SORT_KEYS))
        return lineage.probe_settings(self.recipe) | {"the tokens or labels": made_from}

    @cached_property
    def replicas(self) -> list[ReplicaFolder]:
        """Every replica's files, for reading a run that is not being written."""
        return list(map(self.replica, self.replica_numbers))

    def replicas_that_are(self, status: str) -> list[int]:
        """The numbers of the replicas that have this status."""
        return [n for n in self.replica_numbers if self.replicas[n].status() == status]

    def converged_replicas(self) -> list[int]:
        """The replicas that can be fused, once training is over."""
        if unfinished := self.replicas_that_are("unfinished"):
            raise StoreError(
                f"Run {self.name} has not finished replicas {first_few(unfinished, most=8)}. "
                f"Run `tapjepa train-probes --run {self.name}` again."
            )
        if not (finished := self.replicas_that_are("finished")):
            raise StoreError(
                f"Every replica of run {self.name} diverged. Train a new run with a lower "
                "train.learning_rate."
            )
        return finished

    @cached_property
    def holdout_rows(self) -> Ints:
        """The rows of the hold-out's split that are scored."""
        return np.array(self.stored.holdout_rows, np.int64)

    @cached_property
    def videos_also_trained_on(self) -> set[str]:
        """Scored videos that the run trained on, or trained on copies of. They are not held out."""
        return self._shared_videos.intersection(self.table(HOLDOUT).video_ids)

    @property
    def calibration_videos(self) -> set[str]:
        """The scored videos that the run did not train on."""
        return set(self.table(HOLDOUT).video_ids) - self._shared_videos

    @cached_property
    def _shared_videos(self) -> set[str]:
        shared = videos_also_in_train(self.annotations, self.stored.holdout_split)
        return shared.union(self.stored.copied_videos)

    def shared_videos_note(self) -> str | None:
        """What to tell the user if train and validation have a video in common."""
        copies, notes = self.stored.copied_videos, []
        if shared := sorted(self._shared_videos.difference(copies)):
            notes.append(f"these have rows in both train and validation: {first_few(shared)}")
        if copies:
            notes.append(f"these are copies of training videos: {first_few(copies)}")
        lead = "A video that is trained on is never held out"
        return f"{lead}, and {'; and '.join(notes)}." if notes else None

    @cached_property
    def training_rows(self) -> dict[Split, Ints]:
        """The rows of each split that the run trains on."""
        return rows_trained_on(self.annotations, self.stored.holdout_split, self.holdout_rows)

    @cached_property
    def trained(self) -> Actions:
        """The actions that the run trains on."""
        rows = self.training_rows.items()
        return Actions.joined([self.annotations.split(split).take(some) for split, some in rows])

    def training_clips(self, view: View, store: TokenStore) -> list[ClipId]:
        """The clips of the trained actions in one view."""
        usable = self.recipe.window.has_frame(self.trained, view, store.first_frame_ns)
        usable &= ~self.trained.in_videos(self.stored.left_out_videos)
        return clip_ids(view, self.trained, np.flatnonzero(usable).tolist())

    @cached_property
    def grid(self) -> Actions:
        """The points of the scan that a continuous run trains on. Other runs have none."""
        if not (self.recipe.scan and self.recipe.continuous.enabled):
            return self.trained.take(np.zeros(0, np.int64))
        # A video whose other rows are scored would seem idle during those rows.
        left_out = self.videos_also_trained_on.union(self.stored.left_out_videos)
        whole = self.trained.take(np.flatnonzero(~self.trained.in_videos(left_out)))
        return self.recipe.window.table(whole, self.recipe.scan, self._video_ends_ns)

    def grid_clips(self, store: TokenStore) -> list[ClipId]:
        """The clips of the grid's points."""
        view = self.recipe.scan or EVALUATION
        usable = self.recipe.window.has_frame(self.grid, view, store.first_frame_ns)
        return clip_ids(view, self.grid, np.flatnonzero(usable).tolist())

    def moments(self, actions: Actions, points: Actions) -> Moments:
        """What some actions say of the points of their videos' scan."""
        gap_ns, horizon_ns = self.recipe.window.gap_ns, self.recipe.horizon_ns
        return Moments.of(actions, points, gap_ns, self._video_ends_ns, horizon_ns)

    @property
    def _video_ends_ns(self) -> Mapping[str, int]:
        return self.work.request.video_ends_ns if self.recipe.continuous.enabled else {}

    @cached_property
    def outputs(self) -> Outputs:
        """What the run's probes put out."""
        return Outputs(self.recipe, self.classes)

    @property
    def parts(self) -> list[Part]:
        """What the run scores at its own gap: the hold-out, any test split, and their scans."""
        parts = [HOLDOUT, TEST] if "test" in self.annotations.splits else [HOLDOUT]
        scan = self.recipe.scan
        return parts + ([Part(part.rows, scan) for part in parts] if scan else [])

    def split_of(self, part: Part) -> Split:
        """The split that a part's rows are in."""
        return "test" if part.rows == "test" else self.stored.holdout_split

    def table(self, part: Part) -> Actions:
        """The actions, or the points of the scan, that are the rows of a part's scores."""
        actions = self.annotations.split(self.split_of(part))
        if part.rows == "holdout":
            actions = actions.take(self.holdout_rows)
        return self.recipe.window.table(actions, part.view, self._video_ends_ns)

    def clips_of(self, part: Part, store: TokenStore) -> list[ClipId]:
        """The clips that a part needs, each with its row in the part's scores."""
        table = self.table(part)
        usable = self.work.request.usable(table, part.view, store.first_frame_ns)
        return clip_ids(part.view, table, np.flatnonzero(usable).tolist())

    @property
    def scored_gaps(self) -> list[View]:
        """The other gaps at which the held-out actions have been scored, shortest first."""
        parts = self.replicas[self.converged_replicas()[0]].ledger.scored_from
        views = (View.named(part.removeprefix("holdout-")) for part in parts)
        return sorted(view for view in views if view and view.kind == "gap")

    def origin_of(self, part: Part) -> Facts:
        """What a part's scores would be made from now."""
        split, table = self.split_of(part), self.table(part)
        facts = lineage.action_facts(split, self.annotations.split(split))
        if part.view.kind == "scan" and self.recipe.continuous.enabled:
            facts["the lengths of the videos"] = lineage.digest(table.start_ns.tobytes())
        legal = table.take(np.flatnonzero(self.recipe.window.has_frame(table, part.view, {})))
        return facts | self._clip_facts(legal.video_ids)

    def scores(self, replica: int, epoch: int, part: Part) -> ScoreFile:
        """One file of scores, if it is current and intact."""
        if part not in self._origins:
            self.require_part(part, may_be_empty=True)
            self._origins[part] = self.origin_of(part)
        return self.replicas[replica].scores(epoch, str(part), self._origins[part])

    def require_part(self, part: Part, may_be_empty: bool = False) -> None:
        """Refuse a part for which this run can never have scores."""
        if part == HOLDOUT and not (may_be_empty or len(self.holdout_rows)):
            raise StoreError(f"Run {self.name} holds no video out.")

    @cached_property
    def _origins(self) -> dict[Part, Facts]:
        return {}


class AddedRun(Run):
    """Another model's scores, as one replica with one epoch. They do not depend on our tokens."""

    has_probes = False

    def epochs_under(self, settings: FusionSettings) -> Sequence[int]:
        """The run's only epoch, whatever the settings."""
        return [1]

    def settings_under(self, settings: FusionSettings) -> dict[str, Any]:
        """No settings, since nothing is known of how the scores were made."""
        return {}

    @property
    def came_balanced(self) -> bool:
        """Whether the run was added with `--balanced`."""
        return self.recipe.fusion.balance == "off"

    def require_probes(self) -> None:
        """Always refuse, since an added run has no probes."""
        raise TapJepaError(f"Run {self.name} is another model's scores, and has no probes.")

    @property
    def parts(self) -> list[Part]:
        """No parts, since an added run scores nothing itself."""
        return []

    def require_part(self, part: Part, may_be_empty: bool = False) -> None:
        """Refuse a part that the run was not added with."""
        if str(part) not in self.replicas[0].ledger.scored_from:
            raise StoreError(f"Run {self.name} was added without --test. Add it anew, with it.")
        super().require_part(part, may_be_empty)

    def _changes_to_tokens(self) -> list[str]:
        return []

    def _clip_facts(self, video_ids: Iterable[str]) -> Facts:
        return {}


def dataset_digest(annotations: Annotations) -> str:
    """A digest of every split's rows, labels, stop times and participants."""
    people = ("\n".join(actions.participant_ids) for actions in annotations.splits.values())
    return lineage.digest(*run_rows.facts_of(annotations).values(), *people)


def rows_trained_on(annotations: Annotations, held_from: Split, held: Ints) -> dict[Split, Ints]:
    """The rows of each split that are trained on, given the hold-out's split and rows."""
    rows: dict[Split, Ints] = {"train": np.arange(len(annotations.split("train")))}
    rows[held_from] = np.delete(np.arange(len(annotations.split(held_from))), held)
    return {split: some for split, some in rows.items() if len(some)}


def fold_folders(folder: Path) -> list[Path]:
    """The folders of a cross-validation's folds. Any other run has none."""
    folds = [fold for fold in folder.glob("fold*/") if fold.name[4:].isdecimal()]
    return sorted(filter(Run.exists, folds), key=lambda fold: int(fold.name[4:]))


def open_folds(work: Work, folder: Path) -> list[Run]:
    """The folds of a cross-validation; or, for any other run, that run alone."""
    runs = [Run.open(work, some) for some in fold_folders(folder) or [folder]]
    if runs[0].folder != folder and len(runs) != (count := runs[0].recipe.train.folds):
        raise StoreError(
            f"Run {folder.name} has {len(runs)} of its {count} folds. Run `tapjepa train-probes "
            f"--run {folder.name}`."
        )
    return runs


def open_runs(work_root: Path, names: Sequence[str]) -> list[Run]:
    """The runs of these names, none of which is a whole cross-validation."""
    return [Run.open(*place) for place in find_runs(work_root, names)]


def find_runs(work_root: Path, names: Sequence[str]) -> Iterator[tuple[Work, Path]]:
    """The work folder and the run folder of each name.

    A name is a run of that work folder. A path is the folder of a run in any work folder.
    """
    open_work = cache(Work.open)
    for name in names:
        if "/" not in name:
            yield open_work(work_root), open_work(work_root).run_folder(name)
            continue
        # Not resolved, so that a run that is a link to another disk still finds its work folder.
        folder = Path(os.path.normpath(Path(name).absolute()))
        if not (Run.exists(folder) or fold_folders(folder)):
            raise StoreError(f"There is no run in {name}.")
        home = next((parent for parent in folder.parents if Work.exists(parent)), work_root)
        yield open_work(home), folder


def parse_replicas(text: str | None, count: int) -> list[int]:
    """The replicas that a text such as `0-3` or `0,2,5-7` names, from 0. None names them all."""
    numbers: set[int] = set()
    for part in (text or f"0-{count - 1}").split(","):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part.strip())
        if not match or not int(match[1]) <= int(match[2] or match[1]) < count:
            raise TapJepaError(f"--replicas takes numbers from 0 to {count - 1}, as in 0-3 or 0,2.")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(numbers)
