"""Locks between jobs that share a folder."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock
import psutil

from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.console import say


@contextmanager
def locked(path: Path, rival: str | None = None) -> Iterator[None]:
    """Hold a lock that dies with this process. `rival` describes the job that we may wait for."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # Without flock, filelock uses a marker file, and a killed job's marker would block the next job
    # for ever.
    if sys.platform != "win32" and (fault := _flock_fault(path.parent)):
        raise TapJepaError(
            f"{path.parent} is on {_file_system(path.parent)}, where flock does not work "
            f"({fault}). Use a folder on another disk, or have this one mounted with locks: "
            "`-o flock` on Lustre, and no `nolock` on NFS."
        )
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


def _flock_fault(folder: Path) -> str | None:
    """What goes wrong when a file in this folder is locked twice, if anything does."""
    import fcntl

    with (
        tempfile.NamedTemporaryFile(dir=folder, prefix=".flock-") as first,
        Path(first.name).open("r+b") as second,
    ):
        try:
            fcntl.flock(first, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.strerror or str(error)
        try:
            fcntl.flock(second, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return None
    return "it grants one lock twice"


def _file_system(folder: Path) -> str:
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    real = folder.resolve()
    for place in (real, *real.parents):
        if place in mounts:
            return f"the {mounts[place]} file system at {place}"
    return "a file system"
