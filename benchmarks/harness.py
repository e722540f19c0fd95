"""What every benchmark is given, and how its results are shown."""

import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tapjepa.core.errors import TapJepaError
from tapjepa.core.nn.devices import choose_device
from tapjepa.core.system.processes import cores

Row = dict[str, Any]


@dataclass(frozen=True)
class Setup:
    device_name: str
    scratch: Path
    """Inputs that are slow to make are kept here between runs."""
    video: Path | None = None
    jigsaws: Path | None = None
    gtea: Path | None = None
    checkout: Path | None = None

    @property
    def device(self) -> torch.device:
        return choose_device(self.device_name)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def shared(self, name: str) -> Path:
        if not (folder := os.environ.get("TAPJEPA_TEST_DATA")):
            raise TapJepaError(f"This benchmark needs {name} under TAPJEPA_TEST_DATA.")
        return Path(folder) / name

    def hardware(self) -> str:
        name = torch.cuda.get_device_name(self.device) if self.on_gpu else platform.machine()
        return f"{name}, {cores()} cores, torch {torch.__version__}"


def in_turn(timers: dict[str, Callable[[], float]], repeats: int = 3) -> dict[str, list[float]]:
    """Each timer's results. They take turns, so that a drift in the machine's speed hits all."""
    rounds = [{name: timer() for name, timer in timers.items()} for _ in range(repeats)]
    return {name: [results[name] for results in rounds] for name in timers}


def ratio_range(above: list[float], below: list[float]) -> str:
    """The least and the greatest ratio within a round."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return f"{min(ratios):.3g} to {max(ratios):.3g}"


class Cost(NamedTuple):
    seconds: float
    peak_gb: float


def command_cost(*arguments: object) -> Cost:
    """The wall time and peak memory of one `tapjepa` command, start-up included."""
    # A child's peak counts the process that it was forked from, so a small one starts it.
    starter = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[2:], check=True); "
        "open(sys.argv[1], 'w').write(str(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))"
    )
    with tempfile.NamedTemporaryFile("r") as peak:
        command = [sys.executable, "-m", "tapjepa", *map(str, arguments)]
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-S", "-c", starter, peak.name, *command],
            check=True,
            stdout=sys.stderr,
        )
        return Cost(time.perf_counter() - started, int(peak.read()) * 1024 / 1e9)


def markdown(rows: list[Row]) -> str:
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [columns, ["---"] * len(columns)]
    lines += [[_cell(row.get(column, "")) for column in columns] for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(value: object) -> str:
    if not isinstance(value, float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
