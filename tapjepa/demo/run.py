"""The whole pipeline on rendered data."""

from collections.abc import Iterable
from pathlib import Path

from tapjepa.core.data.annotation_files import read_annotations
from tapjepa.core.recipe import load_recipe
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import say
from tapjepa.demo.dataset import render_dataset
from tapjepa.extract import run as extraction
from tapjepa.fuse.holdout import Holdout
from tapjepa.fuse.submission import holdout_table, write_submission
from tapjepa.probe import train as training
from tapjepa.report.page import write_report

NOTICE = "The demo's data is rendered, not filmed. Its figures say nothing of accuracy on EK-100."


def demo(folder: Path, sets: Iterable[str], device: str) -> None:
    say(NOTICE)
    recipe = load_recipe("demo").with_sets(["train.holdout=1", *sets])
    data, root = folder / "data", folder / "work"
    render_dataset(data)
    work = Work(root, recipe, read_annotations(data / "annotations"), [data], frozenset())
    # On so few clips, compiling would take longer than it saves.
    extraction.extract(work, extraction.Options(device=device, compiled=False))
    options = training.Options(device=device, compiled=False)
    run = training.train_probes(Work.open(root), "default", [], options)
    holdout = Holdout([run], recipe.fusion)
    submission, report = run.folder / "submission.zip", run.folder / "report.html"
    write_submission(holdout, "test", submission)
    write_report(holdout, report, [data])
    print(f"\n{holdout_table(holdout)}\n\n{NOTICE}\nReport: {report}\nSubmission: {submission}")
