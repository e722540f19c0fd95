"""A work folder: the recipe and the annotations that it remembers, and where its parts are."""

import re
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar, Self

from pydantic import Field

from tapjepa.core.data.annotations import Annotations
from tapjepa.core.errors import StoreError, TapJepaError
from tapjepa.core.recipe import Recipe
from tapjepa.core.store import old_formats
from tapjepa.core.store.documents import Document
from tapjepa.core.store.request import Request

STORE_NAME = "tokens.zarr"


class WorkDocument(Document, frozen=True):
    """work.json: what the last extraction was asked for."""

    if_lost: ClassVar[str] = "Delete it and annotations.json, then run `tapjepa extract` as before."
    indented: ClassVar[bool] = True

    recipe: Recipe
    data_roots: list[Path]
    skipped_videos: list[str]
    video_ends_ns: dict[str, int] = Field(default_factory=dict)


class AnnotationsDocument(Document, frozen=True):
    """annotations.json: the actions, their labels and the class names."""

    if_lost: ClassVar[str] = "Delete it and work.json, then run `tapjepa extract` as before."

    annotations: Annotations


class LinkDocument(Document, frozen=True):
    """link.json: the other work folder, whose tokens this folder borrows."""

    if_lost: ClassVar[str] = "Delete it, and give --store to `tapjepa train-probes` again."

    store: Path


@dataclass(frozen=True)
class Work:
    """A work folder as it is on disk. Its runs are in `root`, and its tokens in `home`.

    The two differ where a folder borrows the tokens of another folder, to which it never writes.
    """

    root: Path
    home: Path
    request: Request
    data_roots: list[Path]

    @property
    def recipe(self) -> Recipe:
        """The settings of the store, and the defaults of new runs."""
        return self.request.recipe

    @property
    def annotations(self) -> Annotations:
        """The annotations of the last extraction."""
        return self.request.annotations

    @property
    def store_path(self) -> Path:
        """The folder of the tokens."""
        return self.home / STORE_NAME

    @property
    def borrows_tokens(self) -> bool:
        """Whether the tokens belong to another folder."""
        return self.home != self.root

    @staticmethod
    def exists(root: Path) -> bool:
        """Whether a folder is a work folder, whole or not."""
        own, link = root / "work.json", root / "link.json"
        return WorkDocument.was_written(own) or LinkDocument.was_written(link)

    @classmethod
    def open(cls, root: Path) -> Self:
        """Read a work folder of any released format, without writing to it."""
        home = root
        if LinkDocument.was_written(root / "link.json"):
            home = LinkDocument.read(root / "link.json").store
        if not WorkDocument.was_written(home / "work.json"):
            advice = "Run `tapjepa extract` first."
            if home != root:
                advice = "If it has moved, give its place to `tapjepa train-probes --store`."
            raise StoreError(f"{home} is not a work folder. {advice}")
        stored = WorkDocument.read(home / "work.json", old_formats.work)
        skipped = frozenset(stored.skipped_videos)
        request = Request(stored.recipe, _annotations_in(home), skipped, stored.video_ends_ns)
        return cls(root, home, request, stored.data_roots)

    @classmethod
    def borrow(cls, root: Path, other: Path) -> Self:
        """Make `root` a work folder that reads the tokens of another."""
        lender = cls.open(other)
        if lender.home.resolve() == root.resolve():
            return lender
        if WorkDocument.was_written(root / "work.json"):
            raise StoreError(f"{root} has tokens of its own. With --store, give a new --work.")
        LinkDocument(store=lender.home.resolve()).write(root / "link.json")
        return replace(lender, root=root)

    def former_request(self) -> Request:
        """The request with the annotations that stores and runs of formats 1 and 2 refer to."""
        path = self.home / old_formats.FORMER_ANNOTATIONS
        if not AnnotationsDocument.was_written(path):
            return self.request
        return replace(self.request, annotations=AnnotationsDocument.read(path).annotations)

    def save(self) -> None:
        """Write the folder's two documents. work.json comes last, and marks it as whole."""
        if Work.exists(self.root) and old_formats.is_old(self.root / "annotations.json"):
            former = AnnotationsDocument(annotations=_annotations_in(self.root))
            former.write(self.root / old_formats.FORMER_ANNOTATIONS)
        AnnotationsDocument(annotations=self.annotations).write(self.root / "annotations.json")
        WorkDocument(
            recipe=self.recipe,
            data_roots=[folder.absolute() for folder in self.data_roots],
            skipped_videos=sorted(self.request.skipped_videos),
            video_ends_ns=dict(sorted(self.request.video_ends_ns.items())),
        ).write(self.root / "work.json")

    def run_folder(self, name: str) -> Path:
        """Where the run of this name is, or would be."""
        if not re.fullmatch(r"\w[\w.+=-]{0,99}", name):
            raise TapJepaError(f"A run's name is letters, digits and _.+=-, not {name!r}.")
        return self.root / "runs" / name

    def run_names(self) -> list[str]:
        """The names of the runs, finished or not."""
        folders = sorted(self.root.glob("runs/[!.]*/"))
        marks = ("*run.json*", "replica*", "fold*/*run.json*")
        return [f.name for f in folders if any(any(f.glob(mark)) for mark in marks)]


def _annotations_in(home: Path) -> Annotations:
    upgrade = partial(old_formats.annotations, store=home / STORE_NAME)
    return AnnotationsDocument.read(home / "annotations.json", upgrade).annotations


def lock_file(root: Path, name: str) -> Path:
    """The file of one of a work folder's locks."""
    return root / "locks" / f"{name}.lock"
