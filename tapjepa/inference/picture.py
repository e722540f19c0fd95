"""A picture of the observed frames with the predictions, like the paper's figures 2 and 3."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.figure import Figure, SubFigure

from tapjepa.core.recipe import FIELDS
from tapjepa.core.system.files import replacing
from tapjepa.extract.video.augment import Pixels
from tapjepa.inference.answers import Prediction
from tapjepa.report.charts import ACCENT, STYLE

FRAMES, GUESSES, NAME_CHARACTERS = 6, 5, 24


def draw_predictions(rows: Sequence[tuple[Prediction, Pixels]], path: Path) -> None:
    with rc_context(STYLE), replacing(path) as file:
        figure = Figure(figsize=(9, 3.5 * len(rows)), layout="constrained")
        panels = figure.subfigures(len(rows), squeeze=False, hspace=0.06 / len(rows))[:, 0]
        for panel, (prediction, pixels) in zip(panels, rows, strict=True):
            _draw_one(panel, prediction, pixels)
        figure.savefig(
            file, format=path.suffix[1:].lower(), dpi=120, bbox_inches="tight", pad_inches=0.15
        )


def _draw_one(panel: SubFigure, prediction: Prediction, pixels: Pixels) -> None:
    panel.suptitle(f"What starts at {prediction.at:g} s? The model saw:", fontweight="bold")
    above, below = panel.subfigures(2, squeeze=False, height_ratios=(1.15, 1))[:, 0]
    shown = np.linspace(0, len(pixels) - 1, min(FRAMES, len(pixels))).round().astype(int)
    for axes, frame in zip(above.subplots(1, len(shown)), shown, strict=True):
        axes.imshow(pixels[frame], interpolation="bicubic")
        axes.set_title(f"{prediction.frame_times[frame]:.2f} s", fontsize=9)
        axes.set_axis_off()
    for axes, field in zip(below.subplots(1, len(FIELDS)), FIELDS, strict=True):
        guesses = getattr(prediction, field)[:GUESSES]
        bars = axes.barh(range(len(guesses)), [g.probability for g in guesses], color=ACCENT)
        axes.bar_label(bars, [f"{g.probability:.0%}" for g in guesses], padding=3)
        axes.set_yticks(range(len(guesses)), [g.name[:NAME_CHARACTERS] for g in guesses])
        axes.set(title=field.capitalize(), xlim=(0, 1.25), xticks=[])
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines["bottom"].set_visible(False)
