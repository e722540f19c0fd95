"""The whole pipeline on rendered data."""

from collections.abc import Sequence
from pathlib import Path

from tapjepa.core.data.folder import read_annotations
from tapjepa.core.recipe_files import load_recipe
from tapjepa.core.store.request import Request
from tapjepa.core.store.runs import TEST
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import say
from tapjepa.demo.dataset import render_dataset
from tapjepa.extract.options import Options
from tapjepa.extract.run import extract
from tapjepa.fuse.challenge.submission import write_submission
from tapjepa.fuse.figures.summary import Summary
from tapjepa.fuse.fusion import Fusion
from tapjepa.inference.predict import predict
from tapjepa.probe.training import run as training
from tapjepa.report.page import write_report

NOTICE = "The demo's data is rendered, not filmed. Its figures say nothing of accuracy on EK-100."
SETTINGS = {
    # Smaller clips and probes than the `demo` recipe's, and half of the encoder, so that two
    # cores without bf16 take minutes.
    "clip.frames": 4,
    "clip.fps": 4,
    "clip.resolution": 64,
    "backbone.depth": 0.5,
    "backbone.predictor": False,
    "backbone.products": "auto",
    "history.enabled": True,
    "continuous.enabled": True,
    "probe.replicas": 4,
    "probe.heads": 4,
    "train.epochs": 16,
    "train.holdout": 1,
}


def demo(folder: Path, sets: Sequence[str], device: str) -> None:
    """Render a dataset, extract it, train, submit, report and predict. A second call resumes."""
    say(NOTICE)
    data, root = folder / "data", folder / "work"
    recipe = Work.open(root).recipe if Work.exists(root) else load_recipe("demo").updated(SETTINGS)
    recipe = recipe.with_sets(sets)
    render_dataset(data)
    # On so few clips, compiling would take longer than it saves.
    request = Request(recipe, read_annotations(data / "annotations"))
    extract(root, request, [data], Options(device=device, compiled=False))
    options = training.Options(device=device, compiled=False)
    (run,) = training.train_probes(Work.open(root), "default", sets, options)
    fusion = Fusion([run], run.recipe.fusion)
    submission, report = run.folder / "submission.zip", run.folder / "report.html"
    write_submission(fusion, "test", submission)
    write_report(fusion, report, [data])
    print(f"\n{Summary(fusion)}\n\n{NOTICE}")
    if fusion.continuous:
        video = next(data.rglob(f"{run.table(TEST).video_ids[0]}.MP4"))
        overlay, timeline = folder / "overlay.mp4", folder / "timeline.png"
        predict(
            video, every=1, stop=30, work=root, overlay=overlay, timeline=timeline, device=device
        )
        print(f"An unseen video with its predictions: {overlay} and {timeline}")
    print(f"Report: {report}\nSubmission: {submission}")
