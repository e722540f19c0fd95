"""The command line. The commands' imports are lazy, so that `--help` answers at once."""

import io
import sys
from typing import Annotated
lazy from importlib.metadata import version

import typer

from tapjepa.commands import cli_importing, cli_predicting, cli_runs, cli_tokens
from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.processes import reuse_freed_memory

app = typer.Typer(
    help="Anticipate the next action in video, from cached V-JEPA tokens.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for commands in (cli_tokens, cli_runs, cli_predicting, cli_importing):
    app.add_typer(commands.app)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"tapjepa {version('tapjepa')}")
        raise typer.Exit


@app.callback()
def _common(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


def main() -> None:
    """The `tapjepa` program. An error that the user can fix is one message, with no traceback."""
    reuse_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A terminal may lack some letter of a user's names.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="tapjepa")
    except (TapJepaError, OSError) as error:
        sys.exit(f"Error: {error}")
    except RuntimeError as error:
        if not isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
            raise
        sys.exit(
            f"Error: {str(error).splitlines()[0]}\nIs another program using the GPU? What is done "
            "is kept, and the same command continues."
        )
