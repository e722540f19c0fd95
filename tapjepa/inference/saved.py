"""A trained model on disk: all that prediction needs, from runs or from an exported folder."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from tapjepa.core.data.labels import Classes, LabelSpace
from tapjepa.core.errors import DamageError, StoreError, TapJepaError
from tapjepa.core.recipe import Recipe
from tapjepa.core.store import format1, lineage
from tapjepa.core.store.documents import Document
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.lineage import Facts, judge
from tapjepa.core.store.replicas import probe_name
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.system.files import file_checksum
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.history import History

HISTORY_NAME = "history.npy"
EXPORT_AGAIN = "Export the model again, or fetch another copy."


class SavedRun(BaseModel, frozen=True, extra="forbid"):
    """One run's part of a model."""

    recipe: Recipe
    classes: Classes
    replicas: list[int]
    epochs: list[int]
    origin: Facts = {}
    """The tokens and labels that its probes were trained on."""
    recognises: bool = False
    """Its last epoch's probes read the scan, for history."""


class ModelDocument(Document, frozen=True):
    """model.json."""

    if_lost: ClassVar[str] = EXPORT_AGAIN

    recipe: Recipe
    """Its fusion settings leave nothing to fit."""
    layout: Layout
    fingerprint: Facts
    space: LabelSpace
    runs: list[SavedRun]
    checksums: dict[str, int] | None
    """Of the folder's other files. None in a model that is older than checksums."""

    @classmethod
    def spare_path(cls, path: Path) -> None:
        """A model can be exported again, so it has no spare copy."""
        return


class ProbeId(NamedTuple):
    """One probe of a model. `run` is its run's place among the model's."""

    run: int
    replica: int
    epoch: int

    @property
    def file_name(self) -> str:
        """Its path within an exported folder."""
        folder = f"run{self.run}/" if self.run else ""
        return f"{folder}replica{self.replica}/{probe_name(self.epoch)}"


@dataclass(frozen=True)
class SavedModel:
    """A model's description, and the way to its files."""

    document: ModelDocument
    probe_path: Callable[[ProbeId], Path]
    """It checks the file's checksum."""
    history: History | None
    folders: list[Path]
    """Those that it came in. No code is imported from them."""

    def probes(self) -> Iterator[ProbeId]:
        """Every probe that is fused."""
        for place, run in enumerate(self.document.runs):
            yield from (ProbeId(place, r, epoch) for r in run.replicas for epoch in run.epochs)

    @classmethod
    def of(cls, fusion: Fusion) -> Self:
        """The model of fused runs, whose probes stay where they are."""
        store, settings = shared_store(fusion), fusion.fit.settings
        uses_history = bool(settings.history_weights)
        runs = [
            SavedRun(
                recipe=selection.run.recipe,
                classes=selection.run.classes,
                replicas=list(selection.replicas),
                epochs=list(selection.epochs),
                origin=selection.run.stored.origin,
                recognises=uses_history and selection is fusion.recogniser,
            )
            for selection in fusion.selections
        ]
        first = fusion.runs[0]
        document = ModelDocument(
            # The work folder knows where the checkpoint was last seen.
            recipe=first.recipe.model_copy(
                update={"fusion": settings, "backbone": first.work.recipe.backbone}
            ),
            layout=store.layout,
            fingerprint=store.fingerprint,
            space=max(
                (run.work.annotations.space for run in fusion.runs),
                key=lambda s: sum(map(len, s.names.values())),
            ),
            runs=runs,
            checksums={},
        )

        def probe_path(probe: ProbeId) -> Path:
            return fusion.runs[probe.run].replicas[probe.replica].checked_probe(probe.epoch)

        folders = [folder for run in fusion.runs for folder in (run.folder, run.work.root)]
        return cls(document, probe_path, fusion.history if uses_history else None, folders)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """An exported model of any released format."""
        if not (path := folder / "model.json").exists():
            raise StoreError(f"{folder} has no model.json. Make one with `tapjepa export`.")
        document = ModelDocument.read(path, format1.model)

        def checked(name: str) -> Path:
            file, known = folder / name, document.checksums
            if not file.is_file() or (known is not None and known.get(name) != file_checksum(file)):
                raise DamageError(f"{file} is missing or damaged. {EXPORT_AGAIN}")
            return file

        history = None
        if any(run.recognises for run in document.runs):
            classes = Classes.union([run.classes for run in document.runs])
            history = History(classes, np.load(checked(HISTORY_NAME)))
        return cls(document, lambda probe: checked(probe.file_name), history, [folder])


def shared_store(fusion: Fusion) -> TokenStore:
    """The store of the first run. One model has one backbone, so the others' must be like it."""
    if imported := [run.name for run in fusion.runs if run.stored.imported]:
        raise TapJepaError(f"Run {imported[0]} is another model's scores, and has no probes.")
    first, *others = (run.store or TokenStore(run.work) for run in fusion.runs)
    for other in others:
        ours, theirs = (
            s.fingerprint | {"the layout": lineage.digest(str(s.layout))} for s in (first, other)
        )
        judge(ours, theirs).require_current(
            f"{first.path} and {other.path} hold tokens made otherwise",
            "Their runs can be fused by `tapjepa submission`, but not into one model.",
        )
    return first
