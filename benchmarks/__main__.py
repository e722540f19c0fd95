"""`make bench`: ours, the peer and the machine's limit, side by side in one run."""

import argparse
import importlib
import tempfile
from pathlib import Path

from benchmarks.harness import Setup, markdown
from tapjepa.commands.formats import as_json_text
from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.files import write_bytes
from tapjepa.core.system.processes import reuse_freed_memory

SPEED = ["backbone", "decoding", "training", "stream"]
LONG = ["fast", "int8", "rerun", "edits", "projection", "extraction", "commands", "scaling", "live"]
LONG += ["history", "fusion", "salads", "study"]
LONG += ["sizes", "probes", "deep", "simulation", "continuous"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"by default {SPEED}; also {LONG}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--json", type=Path, help="also write the results here")
    parser.add_argument(
        "--scratch", type=Path, default=Path(tempfile.gettempdir(), "tapjepa-bench")
    )
    parser.add_argument("--video", type=Path, help="a few seconds of 1080p footage to decode")
    parser.add_argument("--jigsaws", type=Path, help="JIGSAWS's Suturing folder")
    parser.add_argument("--gtea", type=Path, help="a folder with GTEA's videos and label files")
    parser.add_argument(
        "--checkout", type=Path, help="another commit's files, for `rerun` and `edits`"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - {*SPEED, *LONG}:
        parser.error(f"no benchmark {unknown.pop()}")

    # As the command line does. Peers and baselines that run in this process gain from it too.
    reuse_freed_memory()
    setup = Setup(
        arguments.device,
        arguments.scratch,
        arguments.video,
        arguments.jigsaws,
        arguments.gtea,
        arguments.checkout,
    )
    results = {"hardware": setup.hardware()}
    print(results["hardware"])
    for name in arguments.names or SPEED:
        benchmark = importlib.import_module(f"benchmarks.{name}")
        print(f"\n{name}: {benchmark.__doc__}\n", flush=True)
        try:
            results[name] = benchmark.measure(setup)
        except TapJepaError as error:
            results[name] = [{"not run": str(error)}]
        print(markdown(results[name]), flush=True)
        if arguments.json:
            write_bytes(arguments.json, as_json_text(results).encode())


if __name__ == "__main__":
    main()
