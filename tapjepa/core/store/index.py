"""Where in a store each clip is.

A store's Zarr groups are named after splits, but they are only shelves. An action gets a row on the
shelf of the split in which it is first seen, and keeps that row whatever happens to it later. Rows
are never reused, so an index that is out of date is incomplete, but never wrong.
"""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import accumulate, chain, count, pairwise
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import BaseModel, Field

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import Actions, RowKey, Split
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
    """The action in each row of each shelf, stored as the attributes of the `index` group."""

    if_lost: ClassVar[str] = (
        "Without it nothing tells which clip is which. Restore it from a backup, or delete the "
        "store and extract again."
    )

    shelves: dict[str, dict[Split, Shelf]] = Field(default_factory=dict)
    """Under `actions`, the shelves that all views of actions share. A scan's go by its name."""

    @classmethod
    def spare_path(cls, path: Path) -> Path:
        """A place beside the store, since Zarr warns of any file inside that is not its own."""
        store = path.parents[1]
        return store.with_name(f".{store.name}.index.spare")

    def shelf(self, name: Split, view: View) -> Shelf:
        """The rows of one array."""
        return self.shelves.get(_kind(view), {}).get(name, Shelf())

    def rows_for(self, view: View) -> RowFinder:
        """A finder over all the shelves that hold a view's clips."""
        kind = _kind(view)
        if kind not in self._rows:
            self._rows[kind] = RowFinder(self.shelves.get(kind, {}))
        return self._rows[kind]

    @cached_property
    def _rows(self) -> dict[str, RowFinder]:
        return {}

    def places(self, clip: ClipId) -> Iterator[Place]:
        """The rows in which a clip may be, starting with its action's own row."""
        return self.rows_for(clip.view).places(clip)

    def extended(self, split: Split, view: View, actions: Actions) -> Index:
        """This index, with a new row for each of these actions that lacks a row."""
        shelves = self.shelves.get(_kind(view), {})
        known = {key for shelf in shelves.values() for key in shelf.row_keys}
        new = [key for key in actions.row_keys if key not in known]
        return self.with_shelf(split, view, self.shelf(split, view).row_keys + new) if new else self

    def with_shelf(self, split: Split, view: View, rows: list[RowKey]) -> Index:
        """This index, with one shelf's rows replaced."""
        shelf = Shelf(
            ids=[name for name, _, _ in rows],
            video_ids=[video for _, video, _ in rows],
            start_ns=[start for _, _, start in rows],
        )
        kind = _kind(view)
        return Index(shelves=self.shelves | {kind: self.shelves.get(kind, {}) | {split: shelf}})


class RowFinder:
    """Finds a clip quickly among a million rows, in some shelves laid end to end."""

    def __init__(self, shelves: dict[Split, Shelf]) -> None:
        self._shelves = list(shelves)
        self._firsts = [0, *accumulate(len(shelf.ids) for shelf in shelves.values())]
        self._ids = list(chain.from_iterable(shelf.ids for shelf in shelves.values()))
        self._videos = list(chain.from_iterable(shelf.video_ids for shelf in shelves.values()))
        self._starts = list(chain.from_iterable(shelf.start_ns for shelf in shelves.values()))
        self._latest = dict(zip(self._ids, count()))

    def places(self, clip: ClipId) -> Iterator[Place]:
        """Where a clip may be: in its action's own row, or else in a row with the same clip key."""
        if (usual := self._usual_position(clip)) is not None:
            yield self._place(usual)
        hashes, order = self._by_moment
        moment = hash(clip.video_id) ^ clip.start_ns
        first, stop = hashes.searchsorted(moment), hashes.searchsorted(moment, "right")
        found = [
            self._place(n)
            for n in order[first:stop].tolist()
            if n != usual and (self._videos[n], self._starts[n]) == (clip.video_id, clip.start_ns)
        ]
        yield from (place for place in found if place.action_id == clip.action_id)
        if clip.view.kind != "draw":
            yield from (place for place in found if place.action_id != clip.action_id)

    def holder(self, stored: Mapping[Split, set[int]]) -> Callable[[ClipId], bool]:
        """A test of whether a clip is in one of these rows of each shelf."""
        positions: set[int] = set()
        for shelf, (first, stop) in zip(self._shelves, pairwise(self._firsts), strict=True):
            positions.update(first + row for row in stored[shelf] if first + row < stop)

        def holds(clip: ClipId) -> bool:
            if self._usual_position(clip) in positions:
                return True
            return bool(positions) and any(p.row in stored[p.shelf] for p in self.places(clip))

        return holds

    def _usual_position(self, clip: ClipId) -> int | None:
        """The latest row with the clip's id, which is nearly always its own; None if it is not."""
        n = self._latest.get(clip.action_id)
        if n is None or self._starts[n] != clip.start_ns or self._videos[n] != clip.video_id:
            return None
        return n

    def _place(self, position: int) -> Place:
        shelf = bisect_right(self._firsts, position) - 1
        return Place(self._shelves[shelf], position - self._firsts[shelf], self._ids[position])

    @cached_property
    def _by_moment(self) -> tuple[Ints, Ints]:
        """The sorted hashes of each row's video and start, and the rows in that order."""
        videos = np.fromiter(map(hash, self._videos), np.int64)
        hashes = videos ^ np.array(self._starts, np.int64)
        order = np.argsort(hashes, kind="stable")
        return hashes[order], order


def _kind(view: View) -> str:
    return view.name if view.kind == "scan" else ACTIONS
