"""What an extraction has left to do, and whether it fits."""

import math
import os
import shutil
from dataclasses import dataclass
from typing import Self

from tapjepa.core.data.windows import View, split_draws
from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.recipe import BackboneSettings
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.tokens import CHECKSUM_BYTES, pending_views
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import format_bytes
from tapjepa.extract.backbone.catalogue import released_width

SMALLER_CACHES = (
    {"cache.bits": 8},
    {"cache.bits": 8, "cache.max_tokens": 1280},
    {"cache.bits": 4, "cache.max_tokens": 1280},
)


@dataclass(frozen=True)
class Plan:
    work: Work
    layout: Layout
    pending: list[View]
    free_bytes: int
    free_files: float

    @classmethod
    def of(cls, work: Work, width: int) -> Self:
        if unknown := work.skipped_videos - work.annotations.video_ids:
            raise TapJepaError(f"No action is in the skipped video {first_few(sorted(unknown))}.")
        if Work.exists(work.root):
            Work.open(work.root).require_same_clips(work)
        root = work.root.absolute()
        disk = next(folder for folder in (root, *root.parents) if folder.exists())
        # Measured before the clips are listed, so that none written meanwhile counts twice.
        free_bytes, inodes = shutil.disk_usage(disk).free, os.statvfs(disk)
        free_files = inodes.f_favail if inodes.f_files else math.inf
        return cls(work, Layout.of(work.recipe, width), pending_views(work), free_bytes, free_files)

    @property
    def needed_bytes(self) -> int:
        return len(self.pending) * _clip_bytes(self.layout)

    def summary(self) -> str:
        splits = self.work.annotations.splits
        actions = ", ".join(f"{len(actions):,} {split}" for split, actions in splits.items())
        return (
            f"Actions: {sum(map(len, splits.values())):,} ({actions})\n"
            f"Clips to extract: {len(self.pending):,}, each of {self.layout.tokens:,} tokens "
            f"and {format_bytes(_clip_bytes(self.layout))}\n"
            f"Needed: {format_bytes(self.needed_bytes)} in {len(self.pending):,} files; "
            f"free: {format_bytes(self.free_bytes)} and {self.free_files:,} files"
        )

    def require_room(self) -> None:
        if self.needed_bytes > self.free_bytes or len(self.pending) > self.free_files:
            raise TapJepaError(
                f"The cache will not fit in {self.work.root}: it needs "
                f"{format_bytes(self.needed_bytes)} in {len(self.pending):,} files, and "
                f"{format_bytes(self.free_bytes)} is free. {self._what_would_fit()}"
            )

    def _what_would_fit(self) -> str:
        recipe, splits = self.work.recipe, self.work.annotations.splits
        for draws in range(recipe.cache.draws, 0, -1):
            clips = sum(len(splits[split]) * len(split_draws(split, draws)) for split in splits)
            for change in ({}, *SMALLER_CACHES):
                settings = change | {"cache.draws": draws}
                size = clips * _clip_bytes(Layout.of(recipe.updated(settings), self.layout.width))
                sets = [f"--set {k}={v}" for k, v in settings.items() if recipe.flat()[k] != v]
                advice = f"{' '.join(sets) or 'this cache'} ({format_bytes(size)})"
                if size <= self.free_bytes and clips <= self.free_files:
                    return f"In a new work folder, this would fit: {advice}."
        return f"Use a larger disk: even the smallest, {advice}, would not fit."


def _clip_bytes(layout: Layout) -> int:
    return layout.dtype.itemsize + CHECKSUM_BYTES


def encoder_width(settings: BackboneSettings) -> int:
    if width := released_width(settings.checkpoint):
        return width
    from tapjepa.extract.backbone.checkpoints import open_checkpoint

    return open_checkpoint(settings.checkpoint).shape("encoder.patch_embed.proj.weight")[0]
