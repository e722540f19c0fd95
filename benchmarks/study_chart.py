"""The study's accuracy against what each arm would cost on EK-100."""

from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from benchmarks.harness import Row
from tapjepa.report.charts import ACCENT, STYLE

AXES = {"EFLOP": (5, 10, 20, 50, 100, 200), "TB": (0.5, 1, 2, 5)}


def draw_study(rows: list[Row], path: Path) -> None:
    with rc_context(STYLE):
        figure = Figure(figsize=(10, 4.2), layout="constrained")
        *charts, key = figure.subplots(1, 3, width_ratios=(1, 1, 0.95))
        for axes, (unit, ticks) in zip(charts, AXES.items(), strict=True):
            axes.scatter([row[unit] for row in rows], [row["top-1"] for row in rows], 16, ACCENT)
            placed = []
            for number, row in sorted(enumerate(rows, start=1), key=lambda pair: pair[1]["top-1"]):
                near = sum(
                    abs(row["top-1"] - y) < 0.5 and 0.9 < row[unit] / x < 1.1 for x, y in placed
                )
                placed.append((row[unit], row["top-1"]))
                shift = {"xytext": (4 + 12 * near, -3), "textcoords": "offset points"}
                axes.annotate(str(number), placed[-1], fontsize=8, **shift)
            axes.set(
                xscale="log", xlabel=f"{unit} on EK-100 with ViT-G", ylabel="Suturing top-1 (%)"
            )
            axes.set_xticks(ticks, list(map(str, ticks)))
            axes.xaxis.set_minor_formatter(NullFormatter())
        names = (
            f"{number:>2}  {row['arm'].replace('`', '')}" for number, row in enumerate(rows, 1)
        )
        key.text(0, 0.5, "\n".join(names), va="center", fontsize=9, linespacing=1.7)
        key.set_axis_off()
        figure.savefig(path, dpi=110)
