"""EK-100's rows, and ten times as many, with tiny tokens: a one-row edit, opening and streaming."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from statistics import median

from PIL import Image

from benchmarks.extraction import TINY, TINY_HEADS, save_checkpoint
from benchmarks.harness import Row, Setup, command_cost
from tapjepa.core.data.epic_files import SPLIT_FILES
from tapjepa.demo.dataset import write_csv
from tapjepa.demo.kitchen import write_video

HERE = Path(__file__).parents[1]
SETS = [*TINY_HEADS, "clip.frames=2", "clip.resolution=32", "cache.bits=4"]
COLUMNS = "narration_id,video_id,start_timestamp,verb_class,noun_class"
CASES = ((1, 2), (1, 0), (10, 0))
"""How many times each row is there, and the draws."""


def write_annotations(setup: Setup, folder: Path, copies: int, start: str) -> None:
    """Each copy of the rows has videos of its own. One more row is in a video that exists."""
    edited = ["edited", "filmed", start, 0, 0]
    for split, name in SPLIT_FILES.items():
        with (setup.shared("data/annotations") / f"EPIC_100_{name}.csv").open() as file:
            official = [
                [row.get(key, 0) for key in COLUMNS.split(",")] for row in csv.DictReader(file)
            ]
        rows = [[f"{a}-{n}", f"{v}-{n}", *rest] for n in range(copies) for a, v, *rest in official]
        write_csv(folder, name, COLUMNS, rows + [edited] * (split == "train"))
    write_csv(folder / "sample", "train", COLUMNS, [edited])


def in_checkout(checkout: Path, *arguments: object) -> str:
    line = [sys.executable, HERE / "benchmarks/large_store.py", *map(str, arguments)]
    return subprocess.check_output(line, env=os.environ | {"PYTHONPATH": str(checkout)}, text=True)


def measure(setup: Setup) -> list[Row]:
    rows, folder = [], setup.scratch / "edits"
    for copies, draws in CASES:
        shutil.rmtree(folder, ignore_errors=True)
        data = folder / "data"
        write_video(data / "filmed.mp4", [Image.new("RGB", (32, 32))] * 160, (32, 32))
        write_annotations(setup, data, copies, "0:00:05")
        sets = [
            *SETS,
            f"cache.draws={draws}",
            f"backbone.checkpoint={save_checkpoint(TINY, folder / 'tiny.pt')}",
        ]
        flags = [f"--device={setup.device_name}", *(f"--set={setting}" for setting in sets)]
        checkouts = {"here": HERE} | (
            {"there": setup.checkout} if setup.checkout and copies == 1 else {}
        )
        for name, checkout in checkouts.items():
            in_checkout(checkout, "make", data, folder / name, *flags)
        rounds = [
            {
                name: json.loads(in_checkout(path, "time", folder / name))
                for name, path in checkouts.items()
            }
            for _ in range(5)
        ]
        for name in checkouts:
            figures = {key: median(r[name][key] for r in rounds) for key in rounds[0][name]}
            rows.append({"rows": copies * 89_977, "views": 1 + draws, "checkout": name} | figures)

        write_annotations(setup, data, copies, "0:00:06")
        before = sum(1 for _ in (folder / "here").rglob("c.*"))
        inputs = [f"--data={data}", f"--annotations={data}", f"--work={folder / 'here'}"]
        cost = command_cost("extract", *inputs, *flags)
        made = sum(1 for _ in (folder / "here").rglob("c.*")) - before
        rows[-len(checkouts)] |= {
            "edit, s": cost.seconds,
            "edit, GB": cost.peak_gb,
            "clips made": made,
        }
    return rows
