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

# matplotlib takes half a second to import.
lazy from tapjepa.inference.drawing.overlay import write_overlay
lazy from tapjepa.inference.drawing.picture import (
    draw_predictions,
    draw_timeline,
    note_missing_letters,
)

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
    false_alarms: float | None = None,
    picture: str | Path | None = None,
    timeline: str | Path | None = None,
    overlay: str | Path | None = None,
    checkpoint: str | Path | None = None,
    device: str = "auto",
    products: Products | None = None,
) -> list[Prediction]:
    """The best classes for an action that starts at each time, from runs or an exported model.

    It loads the model anew. For more than one call, use `load_model`.
    """
    drawings, times = Drawings(video, picture, timeline, overlay), times_of(every, start, stop)
    loaded = load_model(
        model, work=work, run=run, checkpoint=checkpoint, device=device, products=products
    )
    how = {"fps": fps, "balanced": balanced, "top": top, "false_alarms": false_alarms}
    return list(drawings.answers(loaded, at, times, **how))


class Drawings:
    """The pictures and the overlay that are asked for beside one video's predictions."""

    def __init__(
        self,
        video: Video,
        picture: str | Path | None,
        timeline: str | Path | None,
        overlay: str | Path | None,
    ) -> None:
        self._video = video
        self._picture, self._timeline, self._overlay = (
            Path(path) if path else None for path in (picture, timeline, overlay)
        )
        if self._overlay:
            _require_overlay(video, self._overlay)
        for path in filter(None, (self._picture, self._timeline)):
            if path.suffix.lower() not in PICTURE_ENDINGS:
                raise TapJepaError(
                    f"A picture must be a .png, .jpg, .svg or .pdf file, not {path}."
                )

    def answers(
        self, model: Model, at: float | Sequence[float], times: Times | None, **how: Any
    ) -> Generator[Prediction]:
        """The model's answers. The pictures are drawn after the last, or on an interruption."""
        pixels: dict[int, Pixels] = {}

        def keep_pixels(clip: Clip[ClipId]) -> None:
            if self._picture:
                pixels[clip.key.row] = clip.pixels
                if len(pixels) > PICTURED:
                    del pixels[max(pixels)]

        kept: list[Prediction] = []
        most = MAX_TIMES if self._timeline or self._overlay else PICTURED
        try:
            for prediction in model.answers(self._video, at, times, on_clip=keep_pixels, **how):
                if len(kept) < most:
                    kept.append(prediction)
                yield prediction
        finally:
            self._draw(kept, pixels)
        if self._overlay and isinstance(self._video, str | Path):
            write_overlay(Path(self._video), kept, model.gap_seconds, times, self._overlay)

    def _draw(self, kept: list[Prediction], pixels: dict[int, Pixels]) -> None:
        if kept and (self._picture or self._timeline or self._overlay):
            note_missing_letters(kept)
            if self._picture:
                frames = [pixels[row] for row in sorted(pixels)]
                draw_predictions(list(zip(kept, frames, strict=False)), self._picture)
            if self._timeline:
                draw_timeline(kept, self._timeline)


def _require_overlay(video: Video, out: Path) -> None:
    """Refuse an impossible overlay. The video must be a file, to read again and not replace."""
    path = Path(video) if isinstance(video, str | Path) else None
    if not (path and path.is_file()) or path.suffix.lower() == ".tar":
        raise TapJepaError("An overlay needs a video file, not a stream or a series of images.")
    if out.suffix.lower() != ".mp4":
        raise TapJepaError(f"An overlay must be an .mp4 file, not {out}.")
    if out.exists() and out.samefile(path):
        raise TapJepaError(f"The overlay would replace the video {path}. Give it another name.")
