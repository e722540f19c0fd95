"""The commands that start from what people already have: their label files, and Meta's probes."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from tapjepa.commands import flags
lazy from tapjepa.commands.convert.label_files import Reading
lazy from tapjepa.commands.convert.rulstm import convert as convert_rulstm
lazy from tapjepa.commands.convert.run import Naming, convert
lazy from tapjepa.core.system.console import say
lazy from tapjepa.inference.export.card import METAS_CAVEAT
lazy from tapjepa.inference.export.meta_probes import import_probe

app = Typer()

NewAnnotations = Annotated[Path, Option("--out", metavar="DIR", help="The new annotations folder.")]


@app.command("convert")
def convert_command(
    sources: Annotated[
        list[Path], Argument(metavar="SOURCE...", help="Label files, or a folder of them.")
    ],
    out: NewAnnotations,
    columns: Annotated[
        list[str] | None,
        Option(
            "--column",
            metavar="OURS=THEIRS",
            help="Where video, start, stop, label, verb, noun, participant or frame is: "
            "a name in the header, or a number from 1. Repeats.",
        ),
    ] = None,
    unit: Annotated[
        Literal["s", "ms", "frames"] | None, Option(help="The unit of start and stop.")
    ] = None,
    fps: Annotated[
        str | None, Option(metavar="R", help="The labels' frame rate, as in 25 or 30000/1001.")
    ] = None,
    first_frame: Annotated[
        int, Option(min=0, metavar="N", help="The number that a video's first frame has.")
    ] = 0,
    background: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A label that is no action. By default `background`. Repeats."),
    ] = None,
    participant: Annotated[
        str | None,
        Option(metavar="REGEX", help="Its first group finds the participant in a file's name."),
    ] = None,
    rename: Annotated[
        tuple[str, str] | None,
        Option(metavar="REGEX NEW", help="Turn a file's name into its video's."),
    ] = None,
    validation: Annotated[
        list[str] | None,
        Option(metavar="C,F", help="Participants whose actions go to validation.csv."),
    ] = None,
) -> None:
    """Write train.csv from tables of actions, or from a label for each frame."""
    reading = Reading.of(columns or (), unit, fps, first_frame, background or ["background"])
    print(convert(sources, out, reading, Naming.of(participant, rename), validation or ()))


@app.command("convert-rulstm")
def convert_rulstm_command(
    folder: Annotated[Path, Argument(help="RULSTM's data/ek55 or data/egtea.")],
    out: NewAnnotations,
    split: Annotated[int, Option(min=1, help="Which of EGTEA's splits.")] = 1,
) -> None:
    """Turn RULSTM's lists for EK-55 or EGTEA Gaze+ into plain csv files."""
    print(convert_rulstm(folder, out, split))


@app.command("import-probe")
def import_probe_command(
    probe: Annotated[
        str, Argument(metavar="NAME_OR_FILE", help="ek100-vitl-256, ek100-vitg-384 or a .pt file.")
    ],
    annotations: Annotated[
        Path, Option(metavar="DIR", help="The folder with the official EPIC_100_*.csv.")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The model's folder.")],
    sets: flags.Sets = None,
) -> None:
    """Turn one of Meta's trained EK-100 probes into a model that `predict --model` reads."""
    import_probe(probe, annotations, out, sets or ())
    say(METAS_CAVEAT)
    print(f"Model: {out}")
