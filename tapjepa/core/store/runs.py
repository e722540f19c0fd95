"""A run: its settings, its classes, its hold-out, and what its probes were made from."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import compress, product
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Self

import numpy as np
import orjson

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import Actions, Annotations, Split
from tapjepa.core.data.holdout import holdout_rows, holdout_split, videos_also_in_train
from tapjepa.core.data.labels import Classes
from tapjepa.core.data.windows import EVALUATION, ClipId, View, clip_ids
from tapjepa.core.errors import StoreError, TapJepaError, first_few
from tapjepa.core.recipe import Recipe
from tapjepa.core.store import format1, lineage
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


class RunDocument(Document, frozen=True):
    """run.json."""

    if_lost: ClassVar[str] = (
        "Without it nothing tells what made the run's probes. Delete the run's folder, or name "
        "a new run with --run."
    )

    recipe: Recipe
    classes: Classes
    holdout_split: Split
    holdout_rows: list[int]
    """The rows of that split that are not trained on, and are scored."""
    trained_on_validation: bool
    left_out_videos: list[str]
    """Those that were skipped when training began. They stay out, even if extracted later."""
    origin: Facts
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

    @property
    def name(self) -> str:
        """The name of the run's folder."""
        return self.folder.name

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
    def open(cls, work: Work, folder: Path) -> Self:
        """A run whose probes were made from today's tokens and labels. Any other is refused."""
        if not cls.exists(folder):
            others = first_few(work.run_names())
            advice = f"{work.root} has {others}. Name one with --run, or run" if others else "Run"
            raise StoreError(f"There is no run in {folder}. {advice} `tapjepa train-probes`.")
        upgrade = partial(format1.run, request=work.request, name=folder.name)
        stored = RunDocument.read(folder / "run.json", upgrade)
        store = TokenStore(work) if has_store(work.store_path) else None
        made_from, now = dict(stored.origin), facts_now(work, None if stored.imported else store)
        for field, counts in stored.classes.annotated.counts.items():
            # A dataset may gain classes, but every class of the run must keep a name.
            fact, named = (
                f"the number of {field} classes",
                work.annotations.space.names.get(field, []),
            )
            made_from[fact], now[fact] = len(counts), min(len(counts), len(named))
        judge_overlap(made_from, now).require_current(
            f"Run {folder.name} is stale",
            "Name a new run with --run, or go back to what this one was made from.",
        )
        return cls(work, store, folder, stored)

    def save(self) -> None:
        """Write the run in today's format. run.json comes last, so a kill loses nothing."""
        if not self.stored.has_ledgers:
            for replica in map(self.replica, self.replica_numbers):
                replica.commit()
                if outcome := replica.outcome():
                    outcome.write(replica.path / "outcome.json")
        self.stored.model_copy(update={"has_ledgers": True}).write(self.folder / "run.json")

    @property
    def fused_epochs(self) -> range:
        """The epochs that the run's own settings fuse, and whose probes training keeps."""
        return self.recipe.fusion.epochs(self.recipe.train.epochs)

    @property
    def replica_numbers(self) -> range:
        """Replicas count from 0."""
        return range(self.recipe.probe.replicas)

    def replica(self, number: int) -> ReplicaFolder:
        """A replica's files, as they are now."""
        unlisted = None
        if not self.stored.has_ledgers:
            parts = {str(part): (self.split_of(part), self.table(part)) for part in (HOLDOUT, TEST)}
            unlisted = partial(format1.ledger, parts=parts, request=self.work.request)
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
        """Scored videos that have other actions in train. They never count as held out."""
        shared = videos_also_in_train(self.work.annotations, self.stored.holdout_split)
        return shared.intersection(self.table(HOLDOUT).video_ids)

    def shared_videos_note(self) -> str | None:
        """What to tell the user if train and validation have a video in common."""
        shared = videos_also_in_train(self.work.annotations, self.stored.holdout_split)
        if not shared:
            return None
        return (
            "A video that is trained on is never held out, and these have rows in both train and "
            f"validation: {first_few(sorted(shared))}."
        )

    @cached_property
    def training_rows(self) -> dict[Split, Ints]:
        """The rows of each split that the run trains on."""
        stored = self.stored
        return _training_rows(
            self.work.annotations,
            stored.holdout_split,
            self.holdout_rows,
            stored.trained_on_validation,
        )

    def split_of(self, part: Part) -> Split:
        """The split that a part's rows are in."""
        return "test" if part.rows == "test" else self.stored.holdout_split

    def rows_of(self, part: Part) -> Ints:
        """For each row of a part's scores, its row in the store."""
        everything = self.work.request.table(self.split_of(part), part.view)
        if part.rows == "test":
            return np.arange(len(everything))
        if part.view.kind == "scan":
            return np.flatnonzero(everything.in_videos(self.table(HOLDOUT).video_ids))
        return self.holdout_rows

    def table(self, part: Part) -> Actions:
        """The actions, or the points of the scan, that are the rows of a part's scores."""
        return self.work.request.table(self.split_of(part), part.view).take(self.rows_of(part))

    def clips_of(self, part: Part, store: TokenStore) -> dict[int, ClipId]:
        """The clips that a part needs, by their row in its scores."""
        split, request, rows = self.split_of(part), self.work.request, self.rows_of(part)
        everything = request.table(split, part.view)
        places = np.flatnonzero(request.usable(everything, part.view, store.first_frame_ns)[rows])
        clips = clip_ids(split, part.view, everything, rows[places].tolist())
        return dict(zip(places.tolist(), clips, strict=True))

    @property
    def scored_gaps(self) -> list[View]:
        """The other gaps at which the held-out actions have been scored, shortest first."""
        parts = self.replicas[self.converged_replicas()[0]].ledger.scored_from
        views = (View.named(part.removeprefix("holdout-")) for part in parts)
        return sorted(view for view in views if view and view.kind == "gap")

    def origin_of(self, part: Part) -> Facts:
        """What a part's scores would be made from now."""
        split, table = self.split_of(part), self.table(part)
        facts = lineage.action_facts(split, self.work.annotations.split(split))
        if self.store and not self.stored.imported:
            legal = table.take(np.flatnonzero(self.recipe.window.has_frame(table, part.view, {})))
            facts |= lineage.clip_facts(self.store.editions(legal.video_ids))
        return facts

    def scores(self, replica: int, epoch: int, part: Part) -> ScoreFile:
        """One file of scores, if it is current and intact."""
        if part not in self._origins:
            self.require_part(part, may_be_empty=True)
            self._origins[part] = self.origin_of(part)
        return self.replicas[replica].scores(epoch, str(part), self._origins[part])

    def require_part(self, part: Part, may_be_empty: bool = False) -> None:
        """Refuse a part for which this run can never have scores."""
        if self.stored.imported and str(part) not in self.replicas[0].ledger.scored_from:
            raise StoreError(f"Run {self.name} was added without --test. Add it anew, with it.")
        if part == HOLDOUT and not (may_be_empty or len(self.holdout_rows)):
            raise StoreError(f"Run {self.name} holds no video out.")

    @cached_property
    def _origins(self) -> dict[Part, Facts]:
        return {}


def describe_run(
    work: Work, store: TokenStore | None, folder: Path, recipe: Recipe, views: Sequence[View]
) -> Run:
    """A new run that would train on these views. Nothing is written."""
    annotations, split = work.annotations, holdout_split(work.annotations)
    held = holdout_rows(annotations, recipe.train.holdout)
    on_validation = split == "validation" and len(held) < len(annotations.split(split))
    trained = [
        annotations.split(name).take(rows)
        for name, rows in _training_rows(annotations, split, held, on_validation).items()
    ]
    labels = {f: np.concatenate([t.annotated[f] for t in trained]) for f in annotations.space.names}

    origin: Facts = {}
    for name in ("train", "validation"):
        if actions := annotations.splits.get(name):
            origin |= lineage.action_facts(name, actions) | lineage.label_facts(name, actions)
            if recipe.history.enabled and (name == "train" or on_validation):
                origin |= lineage.stop_facts(name, actions)
    if store:
        videos: set[str] = set()
        for actions, view in product(trained, set(views)):
            videos.update(compress(actions.video_ids, work.request.usable(actions, view, {})))
        origin |= store.fingerprint | lineage.clip_facts(store.editions(videos))
    stored = RunDocument(
        recipe=recipe,
        classes=Classes.count(annotations.space, labels),
        holdout_split=split,
        holdout_rows=held.tolist(),
        trained_on_validation=on_validation,
        left_out_videos=sorted(work.request.skipped_videos),
        origin=origin,
    )
    return Run(work, store, folder, stored)


def _training_rows(
    annotations: Annotations, held_from: Split, held: Ints, on_validation: bool
) -> dict[Split, Ints]:
    splits: list[Split] = ["train", "validation"] if on_validation else ["train"]
    rows = {split: np.arange(len(annotations.split(split))) for split in splits}
    return {s: np.delete(some, held) if s == held_from else some for s, some in rows.items()}


def facts_now(work: Work, store: TokenStore | None) -> Facts:
    """Everything in a work folder that a run's probes can have been made from."""
    facts: Facts = {}
    for split in ("train", "validation"):
        actions = work.annotations.split(split)
        facts |= lineage.action_facts(split, actions)
        facts |= lineage.label_facts(split, actions) | lineage.stop_facts(split, actions)
    if store:
        facts |= store.fingerprint | lineage.clip_facts(store.editions(work.annotations.video_ids))
    return facts


def open_runs(work_root: Path, names: Sequence[str]) -> list[Run]:
    """A name is a run of that work folder. A path is the folder of a run in any work folder."""
    open_work, runs = cache(Work.open), []
    for name in names:
        if "/" not in name:
            work = open_work(work_root)
            runs.append(Run.open(work, work.run_folder(name)))
            continue
        # Not resolved, so that a run that is a link to another disk still finds its work folder.
        folder = Path(os.path.normpath(Path(name).absolute()))
        if not Run.exists(folder):
            raise StoreError(f"There is no run in {name}.")
        home = next((parent for parent in folder.parents if Work.exists(parent)), work_root)
        runs.append(Run.open(open_work(home), folder))
    return runs


def parse_replicas(text: str | None, count: int) -> list[int]:
    """`0-3` or `0,2,5-7`, counted from 0."""
    numbers: set[int] = set()
    for part in (text or f"0-{count - 1}").split(","):
        match = re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", part.strip())
        if not match or not int(match[1]) <= int(match[2] or match[1]) < count:
            raise TapJepaError(f"--replicas takes numbers from 0 to {count - 1}, as in 0-3 or 0,2.")
        numbers.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(numbers)
