"""Decoding in worker processes."""

import os
import resource
import signal
import subprocess
import sys
import time
from functools import partial

import av
import numpy as np
import psutil
import pytest

from tapjepa.core.errors import TapJepaError, VideoError
from tapjepa.extract.video.clips import ClipSpec, cut_clips
from tapjepa.extract.video.sources.source import Source
from tapjepa.extract.video.workers import Failure, Task, run_tasks
from tests.encodings import x264


def hang(beat):
    yield "started"
    time.sleep(600)


def die(number, beat):
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    yield os.kill(os.getpid(), number)


def fail(error, beat):
    yield "started"
    raise error


def leave(beat):
    yield os._exit(3)


class Unpicklable(Exception):
    def __init__(self, first, second):
        super().__init__(first)


def fail_beyond_pickling(beat):
    yield from fail(Unpicklable("odd", 2), beat)


def succeed(beat):
    yield "finished"


def test_hung_and_crashed_decoders_cost_only_their_videos():
    crash, refuse = partial(die, signal.SIGSEGV), partial(fail, VideoError("is truncated"))
    tasks = [Task("a", hang), Task("b", crash), Task("c", refuse), Task("d", succeed)]
    assert list(run_tasks(tasks, workers=1, timeout_seconds=10)) == [
        "started",
        Failure("a", "hung its decoder for 10 s, which was stopped"),
        Failure("b", "crashed its decoder"),
        "started",
        Failure("c", "is truncated"),
        "finished",
    ]


def test_a_bug_in_a_worker_is_raised_with_its_traceback():
    with pytest.raises(KeyError, match="typo") as raised:
        list(run_tasks([Task("a", partial(fail, KeyError("typo")))], workers=1))
    assert "in fail\n    raise error" in raised.value.__notes__[0]


@pytest.mark.parametrize(
    ("run", "error", "message"),
    [
        (
            partial(die, signal.SIGKILL),
            TapJepaError,
            "killed, probably for memory. Lower --workers",
        ),
        (partial(fail, MemoryError()), TapJepaError, "out of memory. Lower --workers"),
        (partial(die, signal.SIGTERM), TapJepaError, "stopped by signal 15"),
        (leave, RuntimeError, "exited with status 3"),
        (fail_beyond_pickling, RuntimeError, r"Unpicklable\('odd'\)"),
    ],
    ids=["killed", "no-memory", "terminated", "exited", "unpicklable"],
)
def test_what_is_not_the_videos_fault_is_not_blamed_on_it(run, error, message):
    with pytest.raises(error, match=message) as raised:
        list(run_tasks([Task("a", run)], workers=1))
    assert not isinstance(raised.value, VideoError)


def test_a_worker_imports_nothing_heavy():
    modules = "tapjepa.extract.video.clips, tapjepa.extract.video.workers"
    program = f"import sys, {modules}; print({{'torch', 'pydantic', 'zarr'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"


def test_decoder_memory_is_flat_over_500_clips_with_a_slow_consumer(tmp_path):
    def looped(packets):
        copies = [av.Packet(bytes(packets[number % 24])) for number in range(25 * 130)]
        for number, copy in enumerate(copies):
            copy.pts, copy.dts, copy.is_keyframe = number, number, number % 24 == 0
        return copies

    x264("bframes=0", size=(480, 320), slots=range(24)).write(
        path := tmp_path / "v.mp4", edit=looped
    )
    orders = [
        ClipSpec(n, [(2 * n + k) * 125_000_000 for k in range(4)], 64, np.random.SeedSequence(n))
        for n in range(500)
    ]
    task = Task("long", partial(cut_clips, Source("long", path, "video"), orders, True))
    earlier, sizes = set(psutil.Process().children()), []
    for count, _ in enumerate(run_tasks([task], workers=1)):
        if count % 50 == 20:
            time.sleep(0.2)
            (worker,) = set(psutil.Process().children()) - earlier
            sizes.append(worker.memory_info().rss)
    assert count == 499
    # All the video's frames would take 1.5 GB.
    assert max(sizes) < 0.7e9
    assert max(sizes[5:]) < max(sizes[:5]) + 0.05e9
