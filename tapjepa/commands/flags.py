"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Option

Data = Annotated[
    list[Path] | None,
    Option("--data", metavar="DIR", help="A folder with videos, frame folders or tars. Repeats."),
]
AnnotationsFolder = Annotated[
    Path, Option("--annotations", metavar="DIR", help="The folder with the EPIC_100_*.csv files.")
]
WorkFolder = Annotated[
    Path, Option("--work", metavar="DIR", help="The folder that holds the tokens and the runs.")
]
RecipeName = Annotated[
    str | None,
    Option(
        "--recipe",
        metavar="R",
        help="full, compact, paper, demo or a TOML file. By default the work folder's, or full.",
    ),
]
Sets = Annotated[
    list[str] | None, Option("--set", metavar="K=V", help="Change one setting. Repeats.")
]
RunName = Annotated[str, Option("--run", metavar="NAME", help="Keeps experiments apart.")]
Fusion = Annotated[
    Path | None,
    Option("--fusion", metavar="FILE", help="Apply the settings saved beside another zip."),
]
Device = Annotated[str, Option("--device", help="auto, cpu, cuda or cuda:N.")]
Compile = Annotated[
    bool | None, Option("--compile/--no-compile", help="Use torch.compile. By default on a GPU.")
]
Workers = Annotated[
    int | None, Option("--workers", min=1, help="Decoding processes. By default, from the cores.")
]
SkipVideos = Annotated[
    list[str] | None,
    Option("--skip-video", metavar="ID", help="Go on without this video. Repeats."),
]
DecodeTimeout = Annotated[
    float, Option("--decode-timeout", min=1, help="Seconds after which a decoder has hung.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
At = Annotated[
    list[float] | None, Option("--at", metavar="SECONDS", help="When an action starts. Repeats.")
]
