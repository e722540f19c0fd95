"""Running commands as processes of their own, forked from one that has imported torch already."""

import itertools
import multiprocessing
import os
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from tapjepa.commands.cli import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        __name__,
        "pytest",
        "torch._dynamo",
        "zarr",
        "tapjepa.extract.run",
        "tapjepa.extract.backbone.tokenizer",
        "tapjepa.probe.training.run",
    ]
)


@dataclass
class Job:
    process: multiprocessing.Process
    log: Path

    def wait(self):
        self.process.join(300)
        return self.process.exitcode

    @property
    def stderr(self):
        return self.log.read_text()


def _run(arguments, environment, log, prepare):
    import torch

    torch.set_num_threads(1)
    os.environ.update(environment)
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), 2)
    sys.argv = ["tapjepa", *arguments]
    if prepare:
        prepare()
    main()


def start(arguments, processes=1, prepare=None):
    """The processes of one job, with the environment that a launcher gives them."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    jobs = []
    for rank in range(processes):
        values = {"RANK": rank, "LOCAL_RANK": rank, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
        values |= {"WORLD_SIZE": processes, "LOCAL_WORLD_SIZE": processes, "OMP_NUM_THREADS": 1}
        environment = {name: str(value) for name, value in values.items()}
        descriptor, log = tempfile.mkstemp(".log")
        os.close(descriptor)
        line = list(map(str, arguments))
        process = CONTEXT.Process(target=_run, args=(line, environment, log, prepare))
        process.start()
        jobs.append(Job(process, Path(log)))
    return jobs


def run(arguments, processes=1, prepare=None):
    """Run a job that must succeed, and return what its processes said."""
    jobs = start(arguments, processes, prepare)
    codes = [job.wait() for job in jobs]
    said = "".join(job.stderr for job in jobs)
    assert codes == [0] * processes, said
    return said


def survives(changes, action):
    """Kill an action once it has renamed or deleted so many files. True if it ends before that."""
    left = itertools.count(changes, -1)

    def counted(change):
        def call(path, *arguments, **options):
            is_ours = "locks" not in path.parts and path.exists()
            if is_ours and (arguments or path.name.startswith("c.")) and next(left) <= 0:
                raise _Killed
            return change(path, *arguments, **options)

        return call

    with (
        patch.object(Path, "replace", counted(Path.replace)),
        patch.object(Path, "unlink", counted(Path.unlink)),
    ):
        try:
            action()
        except _Killed:
            return False
    return True


class _Killed(BaseException):
    pass
