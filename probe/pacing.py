"""Keeping a machine's processes near each other, so that it reads the store from disk once.

They all read the same clips in the same order. While none runs far ahead, the first to want a
clip brings it into the page cache, and the rest find it there.
"""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

from tapjepa.core.system.board import Board
from tapjepa.core.system.processes import Rank

STRETCH_BYTES = 500_000_000
"""Processes compare their places after reading about this much."""
LEAD_STRETCHES = 2
POLL_SECONDS = 0.01
FINISHED = [2**31]

T = TypeVar("T")


class Pacer:
    """Holds this process back while another on its machine is far behind."""

    def __init__(self, board: Board, on_machine: Rank, batch_bytes: int) -> None:
        first = board.rank.number - on_machine.number
        self._board = board
        self._others = sorted(set(range(first, first + on_machine.total)) - {board.rank.number})
        self._batches_a_stretch = math.ceil(STRETCH_BYTES / batch_bytes)
        self._recent: deque[list[int]] = deque(maxlen=LEAD_STRETCHES + 1)

    def before_reading(self, stage: tuple[int, ...], batch: int) -> None:
        """Wait, if need be, before a batch. Stages, such as (turn, epoch), rise as work goes on.

        A process that has not begun, perhaps because it waits for a lock, holds nobody back.
        """
        if not self._others or batch % self._batches_a_stretch:
            return
        self._recent.append([*stage, batch])
        self._board.post(f"place/{self._board.rank.number}", self._recent[-1])
        for other in self._others:
            while (self._board.peek(f"place/{other}") or FINISHED) < self._recent[0]:
                time.sleep(POLL_SECONDS)

    def finish(self) -> None:
        """Let the others go on without this process."""
        self._board.post(f"place/{self._board.rank.number}", FINISHED)

    def paced(self, stage: tuple[int, ...], batches: Iterable[T], first: int = 0) -> Iterator[T]:
        """The same batches, each given only when it is time to read it."""
        for number, batch in enumerate(batches, start=first):
            self.before_reading(stage, number)
            yield batch
