"""The report's charts, as SVG."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from tapjepa.core.arrays import Ints, Mask
from tapjepa.core.data.labels import Classes, FieldName
from tapjepa.core.scoring.metrics import class_recall

ACCENT, MUTED = "#1f6f8b", "#b3b9c0"
STYLE: Any = {
    # A dollar sign in a class's name is text, not mathematics.
    "text.parse_math": False,
    "font.size": 10,
    "axes.titlesize": 11,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "svg.hashsalt": "tapjepa",
}
COUNT_BINS = {"0": 0, "1-3": 1, "4-15": 4, "16-63": 16, "64-255": 64, "256+": 256}


@contextmanager
def _chart(svg: io.BytesIO, **labels: str) -> Iterator[Axes]:
    with rc_context(STYLE):
        figure = Figure(figsize=(3.7, 2.7), layout="constrained")
        axes = figure.subplots()
        axes.set(**labels)
        yield axes
        figure.savefig(svg, format="svg", metadata={"Date": None})


def by_epoch(title: str, curves: Mapping[int, Sequence[float | None]], fused: range) -> bytes:
    """A chart with a line for each replica, and a band over the fused epochs."""
    with _chart(svg := io.BytesIO(), title=title, xlabel="Epoch") as axes:
        axes.axvspan(fused[0] - 0.5, fused[-1] + 0.5, color=MUTED, alpha=0.25, linewidth=0)
        for replica, values in curves.items():
            style = {"color": f"C{replica}", "marker": ".", "markersize": 3, "linewidth": 1}
            axes.plot(range(1, len(values) + 1), values, label=str(replica), **style)  # type: ignore[arg-type]
        axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5], integer=True, min_n_ticks=1))
        axes.set_xlim(0.5, fused[-1] + 0.5)
        if len(curves) <= 10:
            axes.legend(title="Replica", ncols=4, fontsize=8, handlelength=1, columnspacing=0.8)
    return svg.getvalue()


def starts_caught(curves: Mapping[str, Sequence[Sequence[float]]]) -> bytes:
    """A chart of starts caught against false alarms a minute, for a model and its baseline."""
    labels = {"xlabel": "False alarms a minute", "ylabel": "Starts caught (%)"}
    with _chart(svg := io.BytesIO(), title="Alerts", **labels) as axes:
        for (name, points), colour in zip(curves.items(), (ACCENT, MUTED), strict=True):
            axes.plot(*points, label=name, color=colour, marker="o")
        axes.set(xlim=(0, None), ylim=(0, 105))
        axes.legend(fontsize=9)
    return svg.getvalue()


def recall_by_frequency(
    field: FieldName, classes: Classes, labels: Ints, rankings: Mapping[str, Mask]
) -> bytes:
    """Mean class recall, for classes grouped by how often training saw them."""
    axis_labels = {"xlabel": "Training examples of the class", "ylabel": "Top-5 recall (%)"}
    with _chart(svg := io.BytesIO(), title=field.capitalize(), **axis_labels) as axes:
        columns = classes.columns(field, np.unique(labels))
        counts = np.where(columns < 0, 0, classes.counts[field][columns])
        bins = np.digitize(counts, list(COUNT_BINS.values())) - 1
        used, width = np.unique(bins), 0.8 / len(rankings)
        for index, (name, hits) in enumerate(rankings.items()):
            recall = 100 * class_recall(hits, labels)[1]
            places = np.arange(len(used)) - 0.4 + (index + 0.5) * width
            means = [recall[bins == number].mean() for number in used]
            axes.bar(places, means, width, label=name, color=(MUTED, ACCENT)[index])
        axes.set_xticks(range(len(used)), [list(COUNT_BINS)[n] for n in used], fontsize=9)
        axes.set(ylim=(0, 122), yticks=range(0, 101, 25))
        axes.legend(ncols=2, fontsize=9, loc="upper center", borderaxespad=0, handlelength=1)
    return svg.getvalue()
