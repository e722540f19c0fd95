"""Pictures of predictions: with their frames, like the paper's figures 2 and 3; or over time."""

import textwrap
import warnings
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
from matplotlib.font_manager import findfont, get_font

from tapjepa.core.errors import first_few
from tapjepa.core.system.console import say
from tapjepa.core.system.files import replacing
from tapjepa.extract.video.augment import Pixels
from tapjepa.fuse.history.recall import describe_remembered
from tapjepa.inference.answers import ContinuousPrediction, Prediction
from tapjepa.report.charts import ACCENT, STYLE

FRAMES, GUESSES, NAME_CHARACTERS = 6, 5, 24
TIMELINE_CLASSES = 12
FONT = "DejaVu Sans"
ALERT = "#b3261e"


def note_missing_letters(predictions: Sequence[Prediction]) -> None:
    """Say once if some class names have letters that the font lacks."""
    drawn = get_font(findfont(FONT)).get_charmap()
    names = {guess.name for one in predictions for some in one.guesses.values() for guess in some}
    if lacking := sorted(n for n in names if not all(ord(c) in drawn or c.isspace() for c in n)):
        say(f"The font lacks letters of {first_few(lacking, most=3)}, which are drawn as boxes.")


@contextmanager
def _figure(path: Path, height: float) -> Iterator[Figure]:
    with rc_context(STYLE), warnings.catch_warnings(), replacing(path) as file:
        # `note_missing_letters` says this once.
        warnings.filterwarnings("ignore", "Glyph .* missing from|Matplotlib currently does not")
        yield (figure := Figure(figsize=(9, height), layout="constrained"))
        kind = path.suffix[1:].lower()
        figure.savefig(file, format=kind, dpi=120, bbox_inches="tight", pad_inches=0.15)


def draw_predictions(rows: Sequence[tuple[Prediction, Pixels]], path: Path) -> None:
    """Draw each prediction under the frames that the model saw."""
    with _figure(path, 3.5 * len(rows)) as figure:
        panels = figure.subfigures(len(rows), squeeze=False, hspace=0.06 / len(rows))[:, 0]
        for panel, (prediction, pixels) in zip(panels, rows, strict=True):
            _draw_one(panel, prediction, pixels)


def _draw_one(panel: SubFigure, prediction: Prediction, pixels: Pixels) -> None:
    panel.suptitle(f"If an action starts at {prediction.at:g} s, which? It saw:", fontweight="bold")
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
    """Draw the probabilities of the most predicted classes over time, and any alerts."""
    in_time = sorted({one.at: one for one in predictions}.values(), key=lambda one: one.at)
    continuous = [one for one in in_time if isinstance(one, ContinuousPrediction)]
    fields = ["now", "next", "action"] if continuous else list(in_time[0].guesses)
    heights = [2.5] * len(fields) + [1.4] * bool(continuous)
    with _figure(path, 0.6 + sum(heights)) as figure:
        grid = figure.subplots(len(heights), sharex=True, squeeze=False, height_ratios=heights)
        charts = list(grid[:, 0])
        meshes = [_draw_field(axes, in_time, f) for axes, f in zip(charts, fields, strict=False)]
        if continuous:
            _draw_alerts(charts[-1], continuous)
        charts[-1].set_xlabel("When an action would start, one gap after the last frame seen (s)")
        figure.colorbar(meshes[0], ax=charts, label="Probability", aspect=15 * len(fields))


def _draw_alerts(axes: Axes, predictions: Sequence[ContinuousPrediction]) -> None:
    axes.plot([p.at for p in predictions], [p.starts_soon for p in predictions], color=ACCENT)
    alerts = [one for one in predictions if one.alert]
    axes.scatter([p.at for p in alerts], [p.starts_soon for p in alerts], color=ALERT, zorder=3)
    axes.set(title="Starts soon, with each alert in red", ylim=(0, 1.08))


def _draw_field(axes: Axes, predictions: Sequence[Prediction], field: str) -> ScalarMappable:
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
