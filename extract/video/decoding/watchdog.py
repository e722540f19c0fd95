"""A time limit for a decoder that runs in this process, where no worker can be stopped."""

import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager

from tapjepa.core.errors import VideoError
from tapjepa.core.system.processes import DECODE_TIMEOUT_SECONDS

POLL_SECONDS = 0.1


class Watchdog:
    """Runs a decoder's steps in a thread, and abandons a step whose heartbeat has stopped."""

    def __init__(self, timeout_seconds: float = DECODE_TIMEOUT_SECONDS) -> None:
        self._timeout_seconds = timeout_seconds
        self._silent_seconds = 0.0
        self._is_abandoned = False

    def beat(self) -> None:
        """The decoder's heartbeat. It raises an error in a step that has been abandoned."""
        if self._is_abandoned:
            raise VideoError("is no longer being read")
        self._silent_seconds = 0.0

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for input without a limit: a camera that sends nothing has not hung the decoder."""
        self._silent_seconds = -math.inf
        try:
            yield
        finally:
            self._silent_seconds = 0.0

    def call[T](self, step: Callable[[], T]) -> T:
        """Run one step in a thread, and return its result."""
        outcome: Future[T] = Future()

        def run() -> None:
            try:
                outcome.set_result(step())
            except BaseException as error:
                outcome.set_exception(error)

        self.beat()
        # A daemon, because a thread that hangs cannot be stopped, and must not delay the exit.
        (thread := threading.Thread(target=run, daemon=True)).start()
        try:
            # Polls are counted, since a clock would also count the time spent suspended by Ctrl-Z.
            while self._silent_seconds < self._timeout_seconds:
                thread.join(POLL_SECONDS)
                if outcome.done():
                    return outcome.result()
                self._silent_seconds += POLL_SECONDS
        finally:
            self._is_abandoned = not outcome.done()
        raise VideoError(f"hung its decoder for {self._timeout_seconds:g} s")

    def each[T](self, items: Iterator[T]) -> Iterator[T]:
        """Pass on an iterator's items, fetching each as a step, and only once it is asked for."""
        while (item := self.call(lambda: next(items, None))) is not None:
            yield item
