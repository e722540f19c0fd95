"""Decoding in worker processes, which can be stopped when they hang.

Workers are fresh interpreters. A forked decord reader hangs, and multiprocessing's `spawn` would
run the caller's script again.
"""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tapjepa.core.errors import TapJepaError, VideoError
from tapjepa.core.system.processes import DECODE_TIMEOUT_SECONDS, reuse_freed_memory
from tapjepa.extract.video.timeline import Heartbeat

CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGABRT, signal.SIGFPE, signal.SIGILL)
"""The signals that a decoder can bring upon itself."""
FEWER_WORKERS = "Lower --workers or free some memory, and run this again."


class Task[T](NamedTuple):
    """Work on one video. `run` is pickled, and yields its results in a worker."""

    video_id: str
    run: Callable[[Heartbeat], Iterator[T]]


class Failure(NamedTuple):
    """The result of a task whose video is bad."""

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

    def results[T](self, task: Task[T], timeout_seconds: float) -> Iterator[T | Failure]:
        # A worker that has died is noticed on reading.
        with suppress(ConnectionError):
            self.pipe.send(task.run)
        while self.pipe.poll(timeout_seconds):
            try:
                kind, value = self.pipe.recv()
            except EOFError, OSError:
                self._require_crash(task.video_id)
                yield Failure(task.video_id, "crashed its decoder")
                return
            if kind == "result":
                yield value
            elif kind == "failed":
                yield Failure(task.video_id, value)
            elif kind == "raised":
                raise value
            elif kind == "done":
                return
        self.stop()
        cause = f"hung its decoder for {timeout_seconds:g} s, which was stopped"
        yield Failure(task.video_id, cause)

    def _require_crash(self, video_id: str) -> None:
        """Raise the cause of this worker's death, unless the video may have caused it."""
        status, worker = self.process.wait(), f"The worker that was decoding {video_id}"
        if status >= 0:
            raise RuntimeError(f"{worker} exited with status {status}.")
        if -status == signal.SIGKILL:
            raise TapJepaError(f"{worker} was killed, probably for memory. {FEWER_WORKERS}")
        if -status not in CRASHES:
            raise TapJepaError(f"{worker} was stopped by signal {-status}. Run this again.")

    def stop(self) -> None:
        self.process.kill()
        # A process stuck on a dead network disk cannot even be killed.
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(5)

    @property
    def alive(self) -> bool:
        return self.process.poll() is None


def run_tasks[T](
    tasks: Sequence[Task[T]], workers: int, timeout_seconds: float = DECODE_TIMEOUT_SECONDS
) -> Iterator[T | Failure]:
    """Run tasks in worker processes, and yield their results as they come.

    Workers wait for a slow consumer, so memory stays bounded. A video that is bad, or that hangs or
    crashes its decoder, gives a `Failure`. Any other error is raised here.
    """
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
    """A worker's main loop: run tasks until the parent closes the pipe or dies."""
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
            task = pipe.recv_bytes()
            try:
                for result in pickle.loads(task)(beat):
                    pipe.send(("result", result))
            except MemoryError:
                message = f"A decoding worker ran out of memory. {FEWER_WORKERS}"
                pipe.send(("raised", TapJepaError(message)))
            except (VideoError, OSError) as error:
                pipe.send(("failed", str(error)))
            except Exception as error:
                pipe.send(("raised", _with_its_traceback(error)))
            pipe.send(("done", None))


def _with_its_traceback(error: Exception) -> Exception:
    """An error that survives pickling, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note(f"In a decoding worker:\n{trace}")
    return copy
