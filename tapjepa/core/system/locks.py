"""Locks between jobs that share a folder."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from tapjepa.core.system.console import say


@contextmanager
def locked(path: Path, rival: str | None = None) -> Iterator[None]:
    """Hold a lock that dies with this process. `rival` describes the job that we may wait for."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=rival is None)
    except filelock.Timeout:
        say(f"Waiting for another job that is {rival}.")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()
