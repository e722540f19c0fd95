"""Pictures of predictions: with their frames, like the paper's figures 2 and 3; or over time."""

import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure, SubFigure

from tapjepa.core.data.labels import FieldName
from tapjepa.core.system.files import replacing
from tapjepa.extract.video.augment import Pixels
from tapjepa.fuse.memory import describe_remembered
from tapjepa.inference.answers import Prediction
from tapjepa.report.charts import ACCENT, STYLE

FRAMES, GUESSES, NAME_CHARACTERS = 6, 5, 24
TIMELINE_CLASSES = 12


@contextmanager
def _figure(path: Path, height: float) -> Iterator[Figure]:
    with rc_context(STYLE), replacing(path) as file:
        yield (figure := Figure(figsize=(9, height), layout="constrained"))
        kind = path.suffix[1:].lower()
        figure.savefig(file, format=kind, dpi=120, bbox_inches="tight", pad_inches=0.15)


def draw_predictions(rows: Sequence[tuple[Prediction, Pixels]], path: Path) -> None:
    """Each prediction under the frames that the model saw."""
    with _figure(path, 3.5 * len(rows)) as figure:
        panels = figure.subfigures(len(rows), squeeze=False, hspace=0.06 / len(rows))[:, 0]
        for panel, (prediction, pixels) in zip(panels, rows, strict=True):
            _draw_one(panel, prediction, pixels)


def _draw_one(panel: SubFigure, prediction: Prediction, pixels: Pixels) -> None:
    panel.suptitle(f"What starts at {prediction.at:g} s? The model saw:", fontweight="bold")
    above, below = panel.subfigures(2, squeeze=False, height_ratios=(1.15, 1))[:, 0]
    shown = np.linspace(0, len(pixels) - 1, min(FRAMES, len(pixels))).round().astype(int)
    for axes, frame in zip(above.subplots(1, len(shown)), shown, strict=True):
        axes.imshow(pixels[frame], interpolation="bicubic")
        axes.set_title(f"{prediction.frame_times[frame]:.2f} s", fontsize=9)
        axes.set_axis_off()
    if prediction.remembered:
        remembered = f"It remembers: {describe_remembered(prediction.remembered)}"
        above.supxlabel(textwrap.shorten(remembered, 130), fontsize=9)
    fields = prediction.guesses
    charts = below.subplots(1, len(fields), squeeze=False)[0]
    for axes, (field, every_guess) in zip(charts, fields.items(), strict=True):
        guesses = every_guess[:GUESSES]
        bars = axes.barh(range(len(guesses)), [g.probability for g in guesses], color=ACCENT)
        axes.bar_label(bars, [f"{g.probability:.0%}" for g in guesses], padding=3)
        axes.set_yticks(range(len(guesses)), [g.name[:NAME_CHARACTERS] for g in guesses])
        axes.set(title=field.capitalize(), xlim=(0, 1.25), xticks=[])
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines["bottom"].set_visible(False)


def draw_timeline(predictions: Sequence[Prediction], path: Path) -> None:
    """For each field, the probability over time of the classes that were predicted most."""
    in_time = sorted({one.at: one for one in predictions}.values(), key=lambda one: one.at)
    fields = list(in_time[0].guesses)
    with _figure(path, 0.6 + 2.5 * len(fields)) as figure:
        charts = figure.subplots(len(fields), sharex=True, squeeze=False)[:, 0]
        meshes = [_draw_field(axes, in_time, f) for axes, f in zip(charts, fields, strict=True)]
        charts[-1].set_xlabel("When the action would start (s)")
        figure.colorbar(meshes[0], ax=list(charts), label="Probability", aspect=15 * len(fields))


def _draw_field(axes: Axes, predictions: Sequence[Prediction], field: FieldName) -> ScalarMappable:
    chances = [{g.name: g.probability for g in one.guesses[field]} for one in predictions]
    totals: dict[str, float] = defaultdict(float)
    for name, probability in (pair for some in chances for pair in some.items()):
        totals[name] += probability
    names = sorted(totals, key=totals.__getitem__, reverse=True)[:TIMELINE_CLASSES]
    grid = [[some.get(name, 0) for some in chances] for name in names]
    shades = LinearSegmentedColormap.from_list("chance", ["white", ACCENT])
    times = np.array([one.at for one in predictions])
    half_step = np.diff(times).min() / 2 if len(times) > 1 else 0.5
    edges = [times[0] - half_step, *(times[1:] + times[:-1]) / 2, times[-1] + half_step]
    mesh = axes.pcolormesh(
        edges, range(len(names) + 1), grid, cmap=shades, vmin=0, vmax=1, rasterized=True
    )
    axes.set_yticks(
        np.arange(len(names)) + 0.5, [name[:NAME_CHARACTERS] for name in names], fontsize=9
    )
    axes.set_title(field.capitalize())
    axes.invert_yaxis()
    axes.tick_params(axis="y", length=0)
    return mesh
