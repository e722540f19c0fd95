"""Decoding in worker processes, which can be stopped when they hang.

Workers are fresh interpreters. A forked decord reader hangs, and multiprocessing's `spawn` would
run the caller's script again.
"""

import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, Generic, NamedTuple, TypeVar

from tapjepa.core.errors import VideoError
from tapjepa.core.system.processes import DECODE_TIMEOUT_SECONDS, reuse_freed_memory
from tapjepa.extract.video.timeline import Heartbeat

T = TypeVar("T")


class Task(NamedTuple, Generic[T]):
    video_id: str
    run: Callable[[Heartbeat], Iterator[T]]


class Failure(NamedTuple):
    video_id: str
    cause: str

    def __str__(self) -> str:
        return f"{self.video_id}: {self.cause}"


class _Worker:
    def __init__(self) -> None:
        self.pipe, theirs = Pipe()
        program = f"from {__name__} import serve; serve({theirs.fileno()})"
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
        }
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", program],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            env=environment,
        )
        theirs.close()

    def results(self, task: Task[T], timeout_seconds: float) -> Iterator[T | Failure]:
        try:
            self.pipe.send(task.run)
            while self.pipe.poll(timeout_seconds):
                kind, value = self.pipe.recv()
                if kind == "result":
                    yield value
                elif kind == "failed":
                    yield Failure(task.video_id, value)
                elif kind == "done":
                    return
            cause = f"hung its decoder for {timeout_seconds:g} s, which was stopped"
        except (EOFError, OSError):
            cause = "crashed its decoder"
        self.stop()
        yield Failure(task.video_id, cause)

    def stop(self) -> None:
        self.process.kill()
        # A process stuck on a dead network disk cannot even be killed.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None


def run_tasks(
    tasks: Sequence[Task[T]], workers: int, timeout_seconds: float = DECODE_TIMEOUT_SECONDS
) -> Iterator[T | Failure]:
    """Results as they come. Workers wait for a slow consumer, so memory stays bounded."""
    waiting = deque(tasks)
    results: queue.Queue[Any] = queue.Queue(maxsize=2 * workers + 4)
    started: list[_Worker] = []
    closing, finished = threading.Event(), object()

    def attend() -> None:
        worker = None
        try:
            while not closing.is_set():
                try:
                    task = waiting.popleft()
                except IndexError:
                    break
                if worker is None or not worker.alive:
                    started.append(worker := _Worker())
                for result in worker.results(task, timeout_seconds):
                    results.put(result)
        except Exception as error:
            results.put(error)
        finally:
            if worker:
                worker.stop()
            results.put(finished)

    running = min(workers, len(tasks))
    for _ in range(running):
        threading.Thread(target=attend, daemon=True).start()
    try:
        while running:
            result = results.get()
            if result is finished:
                running -= 1
            elif isinstance(result, Exception):
                raise result
            else:
                yield result
    finally:
        closing.set()
        for worker in started:
            worker.stop()
        while running:
            running -= results.get() is finished


def serve(descriptor: int) -> None:
    """A worker's life: run tasks until the parent closes the pipe or dies."""
    reuse_freed_memory()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    pipe, last_beat = Connection(descriptor), time.monotonic()

    def beat() -> None:
        nonlocal last_beat
        if time.monotonic() - last_beat > 0.25:
            pipe.send(("beat", None))
            last_beat = time.monotonic()

    with suppress(EOFError, ConnectionError):
        while True:
            run = pipe.recv()
            try:
                for result in run(beat):
                    pipe.send(("result", result))
            except (VideoError, OSError) as error:
                pipe.send(("failed", str(error)))
            pipe.send(("done", None))
