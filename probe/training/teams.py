"""Dividing replicas among a job's processes, and keeping a machine's processes in step."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from tapjepa.core.system.job_messages import JobMessages
from tapjepa.core.system.processes import Rank

LONGEST_SAVE = timedelta(hours=2)
"""How long a team's processes wait for each other, as they do while the leader saves."""
STRETCH_BYTES = 500_000_000
"""Processes compare their positions in the store after reading about this much."""
LEAD_STRETCHES = 2
"""How many stretches a process may be ahead of another on its machine."""
POLL_SECONDS = 0.01
FINISHED = [2**31]
"""The position of a process that holds no other back, since it is past every batch."""


class Team(NamedTuple):
    """The processes that train the same replicas, and this one's place among them."""

    number: int
    teams: int
    """How many teams the job has."""
    place: int
    size: int

    @classmethod
    def of(cls, rank: Rank, replicas: int) -> Team:
        """The team of a process. Teams are even in size, and made of neighbouring ranks.

        Neighbouring ranks are usually on one machine.
        """
        count = max(1, min(rank.total, replicas))
        teams = [process * count // rank.total for process in range(rank.total)]
        number = teams[rank.number]
        return cls(number, count, rank.number - teams.index(number), teams.count(number))

    @property
    def is_leader(self) -> bool:
        """Whether this process leads: the leader holds the locks, decides and writes the files."""
        return self.place == 0

    def dealt(self, replicas: Sequence[int]) -> list[int]:
        """This team's share of the replicas."""
        return list(replicas[self.number :: self.teams])

    def my_part[T](self, items: Sequence[T]) -> Sequence[T]:
        """This process's part of a batch."""
        return items[self.place :: self.size]

    def add_up(self, tensor: Tensor) -> None:
        """Replace a tensor with its sum over the team."""
        if self.size > 1:
            dist.all_reduce(tensor)

    def from_leader[T](self, value: T) -> T:
        """The leader's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def to_leader[T](self, value: T) -> list[T]:
        """Gather every member's value, in order. All but the leader get an empty list."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_leader else []
        dist.gather_object(value, values or None)
        return values

    def share_buffers(self, probe: nn.Module) -> None:
        """Copy the leader's buffers, such as batch statistics, to all: the leader's are saved."""
        if self.size > 1:
            for buffer in probe.buffers():
                dist.broadcast(buffer, 0)

    @contextmanager
    def joined(self, messages: JobMessages, device: torch.device) -> Iterator[None]:
        """Join the team's own process group: NCCL on GPUs, and gloo on CPUs.

        The other members first wait for a message from the leader, which may take any time to get
        its locks.
        """
        if self.size == 1:
            yield
            return
        messages.from_process(messages.rank.number - self.place, f"team{self.number}/ready", True)
        # The first optimiser makes torch import its compiler. If that happened once the group
        # existed, the group's threads would outlive it, and could abort a process as it exits.
        torch.optim.AdamW([torch.zeros(1)])
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo",
            store=messages.section(f"team{self.number}").store,
            rank=self.place,
            world_size=self.size,
            timeout=LONGEST_SAVE,
        )
        yield
        dist.barrier()
        dist.destroy_process_group()


ALONE = Team(0, 1, 0, 1)


class Pacer:
    """Holds this process back while another process on its machine is far behind.

    Processes that stay close read the same clips, and so share the page cache.
    """

    def __init__(self, messages: JobMessages, on_machine: Rank, batch_bytes: int) -> None:
        first = messages.rank.number - on_machine.number
        self._messages = messages
        self._others = sorted(set(range(first, first + on_machine.total)) - {messages.rank.number})
        self._batches_a_stretch = math.ceil(STRETCH_BYTES / batch_bytes)
        self._recent: deque[list[int]] = deque(maxlen=LEAD_STRETCHES + 1)

    def before_reading(self, stage: tuple[int, ...], batch: int) -> None:
        """Wait, if need be, before a batch. Stages, such as (turn, epoch), rise as work goes on.

        A process that has not begun, perhaps because it waits for a lock, holds nobody back.
        """
        if not self._others or batch % self._batches_a_stretch:
            return
        self._recent.append([*stage, batch])
        self._messages.post(f"place/{self._messages.rank.number}", self._recent[-1])
        for other in self._others:
            while (self._messages.peek(f"place/{other}") or FINISHED) < self._recent[0]:
                time.sleep(POLL_SECONDS)

    def finish(self) -> None:
        """Let the others go on without this process."""
        self._messages.post(f"place/{self._messages.rank.number}", FINISHED)

    def paced[T](self, stage: tuple[int, ...], batches: Iterable[T], first: int = 0) -> Iterator[T]:
        """Pass on the batches, each only when it is time to read it."""
        for number, batch in enumerate(batches, start=first):
            self.before_reading(stage, number)
            yield batch
