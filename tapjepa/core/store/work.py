"""A work folder: the recipe and labels that it remembers, its tokens and its runs."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from tapjepa.core.data.annotations import Actions, Annotations, Split
from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.errors import StoreError, TapJepaError, first_few
from tapjepa.core.recipe import Recipe, differences, load_recipe
from tapjepa.core.system.files import read_json, write_json

FORMAT = 1


def require_format(stored: Mapping[str, Any], path: Path) -> None:
    if stored.get("format") != FORMAT:
        raise StoreError(
            f"{path} has format {stored.get('format')}, and this release reads format {FORMAT}. "
            "Upgrade tapjepa."
        )


@dataclass(frozen=True)
class Work:
    root: Path
    recipe: Recipe
    annotations: Annotations
    data_roots: list[Path]
    skipped_videos: frozenset[str]

    @staticmethod
    def exists(root: Path) -> bool:
        return (root / "work.json").exists()

    @classmethod
    def open(cls, root: Path) -> Self:
        if not cls.exists(root):
            raise StoreError(f"{root} is not a work folder. Run `make extract` first.")
        stored = read_json(root / "work.json")
        require_format(stored, root)
        return cls(
            root,
            Recipe.model_validate(stored["recipe"]),
            Annotations.from_json(read_json(root / "annotations.json")),
            [Path(folder) for folder in stored["data_roots"]],
            frozenset(stored["skipped_videos"]),
        )

    def save(self) -> None:
        write_json(self.root / "annotations.json", self.annotations, indent=False)
        stored = {
            "format": FORMAT,
            "recipe": self.recipe.model_dump(mode="json"),
            "data_roots": [str(folder.absolute()) for folder in self.data_roots],
            "skipped_videos": sorted(self.skipped_videos),
        }
        write_json(self.root / "work.json", stored)

    def run_folder(self, name: str) -> Path:
        if not re.fullmatch(r"\w[\w.+=-]{0,99}", name):
            raise TapJepaError(f"A run's name is letters, digits and _.+=-, not {name!r}.")
        return self.root / "runs" / name

    def lock_file(self, name: str) -> Path:
        return self.root / "locks" / f"{name}.lock"

    def require_same_clips(self, new: "Work") -> None:
        """Refuse settings or action times under which a stored clip would mean something else."""
        changes = differences(clip_settings(self.recipe), clip_settings(new.recipe))
        for split, actions in self.annotations.splits.items():
            changes += _changed_actions(split, actions, new.annotations.split(split))
        refuse_changes(self.root, changes)


def clip_settings(recipe: Recipe) -> dict[str, Any]:
    """The part of a store's fingerprint that is known before the weights are opened."""
    settings = recipe.flat("clip", "cache")
    del settings["cache.draws"]
    if not recipe.cache.max_tokens:
        del settings["cache.pooling"]
    backbone = recipe.flat("backbone")
    keys = ("backbone.mask_token", "backbone.rescale_positions")
    return settings | {key: backbone[key] for key in keys}


def refuse_changes(root: Path, changes: list[str]) -> None:
    if changes:
        raise StoreError(
            f"{root} holds tokens made otherwise: {first_few(changes, '; ')}. "
            "Go back to what it was made with, or use a new work folder."
        )


def _changed_actions(split: Split, old: Actions, new: Actions) -> list[str]:
    if old.narration_ids != new.narration_ids:
        changed = sorted(set(old.narration_ids) ^ set(new.narration_ids))
        return [f"the {split} split has gained or lost {first_few(changed)}"]
    moved = (old.start_ns != new.start_ns) | (np.array(old.video_ids) != np.array(new.video_ids))
    return [
        f"the start of {old.narration_ids[row]} was {old.start_ns[row] / SECOND_NS} s in "
        f"{old.video_ids[row]} and is now {new.start_ns[row] / SECOND_NS} s in {new.video_ids[row]}"
        for row in np.flatnonzero(moved)
    ]


def choose_recipe(name: str | None, root: Path | None, sets: Iterable[str]) -> Recipe:
    """The named recipe, or else the work folder's own, or else `full`; then `--set`."""
    if name is None and root is not None and Work.exists(root):
        return Work.open(root).recipe.with_sets(sets)
    return load_recipe(name or "full").with_sets(sets)
