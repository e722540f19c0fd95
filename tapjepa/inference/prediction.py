"""Predicting in one call: load a model, answer, and draw."""

import math
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import Any

from tapjepa.core.data.windows import ClipId
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import Products
from tapjepa.extract.video.augment import Pixels
from tapjepa.extract.video.clips import Clip
from tapjepa.inference.answers import Prediction
from tapjepa.inference.model import MAX_TIMES, Model, Video, load_model
from tapjepa.inference.times import Times, times_of

PICTURED = 8
PICTURE_ENDINGS = (".png", ".jpg", ".jpeg", ".svg", ".pdf")


def predict(
    video: Video,
    at: float | Sequence[float] = (),
    *,
    every: float | None = None,
    start: float = 0.0,
    stop: float = math.inf,
    fps: float | None = None,
    work: str | Path | None = None,
    run: str | Sequence[str] = "default",
    model: str | Path | None = None,
    balanced: bool = False,
    top: int = 5,
    picture: str | Path | None = None,
    timeline: str | Path | None = None,
    checkpoint: str | Path | None = None,
    device: str = "auto",
    products: Products | None = None,
) -> list[Prediction]:
    """The best classes for an action that starts at each time, from runs or an exported model.

    It loads the model anew. For more than one call, use `load_model`.
    """
    drawings, times = Drawings(picture, timeline), times_of(every, start, stop)
    loaded = load_model(
        model, work=work, run=run, checkpoint=checkpoint, device=device, products=products
    )
    return list(drawings.answers(loaded, video, at, times, fps=fps, balanced=balanced, top=top))


class Drawings:
    """The pictures that are asked for beside the predictions."""

    def __init__(self, picture: str | Path | None, timeline: str | Path | None) -> None:
        self._picture, self._timeline = (Path(p) if p else None for p in (picture, timeline))
        for path in filter(None, (self._picture, self._timeline)):
            if path.suffix.lower() not in PICTURE_ENDINGS:
                raise TapJepaError(
                    f"A picture must be a .png, .jpg, .svg or .pdf file, not {path}."
                )

    def answers(
        self,
        model: Model,
        video: Video,
        at: float | Sequence[float],
        times: Times | None,
        **how: Any,
    ) -> Generator[Prediction, None, None]:
        """The model's answers. The pictures are drawn after the last, or on an interruption."""
        pixels: dict[int, Pixels] = {}

        def keep_pixels(clip: Clip[ClipId]) -> None:
            if self._picture:
                pixels[clip.key.row] = clip.pixels
                if len(pixels) > PICTURED:
                    del pixels[max(pixels)]

        kept: list[Prediction] = []
        most = MAX_TIMES if self._timeline else PICTURED
        try:
            for prediction in model.answers(video, at, times, onlooker=keep_pixels, **how):
                if len(kept) < most:
                    kept.append(prediction)
                yield prediction
        finally:
            self._draw(kept, pixels)

    def _draw(self, kept: list[Prediction], pixels: dict[int, Pixels]) -> None:
        if kept and (self._picture or self._timeline):
            # matplotlib takes half a second to import.
            from tapjepa.inference.picture import draw_predictions, draw_timeline

            if self._picture:
                frames = [pixels[row] for row in sorted(pixels)]
                draw_predictions(list(zip(kept, frames, strict=False)), self._picture)
            if self._timeline:
                draw_timeline(kept, self._timeline)
