"""The commands that make and keep a token store."""

from pathlib import Path
from typing import Annotated

from typer import Option, Typer, confirm

from tapjepa.commands import flags
from tapjepa.commands.flags import WORK, a_number
from tapjepa.core.system import processes
from tapjepa.core.system.processes import (
    ASSUMED_DECODING_SPEED,
    ASSUMED_DISK_GBPS,
    ASSUMED_TFLOPS,
    DECODE_TIMEOUT_SECONDS,
    Rank,
)
lazy from tapjepa.commands import pilot
lazy from tapjepa.commands import prune as pruning
lazy from tapjepa.commands.check.estimates import Machine
lazy from tapjepa.commands.check.job_cost import Rates
lazy from tapjepa.commands.check.run import check
lazy from tapjepa.commands.compact import compact
lazy from tapjepa.commands.formats import as_json_text
lazy from tapjepa.commands.status import status_of, status_text
lazy from tapjepa.commands.verify import verify
lazy from tapjepa.core.data.annotations import Annotations
lazy from tapjepa.core.data.folder import read_annotations
lazy from tapjepa.core.data.names import id_meant
lazy from tapjepa.core.store.request import Request
lazy from tapjepa.demo.run import demo
lazy from tapjepa.extract.options import Options
lazy from tapjepa.extract.plan import choose_recipe
lazy from tapjepa.extract.run import extract

PILOT_ACTIONS = 1000

app = Typer()


@app.command("demo")
def demo_command(
    out: Annotated[Path, Option(metavar="DIR", help="Where to put everything.")] = Path("demo"),
    sets: flags.Sets = None,
    device: flags.Device = "auto",
) -> None:
    """Run the whole pipeline on a small rendered dataset."""
    demo(out, sets or (), device)


@app.command("check")
def check_command(
    annotations: flags.AnnotationsFolder,
    data: flags.Data = None,
    work: Annotated[Path | None, Option(metavar="DIR", help="Plan what this one lacks.")] = None,
    recipe: flags.RecipeName = None,
    sets: flags.Sets = None,
    skip: flags.SkipVideos = None,
    tflops: flags.Tflops = ASSUMED_TFLOPS,
    cores: flags.Cores = None,
    decoding_speed: flags.DecodingSpeed = ASSUMED_DECODING_SPEED,
    disk_gbps: flags.DiskGbps = ASSUMED_DISK_GBPS,
    disk_gb: Annotated[
        float | None, Option(min=0, max=1e9, callback=a_number, help="Plan for another disk.")
    ] = None,
    gpu_gb: Annotated[
        float | None, Option(min=0, max=1e6, callback=a_number, help="Plan for this GPU memory.")
    ] = None,
    timed: Annotated[bool, Option("--time", help="Time a few clips on this machine.")] = False,
    device: flags.Device = "auto",
    workers: flags.Workers = None,
    compiled: flags.Compile = None,
    timeout: flags.DecodeTimeout = DECODE_TIMEOUT_SECONDS,
) -> None:
    """Plan the disk, hours and GPU memory of a job. With --data, check the videos too."""
    root, options = work or Path.cwd(), Options(device, workers, compiled, timeout_seconds=timeout)
    request = _request(root, annotations, recipe, sets, skip)
    machine = Machine(_rates(cores, tflops, decoding_speed, disk_gbps), disk_gb, gpu_gb)
    check(root, request, data or [], machine, options, timed)


@app.command("pilot")
def pilot_command(
    data: flags.Data,
    annotations: flags.AnnotationsFolder,
    recipe: flags.RecipeName = None,
    sets: flags.Sets = None,
    actions: Annotated[
        int, Option(min=2, max=100_000, metavar="N", help="How many training actions to sample.")
    ] = PILOT_ACTIONS,
    skip: flags.SkipVideos = None,
    as_json: flags.Json = False,
    tflops: flags.Tflops = ASSUMED_TFLOPS,
    cores: flags.Cores = None,
    decoding_speed: flags.DecodingSpeed = ASSUMED_DECODING_SPEED,
    disk_gbps: flags.DiskGbps = ASSUMED_DISK_GBPS,
    device: flags.Device = "auto",
    workers: flags.Workers = None,
    compiled: flags.Compile = None,
    timeout: flags.DecodeTimeout = DECODE_TIMEOUT_SECONDS,
) -> None:
    """Measure on a sample which depth, bits and resolution suit your video."""
    request = _request(None, annotations, recipe, sets, skip)
    options = Options(device, workers, compiled, timeout_seconds=timeout)
    rates = _rates(cores, tflops, decoding_speed, disk_gbps)
    report = pilot.pilot(request, data or [], actions, rates, options)
    print(pilot.as_json(report) if as_json else pilot.as_text(report))


@app.command("extract")
def extract_command(
    data: flags.Data,
    annotations: flags.AnnotationsFolder,
    work: flags.WorkFolder = WORK,
    recipe: flags.RecipeName = None,
    sets: flags.Sets = None,
    skip: flags.SkipVideos = None,
    present: Annotated[
        bool, Option("--present", help="Do the videos at hand, and say how many remain.")
    ] = False,
    redo: Annotated[
        list[str] | None, Option(metavar="VIDEO", help="Extract this video anew. Repeats.")
    ] = None,
    prune: Annotated[
        bool, Option("--prune", help="Then delete the clips that no row wants. Asks first.")
    ] = False,
    yes: Annotated[bool, Option("--yes", help="With --prune: do not ask.")] = False,
    shard: Annotated[str, Option(metavar="I/N", help="Do part I of N, counted from 0.")] = "0/1",
    device: flags.Device = "auto",
    workers: flags.Workers = None,
    compiled: flags.Compile = None,
    use_decord: Annotated[
        bool, Option("--decord/--no-decord", help="Use decord where it suits. PyAV is faster.")
    ] = False,
    timeout: flags.DecodeTimeout = DECODE_TIMEOUT_SECONDS,
) -> None:
    """Run the backbone over every clip and store its tokens. Resumes."""
    part, request = Rank.parse(shard), _request(work, annotations, recipe, sets, skip)
    redone = _videos_meant(redo, request.annotations)
    options = Options(device, workers, compiled, use_decord, timeout, part, present, redone)
    extract(work, request, data or [], options)
    if prune and Rank.in_job().number == 0:
        pruning.prune(work, lambda question: yes or confirm(question, err=True))


@app.command("verify")
def verify_command(
    work: flags.WorkFolder = WORK,
    redo_stand_ins: Annotated[
        bool, Option("--redo-stand-ins", help="Also remove the clips that have stand-in frames.")
    ] = False,
) -> None:
    """Check every clip and run, mend what can be mended, and mark the rest for repair."""
    verify(work, redo_stand_ins)


@app.command("compact")
def compact_command(
    out: Annotated[Path, Option(metavar="DIR", help="The new work folder.")],
    work: flags.WorkFolder = WORK,
    sets: flags.Sets = None,
) -> None:
    """Derive a smaller store without the backbone. Resumes."""
    compact(work, out, sets or ())


@app.command("status")
def status_command(work: flags.WorkFolder = WORK, as_json: flags.Json = False) -> None:
    """Show how far the store and every run have come."""
    found = status_of(work)
    print(as_json_text(found) if as_json else status_text(found))


def _rates(cores: int | None, tflops: float, decoding_speed: float, disk_gbps: float) -> Rates:
    memory = processes.memory_bytes()
    return Rates(cores or processes.cores(), memory, tflops, decoding_speed, disk_gbps)


def _request(
    root: Path | None,
    annotations: Path,
    recipe: str | None,
    sets: list[str] | None,
    skip: list[str] | None,
) -> Request:
    chosen = choose_recipe(recipe, root, sets or ())
    read = read_annotations(annotations)
    return Request(chosen, read, _videos_meant(skip, read))


def _videos_meant(names: list[str] | None, annotations: Annotations) -> frozenset[str]:
    return frozenset(id_meant(name, annotations.video_ids) for name in names or ())
