"""The options that several commands share."""

import math
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from tapjepa.core.errors import TapJepaError

WORK = Path("work")


def only_one[T](values: list[T] | None, flag: str) -> T | None:
    """The one value of a flag. Repeats are refused, since the parser would keep just the last."""
    if values and len(set(values)) > 1:
        raise TapJepaError(f"This command takes one {flag}, and was given {len(values)}.")
    return values[0] if values else None


def a_number(value: float | None) -> float | None:
    """Refuse NaN as an option's value, since it would pass any range check."""
    if value is not None and math.isnan(value):
        raise BadParameter("it is not a number.")
    return value


Data = Annotated[
    list[Path] | None,
    Option("--data", metavar="DIR", help="A folder with videos, frame folders or tars. Repeats."),
]
AnnotationsFolder = Annotated[
    Path,
    Option("--annotations", metavar="DIR", help="The folder with train.csv or EPIC_100_*.csv."),
]
WorkFolder = Annotated[
    Path, Option("--work", metavar="DIR", help="The folder that holds the tokens and the runs.")
]
RecipeName = Annotated[
    str | None,
    Option(
        "--recipe",
        metavar="R",
        help="full, fast, another name or a TOML file. By default the work folder's.",
    ),
]
Sets = Annotated[
    list[str] | None, Option("--set", metavar="K=V", help="Change one setting. Repeats.")
]
OneRun = Annotated[
    list[str] | None, Option("--run", metavar="NAME", help="The run. By default, `default`.")
]
Runs = Annotated[
    list[str] | None,
    Option("--run", metavar="NAME", help="A run's name or folder. Repeat it to fuse runs."),
]
FusionFile = Annotated[
    list[Path] | None,
    Option("--fusion", metavar="FILE", help="Apply the settings saved beside another zip."),
]
Device = Annotated[str, Option("--device", help="auto, cpu, cuda or cuda:N.")]
Compile = Annotated[
    bool | None, Option("--compile/--no-compile", help="Use torch.compile. By default on a GPU.")
]
Workers = Annotated[
    int | None,
    Option("--workers", min=1, max=1024, help="Decoding processes. By default, from the cores."),
]
SkipVideos = Annotated[
    list[str] | None,
    Option("--skip-video", metavar="ID", help="Go on without this video. Repeats."),
]
DecodeTimeout = Annotated[
    float,
    Option(
        "--decode-timeout",
        min=1,
        max=1_000_000,
        callback=a_number,
        help="Seconds after which a decoder has hung.",
    ),
]
Tflops = Annotated[
    float, Option("--tflops", min=0.001, callback=a_number, help="One GPU's rate, for the hours.")
]
Cores = Annotated[
    int | None,
    Option("--cores", min=1, max=100_000, help="The cores of one GPU. By default, this machine's."),
]
DecodingSpeed = Annotated[
    float,
    Option(
        "--decoding-speed",
        min=0.001,
        callback=a_number,
        help="Seconds of video that a core decodes in a second.",
    ),
]
DiskGbps = Annotated[
    float, Option("--disk-gbps", min=0.001, callback=a_number, help="The disk's rate, in GB/s.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
At = Annotated[
    list[float] | None, Option("--at", metavar="SECONDS", help="When an action starts. Repeats.")
]
