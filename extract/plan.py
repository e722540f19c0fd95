"""Planning an extraction: its recipe, the clips that are left to do, and whether they fit."""

import math
import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple, Self

from tapjepa.core.data.windows import ClipId
from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.recipe import DIVISION_SETTINGS, BackboneSettings, Recipe, parse_sets
from tapjepa.core.recipe_files import SHIPPED, recipe_settings
from tapjepa.core.store.editing import existing_store, with_views_of
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.lineage import VIEW_SETTINGS
from tapjepa.core.store.request import Request
from tapjepa.core.store.tokens import CHECKSUM_BYTES, TokenStore, has_store
from tapjepa.core.store.work import STORE_NAME, Work
from tapjepa.core.system.console import format_bytes, say
from tapjepa.extract.backbone.architecture import Architecture
from tapjepa.extract.backbone.cost import released_architecture

# This imports torch, which planning with a released checkpoint does without.
lazy from tapjepa.extract.backbone.checkpoints import open_checkpoint

SMALLER_CACHES: tuple[dict[str, int], ...] = (
    {},
    {"cache.bits": 8},
    {"cache.bits": 4},
    {"cache.bits": 2},
    {"cache.bits": 1},
    {"cache.bits": 1, "cache.max_tokens": 1280},
)
"""What to suggest when a cache does not fit, from the least loss of accuracy to the most."""


def choose_recipe(name: str | None, root: Path | None, sets: Iterable[str]) -> Recipe:
    """The recipe to extract with: the named one, the work folder's or `full`; then `--set`.

    A store keeps its views and its hold-out unless the user's own file or `--set` names others. So
    the same command never starts days of new extraction because a default has changed.
    """
    if root is None or not Work.exists(root):
        return Recipe().updated(recipe_settings(name or "full") | parse_sets(sets))
    stored = Work.open(root).recipe
    settings = stored.flat() if name is None else recipe_settings(name)
    if not has_store(root / STORE_NAME):
        return Recipe().updated(settings | parse_sets(sets))
    views = {
        key: value
        for key, value in stored.flat().items()
        if key in VIEW_SETTINGS + DIVISION_SETTINGS
    }
    settings = settings | views if name in SHIPPED else views | settings
    asked = Recipe().updated(settings | parse_sets(sets))
    if (kept := with_views_of(stored, asked)) != asked:
        say(
            f"A store gives up no training view, so {root} keeps cache.draws={kept.cache.draws} "
            f"and cache.plain={str(kept.cache.plain).lower()}. `train-probes` can use fewer."
        )
    return kept


def backbone_architecture(settings: BackboneSettings) -> Architecture:
    """The sizes of a backbone. A released checkpoint need not be downloaded for this."""
    if released := released_architecture(settings.checkpoint):
        return released

    checkpoint = open_checkpoint(settings.checkpoint)
    return Architecture.of(checkpoint, settings.heads, settings.predictor_heads)


def encoder_width(settings: BackboneSettings) -> int:
    """The width of the tokens."""
    return backbone_architecture(settings).encoder.width


def clip_bytes(layout: Layout) -> int:
    """The size of one clip's file."""
    return layout.dtype.itemsize + CHECKSUM_BYTES


class Room(NamedTuple):
    """The free bytes and inodes of a disk."""

    bytes: int
    files: float = math.inf

    @classmethod
    def at(cls, root: Path) -> Self:
        """The room on the disk that holds a folder, or would hold it once it is made."""
        root = root.absolute()
        disk = next(folder for folder in (root, *root.parents) if folder.exists())
        inodes = os.statvfs(disk)
        return cls(shutil.disk_usage(disk).free, inodes.f_favail if inodes.f_files else math.inf)

    def holds(self, clips: int, layout: Layout) -> bool:
        """Whether this many clips fit."""
        return clips * clip_bytes(layout) <= self.bytes and clips <= self.files


@dataclass(frozen=True)
class Plan:
    """The clips that a request wants and a work folder lacks, and the free room on its disk."""

    root: Path
    request: Request
    store: TokenStore | None
    layout: Layout
    pending: list[ClipId]
    room: Room

    @classmethod
    def of(cls, root: Path, request: Request, width: int, room: Room | None = None) -> Self:
        """Plan an extraction, writing nothing. A request that contradicts the store is refused."""
        if unknown := request.skipped_videos - request.annotations.video_ids:
            raise TapJepaError(f"No action is in the skipped video {first_few(sorted(unknown))}.")
        # Measured before the clips are listed, so that a clip written meanwhile does not count
        # twice.
        room = room or Room.at(root)
        store = existing_store(root, request)
        pending = store.pending(request) if store else request.clips({})
        return cls(root, request, store, Layout.of(request.recipe, width), pending, room)

    @property
    def needed_bytes(self) -> int:
        """The size of the pending clips."""
        return len(self.pending) * clip_bytes(self.layout)

    def summary(self) -> str:
        """Three lines for the user: the actions, the clips to extract and the room they need."""
        splits = self.request.annotations.splits
        actions = ", ".join(f"{len(actions):,} {split}" for split, actions in splits.items())
        files = f" and {self.room.files:,} files" if self.room.files < math.inf else ""
        return (
            f"Actions: {sum(map(len, splits.values())):,} ({actions})\n"
            f"Clips to extract: {len(self.pending):,}, each of {self.layout.tokens:,} tokens "
            f"and {format_bytes(clip_bytes(self.layout))}\n"
            f"Needed: {format_bytes(self.needed_bytes)} in {len(self.pending):,} files; "
            f"free: {format_bytes(self.room.bytes)}{files}"
        )

    def require_room(self, run_bytes: int = 0) -> None:
        """Refuse a cache that will not fit beside a run, and suggest a cache that would."""
        room = self.room._replace(bytes=self.room.bytes - run_bytes)
        if not room.holds(len(self.pending), self.layout):
            run = f" A run needs {format_bytes(run_bytes)} more." if run_bytes else ""
            raise TapJepaError(
                f"The cache will not fit in {self.root}: it needs "
                f"{format_bytes(self.needed_bytes)} in {len(self.pending):,} files, and "
                f"{format_bytes(self.room.bytes)} is free.{run} {self._what_would_fit(room)}"
            )

    def _what_would_fit(self, room: Room) -> str:
        recipe, own = self.request.recipe, self.request.recipe.flat()
        fewest = 0 if recipe.cache.plain else 1
        fewer_draws = [n for n in (2, 1, fewest) if n < recipe.cache.draws]
        counts = {n: self._clip_count(draws=n) for n in {recipe.cache.draws, *fewer_draws}}
        # Pooling costs more accuracy than fewer draws do, so it is the last resort.
        choices = [(draws, change) for draws in sorted(counts)[::-1] for change in SMALLER_CACHES]
        for draws, change in sorted(choices, key=lambda choice: "cache.max_tokens" in choice[1]):
            settings = change | {"cache.draws": draws}
            if change.get("cache.bits", 0) > recipe.cache.bits:
                continue
            layout = Layout.of(recipe.updated(settings), self.layout.width)
            sets = [f"--set {key}={value}" for key, value in settings.items() if own[key] != value]
            size = format_bytes(counts[draws] * clip_bytes(layout))
            advice = f"{' '.join(sets) or 'this cache'} ({size})"
            if room.holds(counts[draws], layout):
                return f"In a new work folder, this would fit: {advice}."
        return f"Use a larger disk: even the smallest, {advice}, would not fit."

    def _clip_count(self, draws: int) -> int:
        recipe = self.request.recipe.updated({"cache.draws": draws})
        return len(replace(self.request, recipe=recipe).clips({}))
