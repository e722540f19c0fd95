"""Where in a store each clip is.

A store's Zarr groups are named after splits, but they are only shelves. An action gets a row on the
shelf of the split in which it is first seen, and keeps that row whatever happens to it later. Rows
are never reused, so an index that is out of date is incomplete, but never wrong.
"""

from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

from pydantic import BaseModel, Field

from tapjepa.core.data.annotations import SPLITS, Actions, RowKey, Split
from tapjepa.core.data.windows import ClipId, View
from tapjepa.core.store.header import GroupDocument

INDEX_FILE = "index/zarr.json"
ACTIONS = "actions"


class Shelf(BaseModel, frozen=True, extra="forbid"):
    """The rows of a group's arrays."""

    ids: list[str] = []
    video_ids: list[str] = []
    start_ns: list[int] = []

    @property
    def row_keys(self) -> list[RowKey]:
        """The action that each row was given to."""
        return list(zip(self.ids, self.video_ids, self.start_ns, strict=True))


class Place(NamedTuple):
    """A row of a shelf, and the id of the action that was given it."""

    shelf: Split
    row: int
    action_id: str


class Index(GroupDocument, frozen=True):
    """The attributes of the store's `index` group."""

    if_lost: ClassVar[str] = (
        "Without it nothing tells which clip is which. Restore it from a backup, or delete the "
        "store and extract again."
    )

    shelves: dict[str, dict[Split, Shelf]] = Field(default_factory=dict)
    """Under `actions`, those of every view of actions. Each scan has its own, under its name."""

    @classmethod
    def spare_path(cls, path: Path) -> Path:
        """Beside the store, since Zarr warns of any file inside that is not its own."""
        store = path.parents[1]
        return store.with_name(f".{store.name}.index.spare")

    def shelf(self, name: Split, view: View) -> Shelf:
        """The rows of one array."""
        return self.shelves.get(_kind(view), {}).get(name, Shelf())

    def places(self, clip: ClipId) -> list[Place]:
        """Where a clip may be: in its action's own row, or else in one that has the same key."""
        moments = self._places_by_moment.get(_kind(clip.view), {})
        found = moments.get((clip.video_id, clip.start_ns), [])
        if len(found) == 1 and found[0].action_id == clip.action_id:
            return found
        own = [place for place in found if place.action_id == clip.action_id]
        others = [place for place in found if place.action_id != clip.action_id]
        return own if clip.view.kind == "draw" else own + others

    def extended(self, split: Split, view: View, actions: Actions) -> "Index":
        """This index, with a row for each of these actions that has none."""
        shelves = self.shelves.get(_kind(view), {})
        known = {key for shelf in shelves.values() for key in shelf.row_keys}
        new = [key for key in actions.row_keys if key not in known]
        return self.with_shelf(split, view, self.shelf(split, view).row_keys + new) if new else self

    def with_shelf(self, split: Split, view: View, rows: list[RowKey]) -> "Index":
        """This index, with one shelf's rows replaced."""
        shelf = Shelf(
            ids=[name for name, _, _ in rows],
            video_ids=[video for _, video, _ in rows],
            start_ns=[start for _, _, start in rows],
        )
        kind = _kind(view)
        return Index(shelves=self.shelves | {kind: self.shelves.get(kind, {}) | {split: shelf}})

    @cached_property
    def _places_by_moment(self) -> dict[str, dict[tuple[str, int], list[Place]]]:
        kinds: dict[str, dict[tuple[str, int], list[Place]]] = {}
        for kind, shelves in self.shelves.items():
            places = kinds[kind] = {}
            for name in SPLITS:
                shelf = shelves.get(name, Shelf())
                for row, moment in enumerate(zip(shelf.video_ids, shelf.start_ns, strict=True)):
                    places.setdefault(moment, []).append(Place(name, row, shelf.ids[row]))
        return kinds


def _kind(view: View) -> str:
    return view.name if view.kind == "scan" else ACTIONS
