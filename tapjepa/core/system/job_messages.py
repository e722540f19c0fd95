"""Messages between the processes of one job, on torchrun's key-value store.

Unlike a process group, the store needs no device. A process may wait on it for days, as long as the
other processes can still be heard from.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import orjson
lazy from torch.distributed import PrefixStore, TCPStore  # type: ignore[attr-defined]
lazy from torch.distributed.rendezvous import rendezvous

from tapjepa.core.errors import first_few
from tapjepa.core.system.console import say
from tapjepa.core.system.processes import Rank

PATIENCE = timedelta(days=30)
BEAT_SECONDS = 10.0
MOST_MISSED_BEATS = 30


class JobMessages:
    """Messages that one process posts and others read. A process that is alone has no `store`."""

    def __init__(self, store: Any, rank: Rank) -> None:
        self.store, self.rank = store, rank

    def section(self, name: str) -> JobMessages:
        """A view of these messages whose keys have a prefix, and so clash with no others."""
        return JobMessages(PrefixStore(name, self.store), self.rank)

    def post(self, key: str, value: object) -> None:
        """Post a message, replacing any that has the same key."""
        if self.store is not None:
            self.store.set(key, orjson.dumps(value))

    def read(self, key: str) -> Any:
        """Wait for a message, and return it."""
        return orjson.loads(self.store.get(key))

    def peek(self, key: str) -> Any:
        """A message, or None if it has not been posted yet."""
        return self.read(key) if self.store.check([key]) else None

    def from_process[T](self, number: int, key: str, value: T) -> T:
        """The value that process `number` passes, so that all who call take the same decision."""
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
def job_messages(name: str) -> Iterator[JobMessages]:
    """Connect to this job's messages. Without a MASTER_ADDR, a process counts as alone."""
    rank = Rank.in_job()
    if rank.total == 1 or "MASTER_ADDR" not in os.environ:
        yield JobMessages(None, rank)
        return

    store, *_ = next(rendezvous("env://", timeout=PATIENCE))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    section = f"{name}/{attempt}"
    messages = JobMessages(store, rank).section(section)
    with _Heartbeat(section, rank).running():
        yield messages
        # Without torchrun the first process holds the store, so it must be the last to leave.
        if not rank.number:
            messages.store.wait([f"left/{number}" for number in range(1, rank.total)])
    if rank.number:
        messages.post(f"left/{rank.number}", True)


class _Heartbeat:
    """Ends this process if another process that has begun can no longer be heard from.

    A cut link raises no error, and a time-out on the work itself would also end a job that is only
    slow. So each process counts up in the store from a thread, whatever else it is doing.
    """

    def __init__(self, section: str, rank: Rank) -> None:
        self._section, self._rank = section, rank
        self._beats = {rank.number: 0}
        self._is_over = threading.Event()

    @contextmanager
    def running(self) -> Iterator[None]:
        # A cut link blocks the thread that talks to the store, so a second thread watches for
        # silence.
        threads = [
            threading.Thread(target=target, daemon=True) for target in (self._beat, self._watch)
        ]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            self._is_over.set()
            for thread in threads:
                thread.join(BEAT_SECONDS)

    def _beat(self) -> None:
        # A broken connection ends the beats, and `_watch` reports that.
        with suppress(RuntimeError):
            # The store's own connection is busy for as long as the process waits for a message.
            store = TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            while True:
                for number in range(self._rank.total):
                    key = f"{self._section}/beats/{number}"
                    if count := store.add(key, int(number == self._rank.number)):
                        self._beats[number] = count
                if self._is_over.wait(BEAT_SECONDS):
                    return

    def _watch(self) -> None:
        """Give up after too many missed beats.

        Silence is counted in rounds and not by the clock, so that a whole job may be suspended.
        """
        before: dict[int, int] = {}
        missed: dict[int, int] = {}
        while not self._is_over.wait(BEAT_SECONDS):
            now = self._beats.copy()
            missed = {n: missed[n] + 1 if now[n] == before.get(n) else 0 for n in now}
            before = now
            if max(missed.values()) >= MOST_MISSED_BEATS:
                self._give_up([n for n, count in missed.items() if count > MOST_MISSED_BEATS / 2])

    def _give_up(self, silent: list[int]) -> None:
        lost = f"process {first_few(sorted(silent))}"
        if self._rank.number in silent:
            lost = f"the job's first machine, {os.environ['MASTER_ADDR']},"
        say(
            f"Error: process {self._rank.number} has not heard from {lost} for "
            f"{BEAT_SECONDS * MOST_MISSED_BEATS:g} s. Is a machine or its link down? What is saved "
            "is kept, and the same command continues."
        )
        # The main thread may be waiting inside torch, where no exception can reach it.
        os._exit(1)
