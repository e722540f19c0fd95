"""A notice board for the processes of one job, on torchrun's key-value store.

Unlike a process group it needs no device, and a process may wait on it for days.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import orjson

from tapjepa.core.system.processes import Rank

PATIENCE = timedelta(days=30)

T = TypeVar("T")


class Board:
    """Notes that one process posts and others read. A process that is alone has no `store`."""

    def __init__(self, store: Any, rank: Rank) -> None:
        self.store, self.rank = store, rank

    def section(self, name: str) -> "Board":
        """A part of the board whose keys clash with no others."""
        from torch.distributed import PrefixStore  # type: ignore[attr-defined]

        return Board(PrefixStore(name, self.store), self.rank)

    def post(self, key: str, value: object) -> None:
        """Put up a note, or replace one."""
        if self.store is not None:
            self.store.set(key, orjson.dumps(value))

    def read(self, key: str) -> Any:
        """A note, once it is there."""
        return orjson.loads(self.store.get(key))

    def peek(self, key: str) -> Any:
        """A note, or None if it is not there yet."""
        return self.read(key) if self.store.check([key]) else None

    def from_process(self, number: int, key: str, value: T) -> T:
        """One process's value, so that all who ask take the same decision."""
        if self.rank.number == number:
            self.post(key, value)
            return value
        theirs: T = self.read(key)
        return theirs

    def wait_for_all(self, key: str) -> None:
        """Go on only once every process has come this far."""
        self.post(f"{key}/{self.rank.number}", True)
        if self.store is not None:
            self.store.wait([f"{key}/{number}" for number in range(self.rank.total)])


@contextmanager
def job_board(name: str) -> Iterator[Board]:
    """The board of this job. Processes that a launcher gave no meeting place get none."""
    rank = Rank.in_job()
    if rank.total == 1 or "MASTER_ADDR" not in os.environ:
        yield Board(None, rank)
        return
    from torch.distributed.rendezvous import rendezvous

    store, *_ = next(rendezvous("env://", timeout=PATIENCE))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    board = Board(store, rank).section(f"{name}/{attempt}")
    yield board
    # Without torchrun the first process holds the store, so it must be the last to leave.
    if rank.number:
        board.post(f"left/{rank.number}", True)
    else:
        board.store.wait([f"left/{number}" for number in range(1, rank.total)])
