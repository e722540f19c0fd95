"""The commands that put a model to use."""

import math
import sys
from contextlib import closing
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from tapjepa.commands import flags
from tapjepa.commands.cli_runs import open_fusion
from tapjepa.commands.flags import WORK, only_one
from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.processes import DECODE_TIMEOUT_SECONDS
lazy from tapjepa.commands import printing
lazy from tapjepa.core.store.runs import parse_replicas
lazy from tapjepa.core.system.console import say
lazy from tapjepa.extract.plan import choose_recipe
lazy from tapjepa.inference.backbone_check import check_backbone
lazy from tapjepa.inference.export.run import export
lazy from tapjepa.inference.model import is_stream, load_model
lazy from tapjepa.inference.predict import Drawings
lazy from tapjepa.inference.times import times_of

app = Typer()


@app.command("predict")
def predict_command(
    video: Annotated[str, Argument(help="A video, a folder or tar of frames, or - for a pipe.")],
    at: flags.At = None,
    every: Annotated[float | None, Option(metavar="SECONDS", help="Predict this often.")] = None,
    start: Annotated[float, Option(metavar="SECONDS", help="With --every: from here.")] = 0.0,
    stop: Annotated[float, Option(metavar="SECONDS", help="With --every: to here.")] = math.inf,
    live: Annotated[bool, Option("--live", help="Skip predictions to keep up.")] = False,
    fps: Annotated[float | None, Option(help="The rate of a folder or tar of frames.")] = None,
    work: Annotated[Path | None, Option(metavar="DIR", help="A trained work folder.")] = None,
    runs: flags.Runs = None,
    model: Annotated[list[Path] | None, Option(metavar="DIR", help="An exported model.")] = None,
    balanced: Annotated[
        bool, Option("--balanced", help="Rank as the challenge file does.")
    ] = False,
    top: Annotated[int, Option(min=1, help="How many classes of each field.")] = 5,
    picture: Annotated[Path | None, Option(metavar="FILE.png", help="Draw the first few.")] = None,
    timeline: Annotated[Path | None, Option(metavar="FILE.png", help="Draw them all.")] = None,
    overlay: Annotated[
        Path | None, Option(metavar="OUT.mp4", help="Write the video with them drawn on it.")
    ] = None,
    false_alarms: Annotated[
        float | None,
        Option(metavar="PER_MINUTE", min=0, help="How often alerts may be false. By default 2."),
    ] = None,
    checkpoint: Annotated[str | None, Option(help="Where the backbone is, if it moved.")] = None,
    products: Annotated[
        Literal["auto", "float", "int8"] | None,
        Option(help="The backbone's products. By default, those of training."),
    ] = None,
    as_json: flags.Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    device: flags.Device = "auto",
    timeout: flags.DecodeTimeout = DECODE_TIMEOUT_SECONDS,
) -> None:
    """Anticipate actions at given times, in any video or stream."""
    if as_json and as_csv:
        raise TapJepaError("Give either --json or --csv.")
    if not at and every is None:
        raise TapJepaError("Give the times with --at or --every.")
    if model and runs:
        raise TapJepaError("--run goes with --work. An exported model has its runs in it.")
    if video != "-" and not Path(video).exists():
        raise TapJepaError(f"{video} does not exist.")

    # Unbuffered, because Python aborts at its exit if a thread is waiting in a buffered read.
    source = sys.stdin.buffer.raw if video == "-" else video  # type: ignore[union-attr]
    drawings, times = Drawings(source, picture, timeline, overlay), times_of(every, start, stop)
    folder, names = only_one(model, "--model"), runs or ["default"]
    loaded = load_model(
        folder,
        work=work,
        run=names,
        checkpoint=checkpoint,
        device=device,
        products=products,
        decode_timeout=timeout,
    )
    say(f"Predicting on {loaded.description}.")
    how = {"fps": fps, "live": live, "balanced": balanced, "top": top, "false_alarms": false_alarms}
    write = printing.as_csv if as_csv else printing.as_text
    if as_json:
        is_open_ended = video == "-" or live or is_stream(video)
        write = printing.as_json_lines if is_open_ended else printing.as_json
    with closing(drawings.answers(loaded, at or (), times, **how)) as answers:
        for text in write(answers):
            print(text, end="", flush=True)


@app.command("export")
def export_command(
    out: Annotated[Path, Option(metavar="DIR", help="The model's folder.")],
    work: flags.WorkFolder = WORK,
    runs: flags.Runs = None,
    sets: flags.Sets = None,
    saved: flags.FusionFile = None,
    average: Annotated[
        bool, Option("--average", help="Average each replica's weights over the fused epochs.")
    ] = False,
    replicas: Annotated[str | None, Option(metavar="0-3", help="Keep only these.")] = None,
    device: flags.Device = "auto",
) -> None:
    """Write runs as one folder that `predict --model` reads."""
    fusion = open_fusion(work, runs, saved, sets)
    most = max(run.recipe.probe.replicas for run in fusion.runs)
    kept = parse_replicas(replicas, most) if replicas else None
    if cost := export(fusion, out, average, kept, device):
        print(cost)
    print(f"Model: {out}")


@app.command("check-backbone")
def check_backbone_command(
    video: Path,
    at: flags.At = None,
    recipe: flags.RecipeName = None,
    sets: flags.Sets = None,
    device: flags.Device = "auto",
) -> None:
    """Measure the predictor's error against the real future, for each of its settings."""
    print(check_backbone(video, at or (), choose_recipe(recipe, None, sets or ()), device))
