"""A trained model: all that prediction needs, from a run or from an exported folder."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from tapjepa.core.data.classes import Classes
from tapjepa.core.errors import StoreError
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.runs import probe_path
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import FORMAT, require_format
from tapjepa.core.system.files import read_json, replacing, write_json
from tapjepa.fuse.holdout import Holdout


@dataclass(frozen=True)
class Model:
    folder: Path
    recipe: Recipe
    """Its fusion settings leave nothing to fit."""
    layout: Layout
    fingerprint: dict[str, Any]
    classes: Classes
    verb_names: list[str]
    noun_names: list[str]
    replicas: list[int]

    @classmethod
    def of(cls, holdout: Holdout) -> Self:
        (run,) = holdout.runs
        store, annotations = TokenStore(run.work), run.work.annotations
        return cls(
            run.folder,
            run.recipe.model_copy(update={"fusion": holdout.fit.settings}),
            store.layout,
            store.fingerprint,
            run.classes,
            annotations.verb_names,
            annotations.noun_names,
            run.sound_replicas(),
        )

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (path := folder / "model.json").exists():
            raise StoreError(f"{folder} has no model.json. Make one with `tapjepa export`.")
        stored = read_json(path)
        require_format(stored, path)
        return cls(
            folder,
            Recipe.model_validate(stored["recipe"]),
            Layout(**stored["layout"]),
            stored["fingerprint"],
            Classes.from_json(stored["classes"]),
            stored["verb_names"],
            stored["noun_names"],
            stored["replicas"],
        )

    @property
    def epochs(self) -> range:
        return self.recipe.fusion.epochs(self.recipe.train.epochs)

    def export(self, out: Path) -> None:
        members = [(replica, epoch) for replica in self.replicas for epoch in self.epochs]
        for member in members:
            if not (path := probe_path(self.folder, *member)).exists():
                raise StoreError(f"{path} is missing. A run keeps only its fused epochs' probes.")
        # Without its description, a folder that holds parts of two models cannot be read.
        (out / "model.json").unlink(missing_ok=True)
        for member in members:
            with (
                probe_path(self.folder, *member).open("rb") as source,
                replacing(probe_path(out, *member)) as copy,
            ):
                shutil.copyfileobj(source, copy)
        description = {
            "format": FORMAT,
            "recipe": self.recipe.model_dump(mode="json"),
            "layout": asdict(self.layout),
            "fingerprint": self.fingerprint,
            "classes": self.classes.to_json(),
            "verb_names": self.verb_names,
            "noun_names": self.noun_names,
            "replicas": self.replicas,
        }
        write_json(out / "model.json", description)
