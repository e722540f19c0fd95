"""The commands that train runs, fuse them and judge them."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option, Typer

from tapjepa.commands import flags
from tapjepa.commands.flags import WORK, a_number, only_one
from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.processes import CACHE_GB
lazy from tapjepa.commands.compare import confusion as confusion_tables
lazy from tapjepa.commands.compare import continuous as continuous_tables
lazy from tapjepa.commands.compare import tables as run_tables
lazy from tapjepa.commands.compare.runs import compare
lazy from tapjepa.commands.formats import as_json_text
lazy from tapjepa.core.store.runs import Run, find_runs, fold_folders, open_folds, open_runs
lazy from tapjepa.core.store.work import Work
lazy from tapjepa.fuse.challenge.added_runs import add_run
lazy from tapjepa.fuse.challenge.submission import default_rows, fusion_settings, write_submission
lazy from tapjepa.fuse.figures.any_file import evaluate, figures_as_json, figures_as_text
lazy from tapjepa.fuse.figures.summary import Summary
lazy from tapjepa.fuse.fusion import Fusion
lazy from tapjepa.probe.training.run import Options, train_probes
lazy from tapjepa.report.page import fusion_so_far, write_report, write_results_report

app = Typer()


@app.command("train-probes")
def train_probes_command(
    work: flags.WorkFolder = WORK,
    run: flags.OneRun = None,
    recipe: Annotated[
        str | None,
        Option(metavar="R", help="Take this recipe's probe.*, train.* and fusion.* settings."),
    ] = None,
    sets: flags.Sets = None,
    store: Annotated[
        Path | None, Option(metavar="DIR", help="Borrow the tokens of this work folder.")
    ] = None,
    replicas: Annotated[str | None, Option(metavar="0-3", help="Train only these.")] = None,
    device: flags.Device = "auto",
    compiled: flags.Compile = None,
    cache_gb: Annotated[
        float, Option(min=0, callback=a_number, help="Keep a store up to this size in memory.")
    ] = CACHE_GB,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log to TensorBoard.")] = False,
) -> None:
    """Train the probes on the stored tokens. Resumes."""
    name = only_one(run, "--run") or "default"
    opened = Work.borrow(work, store) if store else Work.open(work)

    train_probes(
        opened, name, sets or (), Options(device, replicas, compiled, cache_gb, tensorboard, recipe)
    )


@app.command("add-run")
def add_run_command(
    name: str,
    validation: Annotated[list[Path], Option(metavar="FILE", help="A challenge file or an .npz.")],
    scores: Annotated[Literal["logits", "probabilities"], Option(help="What the files hold.")],
    test: Annotated[list[Path] | None, Option(metavar="FILE", help="The same for test.")] = None,
    balanced: Annotated[
        bool, Option("--balanced", help="They are already ranked for MT5R.")
    ] = False,
    work: flags.WorkFolder = WORK,
) -> None:
    """Make a run of another model's scores, to compare and fuse it like any other."""
    only_one(validation, "--validation")
    run = add_run(Work.open(work), name, validation[0], only_one(test, "--test"), scores, balanced)
    if not balanced:
        print("Its MT5R is after class balance. If it has that already, add --balanced.")
    print(f"Run: {run.folder}")


@app.command("submission")
def submission_command(
    work: flags.WorkFolder = WORK,
    runs: flags.Runs = None,
    sets: flags.Sets = None,
    saved: flags.FusionFile = None,
    split: Annotated[
        Literal["test", "validation"] | None, Option(help="By default test, if there is one.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="FILE.zip", help="By default in the run.")] = None,
) -> None:
    """Fuse the scores and write the challenge file."""
    fusion = open_fusion(work, runs, saved, sets)
    rows = split or default_rows(fusion)
    names = ["submission" if rows == "test" else rows, *(run.name for run in fusion.runs[1:])]
    out = out or fusion.runs[0].folder / f"{'+'.join(names)}.zip"
    write_submission(fusion, rows, out, keep=only_one(saved, "--fusion"))
    print(f"{Summary(fusion)}\nSubmission: {out}")


@app.command("compare")
def compare_command(
    runs: Annotated[
        list[str] | None, Argument(help="Names or folders. By default, every finished run.")
    ] = None,
    work: flags.WorkFolder = WORK,
    by: Annotated[
        Literal["run", "gap", "class", "replica", "participant"], Option(help="What each row is.")
    ] = "run",
    split: Annotated[
        Literal["holdout", "validation", "test"], Option(help="Which actions are scored.")
    ] = "holdout",
    baseline: Annotated[bool, Option("--baseline", help="Add the frequency baseline.")] = False,
    confusion: Annotated[
        bool, Option("--confusion", help="Print what each class is taken for instead.")
    ] = False,
    continuous: Annotated[
        bool, Option("--continuous", help="Score now, next, the wait and alerts on whole videos.")
    ] = False,
    sets: flags.Sets = None,
    as_json: flags.Json = False,
    as_csv: Annotated[bool, Option("--csv", help="Print CSV.")] = False,
    as_latex: Annotated[bool, Option("--latex", help="Print a LaTeX table.")] = False,
) -> None:
    """Print a table of runs: the settings that differ, top-1, top-5 and MT5R."""
    if as_json + as_csv + as_latex > 1:
        raise TapJepaError("Give one of --json, --csv and --latex.")
    if confusion and by != "run":
        raise TapJepaError("--confusion gives a matrix for each run, and takes no --by.")
    if continuous and (confusion or sets or by not in ("run", "participant")):
        raise TapJepaError("--continuous takes no --confusion or --set, and only --by participant.")
    tables = continuous_tables if continuous else confusion_tables if confusion else run_tables
    writers = {tables.as_json: as_json, tables.as_csv: as_csv, tables.as_latex: as_latex}
    write = next((write for write, wanted in writers.items() if wanted), tables.as_text)
    if continuous:
        print(write(tables.compare_continuous(work, runs or [], split, by == "participant")))
        return
    comparison = compare(work, runs or [], sets or (), by, split, baseline)
    matrices = [(entry.run, entry.results, entry.space) for entry in comparison.entries]
    print(write(matrices if confusion else comparison))


@app.command("evaluate")
def evaluate_command(
    file: Annotated[Path, Argument(help="Any tool's validation JSON or zip.")],
    annotations: flags.AnnotationsFolder,
    against: Annotated[list[Path] | None, Option(metavar="FILE", help="Compare with this.")] = None,
    split: Annotated[
        Literal["validation", "test"], Option(help="Your own test.csv may have labels.")
    ] = "validation",
    as_json: flags.Json = False,
) -> None:
    """Print a file's MT5R: overall, on unseen participants and on tail classes."""
    figures, difference = evaluate(file, annotations, only_one(against, "--against"), split)
    if as_json:
        paired = {"difference": figures_as_json(difference)} if difference else {}
        print(as_json_text(figures_as_json(figures) | paired))
        return
    print(figures_as_text("MT5R [95% interval]", figures))
    if difference:
        print(f"\n{figures_as_text('Paired difference', difference)}")


@app.command("report")
def report_command(
    work: flags.WorkFolder = WORK,
    run: flags.OneRun = None,
    sets: flags.Sets = None,
    saved: flags.FusionFile = None,
    data: flags.Data = None,
    out: Annotated[Path | None, Option(metavar="FILE.html", help="By default in the run.")] = None,
) -> None:
    """Write one HTML page about a run, finished or not."""
    name = only_one(run, "--run") or "default"
    ((home, folder),) = find_runs(work, [name])
    out = out or folder / "report.html"
    if fold_folders(folder):
        if saved:
            raise TapJepaError(
                "A cross-validation takes no --fusion: fitted settings saw its labels."
            )
        pooled, baseline = compare(
            work, [name], sets or (), "run", "holdout", baseline=True
        ).entries
        title = f"Cross-validation “{folder.name}”"
        write_results_report(
            title, open_folds(home, folder), pooled.results, baseline.results, pooled.space, out
        )
    else:
        opened = Run.open(home, folder)
        settings = fusion_settings([opened], only_one(saved, "--fusion"), sets or ())
        write_report(fusion_so_far(opened, settings), out, data or home.data_roots)
    print(f"Report: {out}")


def open_fusion(
    root: Path, names: list[str] | None, saved: list[Path] | None, sets: list[str] | None
) -> Fusion:
    """The runs that `--run` names, under the settings of `--fusion` and `--set`."""
    runs = open_runs(root, names or ["default"])
    return Fusion(runs, fusion_settings(runs, only_one(saved, "--fusion"), sets or ()))
