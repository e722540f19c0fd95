"""The command line. Each command imports what it needs, so that `--help` answers at once."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from tapjepa.commands import flags
from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.processes import CACHE_GB, DECODE_TIMEOUT_SECONDS, Rank, reuse_freed_memory

if TYPE_CHECKING:
    from tapjepa.core.store.work import Work
    from tapjepa.fuse.holdout import Holdout

WORK = Path("work")

app = typer.Typer(
    help="Anticipate the next action in EPIC-KITCHENS-100 video, from cached V-JEPA tokens.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def main() -> None:
    reuse_freed_memory()
    try:
        app(prog_name="tapjepa")
    except (TapJepaError, OSError) as error:
        sys.exit(f"Error: {error}")


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where to put everything.")] = Path("demo"),
    sets: flags.Sets = None,
    device: flags.Device = "auto",
) -> None:
    """Run the whole pipeline on a small rendered dataset."""
    from tapjepa.demo.run import demo

    demo(out, sets or (), device)


@app.command()
def check(
    annotations: flags.AnnotationsFolder,
    data: flags.Data = None,
    work: Annotated[Path | None, Option(metavar="DIR", help="Plan what this one lacks.")] = None,
    recipe: flags.RecipeName = None,
    sets: flags.Sets = None,
    skip: flags.SkipVideos = None,
    timed: Annotated[bool, Option("--time", help="Time a few clips, and estimate hours.")] = False,
    device: flags.Device = "auto",
    workers: flags.Workers = None,
    compiled: flags.Compile = None,
    timeout: flags.DecodeTimeout = DECODE_TIMEOUT_SECONDS,
) -> None:
    """Check the dataset and plan the cache. Without --data, plan from the annotations alone."""
    from tapjepa.commands.check import check
    from tapjepa.extract.run import Options

    planned = _planned_work(work or Path.cwd(), annotations, data, recipe, sets, skip)
    check(planned, Options(device, workers, compiled, timeout_seconds=timeout), timed)


@app.command()
def extract(
    data: flags.Data,
    annotations: flags.AnnotationsFolder,
    work: flags.WorkFolder = WORK,
    recipe: flags.RecipeName = None,
    sets: flags.Sets = None,
    skip: flags.SkipVideos = None,
    shard: Annotated[str, Option(metavar="I/N", help="Do part I of N, counted from 0.")] = "0/1",
    device: flags.Device = "auto",
    workers: flags.Workers = None,
    compiled: flags.Compile = None,
    use_decord: Annotated[
        bool, Option("--decord/--no-decord", help="Use decord where it suits, or only PyAV.")
    ] = True,
    timeout: flags.DecodeTimeout = DECODE_TIMEOUT_SECONDS,
) -> None:
    """Run the backbone over every clip and store its tokens. Resumes."""
    from tapjepa.extract.run import Options, extract

    options = Options(device, workers, compiled, use_decord, timeout, Rank.parse(shard))
    extract(_planned_work(work, annotations, data, recipe, sets, skip), options)


@app.command()
def train_probes(
    work: flags.WorkFolder = WORK,
    run: flags.RunName = "default",
    sets: flags.Sets = None,
    replicas: Annotated[str | None, Option(metavar="0-3", help="Train only these.")] = None,
    device: flags.Device = "auto",
    compiled: flags.Compile = None,
    cache_gb: Annotated[
        float, Option(min=0, help="Keep a store up to this size in memory.")
    ] = CACHE_GB,
) -> None:
    """Train the probes on the stored tokens. Resumes."""
    opened = _open_work(work)
    from tapjepa.probe.train import Options, train_probes

    train_probes(opened, run, sets or (), Options(device, replicas, compiled, cache_gb))


@app.command()
def submission(
    work: flags.WorkFolder = WORK,
    runs: Annotated[
        list[str] | None,
        Option("--run", metavar="NAME", help="A run's name or folder. Repeat it to fuse runs."),
    ] = None,
    sets: flags.Sets = None,
    fusion: flags.Fusion = None,
    split: Annotated[Literal["test", "validation"], Option(help="Which actions.")] = "test",
    out: Annotated[Path | None, Option(metavar="FILE.zip", help="By default in the run.")] = None,
) -> None:
    """Fuse the scores and write the challenge file."""
    from tapjepa.fuse.submission import holdout_table, write_submission

    holdout = _holdout(work, runs or ["default"], fusion, sets)
    stem = "submission" if split == "test" else split
    names = [stem, *(run.name for run in holdout.runs[1:])]
    out = out or holdout.runs[0].folder / f"{'+'.join(names)}.zip"
    write_submission(holdout, split, out)
    print(f"{holdout_table(holdout)}\nSubmission: {out}")


@app.command()
def evaluate(
    file: Annotated[Path, Argument(help="Any tool's validation JSON or zip.")],
    annotations: flags.AnnotationsFolder,
    against: Annotated[Path | None, Option(metavar="FILE", help="Compare with this.")] = None,
    as_json: flags.Json = False,
) -> None:
    """Print the nine MT5R figures of a validation file."""
    from tapjepa.core.scoring.metrics import format_table
    from tapjepa.fuse.evaluation import evaluate, figures_as_json

    figures, difference = evaluate(file, annotations, against)
    if as_json:
        paired = {"difference": figures_as_json(difference)} if difference else {}
        _print_json(figures_as_json(figures) | paired)
        return
    print(format_table("MT5R [95% interval]", figures))
    if difference:
        print(f"\n{format_table('Paired difference  ', difference)}")


@app.command()
def verify(
    work: flags.WorkFolder = WORK,
    redo_stand_ins: Annotated[
        bool, Option("--redo-stand-ins", help="Also mark the clips that have stand-in frames.")
    ] = False,
) -> None:
    """Check every clip's checksum and legality, and mark damaged ones for repair."""
    from tapjepa.commands.verify import verify

    verify(_open_work(work), redo_stand_ins)


@app.command()
def compact(
    out: Annotated[Path, Option(metavar="DIR", help="The new work folder.")],
    work: flags.WorkFolder = WORK,
    sets: flags.Sets = None,
) -> None:
    """Derive a smaller store without the backbone. Resumes."""
    from tapjepa.commands.compact import compact

    compact(_open_work(work), out, sets or ())


@app.command()
def predict(
    video: Path,
    at: flags.At = None,
    every: Annotated[float | None, Option(metavar="SECONDS", help="Scan the video.")] = None,
    work: Annotated[Path | None, Option(metavar="DIR", help="A trained work folder.")] = None,
    run: flags.RunName = "default",
    model: Annotated[Path | None, Option(metavar="DIR", help="An exported model.")] = None,
    balanced: Annotated[
        bool, Option("--balanced", help="Rank as the challenge file does.")
    ] = False,
    top: Annotated[int, Option(min=1, help="How many classes of each field.")] = 5,
    picture: Annotated[Path | None, Option(metavar="FILE.png", help="Also draw it.")] = None,
    checkpoint: Annotated[str | None, Option(help="Where the backbone is, if it moved.")] = None,
    as_json: flags.Json = False,
    device: flags.Device = "auto",
) -> None:
    """Anticipate the action that starts at given times in any video."""
    from tapjepa.inference.prediction import predict

    predictions = predict(
        video,
        at or (),
        every=every,
        work=work,
        run=run,
        model=model,
        balanced=balanced,
        top=top,
        picture=picture,
        checkpoint=checkpoint,
        device=device,
    )
    if as_json:
        _print_json(predictions)
    else:
        print("\n\n".join(map(str, predictions)))


@app.command()
def export(
    out: Annotated[Path, Option(metavar="DIR", help="The model's folder.")],
    work: flags.WorkFolder = WORK,
    run: flags.RunName = "default",
    sets: flags.Sets = None,
    fusion: flags.Fusion = None,
) -> None:
    """Write a run as one folder that `predict --model` reads."""
    from tapjepa.inference.export import Model

    Model.of(_holdout(work, [run], fusion, sets)).export(out)
    print(f"Model: {out}")


@app.command()
def report(
    work: flags.WorkFolder = WORK,
    run: flags.RunName = "default",
    sets: flags.Sets = None,
    fusion: flags.Fusion = None,
    data: flags.Data = None,
    out: Annotated[Path | None, Option(metavar="FILE.html", help="By default in the run.")] = None,
) -> None:
    """Write one HTML page about a run."""
    from tapjepa.report.page import write_report

    holdout = _holdout(work, [run], fusion, sets)
    out = out or holdout.runs[0].folder / "report.html"
    write_report(holdout, out, data or holdout.runs[0].work.data_roots)
    print(f"Report: {out}")


@app.command()
def check_backbone(
    video: Path,
    at: flags.At = None,
    recipe: flags.RecipeName = None,
    sets: flags.Sets = None,
    device: flags.Device = "auto",
) -> None:
    """Measure the predictor's error against the real future, for each of its settings."""
    from tapjepa.core.store.work import choose_recipe
    from tapjepa.inference.backbone_check import foresight_table

    print(foresight_table(video, at or (), choose_recipe(recipe, None, sets or ()), device))


def _open_work(root: Path) -> "Work":
    from tapjepa.core.store.work import Work

    return Work.open(root)


def _planned_work(
    root: Path,
    annotations: Path,
    data: list[Path] | None,
    recipe: str | None,
    sets: list[str] | None,
    skip: list[str] | None,
) -> "Work":
    from tapjepa.core.data.annotation_files import read_annotations
    from tapjepa.core.store.work import Work, choose_recipe

    chosen = choose_recipe(recipe, root, sets or ())
    return Work(root, chosen, read_annotations(annotations), data or [], frozenset(skip or ()))


def _holdout(
    root: Path, names: list[str], fusion: Path | None, sets: list[str] | None
) -> "Holdout":
    from tapjepa.fuse.holdout import Holdout
    from tapjepa.fuse.submission import fusion_settings, open_runs

    runs = open_runs(_open_work(root), names)
    return Holdout(runs, fusion_settings(runs[0], fusion, sets or ()))


def _print_json(value: object) -> None:
    import orjson

    print(orjson.dumps(value, option=orjson.OPT_INDENT_2).decode())
