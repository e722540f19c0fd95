"""A trained model on disk: all that prediction needs, from runs or from an exported folder."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import BaseModel

from tapjepa.core.data.labels import Classes, LabelSpace
from tapjepa.core.data.windows import View
from tapjepa.core.errors import DamageError, StoreError, TapJepaError
from tapjepa.core.recipe import Recipe
from tapjepa.core.store import lineage, old_formats
from tapjepa.core.store.documents import Document
from tapjepa.core.store.header import StoreHeader
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.lineage import Facts, judge, judge_overlap
from tapjepa.core.store.replicas import probe_name
from tapjepa.core.store.run_rows import require_unchanged
from tapjepa.core.store.runs import Run
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.system.files import file_checksum
from tapjepa.fuse.continuous.fitting import Calibration
from tapjepa.fuse.continuous.routine import Routines, routines_in
from tapjepa.fuse.fusion import Fusion
from tapjepa.fuse.history.reranking import History

HISTORY_NAME, ROUTINES_NAME = "history.npy", "routines.safetensors"
EXPORT_AGAIN = "Export the model again, or fetch another copy."


class SavedRun(BaseModel, frozen=True, extra="forbid"):
    """One run's part of a model."""

    recipe: Recipe
    classes: Classes
    replicas: list[int]
    epochs: list[int]
    origin: Facts = {}
    """The tokens and labels that the run's probes were trained on."""
    recognises: bool = False
    """Whether the last epoch's probes read the scan, for history."""
    calibration: Calibration | None = None
    """If this is set, the last epoch's probes also give the continuous outputs."""


class ModelDocument(Document, frozen=True):
    """model.json: all that describes an exported model."""

    if_lost: ClassVar[str] = EXPORT_AGAIN

    recipe: Recipe
    """The recipe, whose fusion settings leave nothing to fit."""
    layout: Layout
    fingerprint: Facts
    space: LabelSpace
    runs: list[SavedRun]
    checksums: dict[str, int] | None
    """The checksums of the folder's other files. None in a model that predates checksums."""

    @property
    def scan(self) -> View | None:
        """The grid that the model reads, if it remembers anything."""
        return next((r.recipe.scan for r in self.runs if r.recognises or r.calibration), None)

    @property
    def continuous_run(self) -> SavedRun | None:
        """The run that says what is under way, what comes next and when, if one does."""
        return next((run for run in self.runs if run.calibration), None)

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
        """The probe's path within an exported folder."""
        folder = f"run{self.run}/" if self.run else ""
        return f"{folder}replica{self.replica}/{probe_name(self.epoch)}"


@dataclass(frozen=True)
class SavedModel:
    """A model's description, and the way to its files."""

    document: ModelDocument
    probe_path: Callable[[ProbeId], Path]
    """Gives a probe's file, after checking its checksum."""
    history: History | None
    folders: list[Path]
    """The folders that the model came in. No code is imported from them."""
    routines: Routines = field(default_factory=dict)

    def probes(self) -> Iterator[ProbeId]:
        """Every probe that is fused."""
        for place, run in enumerate(self.document.runs):
            yield from (ProbeId(place, r, epoch) for r in run.replicas for epoch in run.epochs)

    @classmethod
    def of(cls, fusion: Fusion) -> Self:
        """The model of fused runs, whose probes stay where they are."""
        header, settings = shared_header(fusion), fusion.fit.settings
        uses_history, continuous = bool(settings.history_weights), fusion.continuous
        runs = [
            SavedRun(
                recipe=selection.run.recipe,
                classes=selection.run.classes,
                replicas=list(selection.replicas),
                epochs=list(selection.epochs),
                origin=selection.run.stored.origin,
                recognises=uses_history and selection is fusion.recogniser,
                calibration=continuous.calibration
                if continuous and selection is continuous.selection
                else None,
            )
            for selection in fusion.selections
        ]
        if len({run.recipe.scan for run in runs if run.recognises or run.calibration}) > 1:
            raise TapJepaError(
                "One model reads one scan, and these runs' history and continuous outputs have "
                "different strides. Add --set fusion.history=off, or leave a run out."
            )
        first = fusion.runs[0]
        document = ModelDocument(
            # The work folder knows where the checkpoint was last seen.
            recipe=first.recipe.model_copy(
                update={"fusion": settings, "backbone": first.work.recipe.backbone}
            ),
            layout=header.layout,
            fingerprint=header.fingerprint,
            space=fusion.space,
            runs=runs,
            checksums={},
        )

        def probe_path(probe: ProbeId) -> Path:
            return fusion.runs[probe.run].replicas[probe.replica].checked_probe(probe.epoch)

        folders = [folder for run in fusion.runs for folder in (run.folder, run.work.root)]
        history = fusion.history if uses_history else None
        return cls(
            document, probe_path, history, folders, continuous.routines if continuous else {}
        )

    @classmethod
    def open(cls, folder: Path) -> Self:
        """An exported model of any released format."""
        if not (path := folder / "model.json").exists():
            raise StoreError(f"{folder} has no model.json. Make one with `tapjepa export`.")
        document = ModelDocument.read(path, old_formats.model)

        def checked(name: str) -> Path:
            file, known = folder / name, document.checksums
            if not file.is_file() or (known is not None and known.get(name) != file_checksum(file)):
                raise DamageError(f"{file} is missing or damaged. {EXPORT_AGAIN}")
            return file

        history = None
        if any(run.recognises for run in document.runs):
            classes = Classes.union([run.classes for run in document.runs])
            history = History(classes, np.load(checked(HISTORY_NAME)))
        routines = (
            routines_in(checked(ROUTINES_NAME).read_bytes()) if document.continuous_run else {}
        )
        return cls(document, lambda probe: checked(probe.file_name), history, [folder], routines)


def shared_header(fusion: Fusion) -> StoreHeader:
    """The header of the first run's store. One model has one backbone, so all must agree."""
    for run in fusion.runs:
        run.require_probes()
    first, *others = map(_header_of, fusion.runs)
    for run, other in zip(fusion.runs[1:], others, strict=True):
        ours, theirs = (
            h.fingerprint | {"the layout": lineage.digest(str(h.layout))} for h in (first, other)
        )
        judge(ours, theirs).require_current(
            f"{fusion.runs[0].work.home} and {run.work.home} hold tokens made otherwise",
            "Their runs can be fused by `tapjepa submission`, but not into one model.",
        )
    return first


def _header_of(run: Run) -> StoreHeader:
    """The header of a run's store; or its spare copy, which outlives deleted tokens."""
    spare = StoreHeader.spare_path(run.work.store_path / "zarr.json")
    if run.store or not spare.exists():
        return (run.store or TokenStore(run.work)).header
    header = StoreHeader.read(spare)
    require_unchanged(run.name, judge_overlap(run.stored.origin, header.fingerprint).changes)
    return header
