"""Which clips a recipe asks for, of a dataset."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from tapjepa.core.arrays import Mask
from tapjepa.core.data.annotations import Actions, Annotations, Split, dataset_classes
from tapjepa.core.data.holdout import holdout_rows, holdout_split
from tapjepa.core.data.windows import EVALUATION, ClipId, View, clip_ids, distinct_clips
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import Recipe

MAX_HISTORY_CELLS = 20_000_000


@dataclass(frozen=True)
class Request:
    """The clips that a store should hold, wherever it is and whatever it holds now."""

    recipe: Recipe
    annotations: Annotations
    skipped_videos: frozenset[str] = frozenset()
    video_ends_ns: Mapping[str, int] = field(default_factory=dict)
    """Where the videos end, as far as they have been measured for a scan of every moment."""

    def __post_init__(self) -> None:
        """Refuse too many classes for the tables of what follows what, which a scan needs."""
        if self.recipe.scan:
            classes = dataset_classes(self.annotations, self.annotations.split("train"))
            if (cells := sum(classes.annotated.sizes) * sum(classes.sizes)) > MAX_HISTORY_CELLS:
                raise TapJepaError(
                    f"There are too many classes for history or continuous anticipation: the "
                    f"annotated ones times all of them make {cells:,}, and the limit is "
                    f"{MAX_HISTORY_CELLS:,}."
                )

    def arrays(self) -> Iterator[tuple[Split, View]]:
        """Each split with each of its views.

        Validation has draws too, so that the hold-out can change without extraction.
        """
        recipe = self.recipe
        scan = [recipe.scan] if recipe.scan else []
        for split in self.annotations.splits:
            is_scored = split == "test" or split == holdout_split(self.annotations)
            is_scored |= recipe.train.splits_anew
            views = [EVALUATION] if is_scored or recipe.cache.plain else []
            if split != "test":
                views += recipe.draws
            if is_scored and split != "test":
                views += recipe.extra_gaps
            if is_scored or recipe.continuous.enabled:
                views += scan
            yield from ((split, view) for view in views)

    def table(self, split: Split, view: View) -> Actions:
        """What a split has clips of in a view."""
        ends = self.video_ends_ns if self.recipe.continuous.enabled else None
        return self.recipe.window.table(self.annotations.split(split), view, ends)

    def clips_of(self, split: Split, view: View, first_frame_ns: Mapping[str, int]) -> list[ClipId]:
        """The clips that a split's rows want in one view."""
        table = self.table(split, view)
        rows = self.usable(table, view, first_frame_ns)
        is_history_scan = view.kind == "scan" and not self.recipe.continuous.enabled
        is_only_scored = view.kind == "gap" or is_history_scan
        if split == "train" and is_only_scored and not self.recipe.train.splits_anew:
            held = holdout_rows(self.annotations, self.recipe.train.holdout)
            rows &= table.in_videos(self.annotations.split(split).take(held).video_ids)
        return clip_ids(view, table, np.flatnonzero(rows).tolist())

    def clips(self, first_frame_ns: Mapping[str, int]) -> list[ClipId]:
        """Every clip that is wanted, given when the videos that start late show a first frame."""
        return distinct_clips(
            clip for array in self.arrays() for clip in self.clips_of(*array, first_frame_ns)
        )

    def usable(self, table: Actions, view: View, first_frame_ns: Mapping[str, int]) -> Mask:
        """Whether each row has a clip in a view: a legal frame, in a video that is not skipped."""
        legal = self.recipe.window.has_frame(table, view, first_frame_ns)
        return legal & ~table.in_videos(self.skipped_videos)
