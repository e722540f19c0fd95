"""Decoding in worker processes."""

import os
import signal
import time
from functools import partial

import numpy as np
import psutil

from tapjepa.extract.video.clips import Order, cut_clips
from tapjepa.extract.video.sources import Source
from tapjepa.extract.video.workers import Failure, Task, run_tasks
from tests import videos


def hang(beat):
    yield "started"
    time.sleep(600)


def crash(beat):
    yield os.kill(os.getpid(), signal.SIGKILL)


def succeed(beat):
    yield "finished"


def test_hung_and_crashed_decoders_cost_only_their_videos():
    tasks = [Task("a", hang), Task("b", crash), Task("c", succeed)]
    assert list(run_tasks(tasks, workers=1, timeout_seconds=10)) == [
        "started",
        Failure("a", "hung its decoder for 10 s, which was stopped"),
        Failure("b", "crashed its decoder"),
        "finished",
    ]


def test_decoder_memory_is_flat_over_500_clips_with_a_slow_consumer(tmp_path):
    def large(number):
        return videos.numbered(number).repeat(5, 0).repeat(5, 1)

    path = videos.write_video(tmp_path / "long.mp4", videos.steady(25, 130), picture=large)
    orders = [
        Order(n, [(2 * n + k) * 125_000_000 for k in range(4)], 128, np.random.SeedSequence(n))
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
