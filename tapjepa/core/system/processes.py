"""This process's place in a job, as torchrun's environment tells it, and what it may use."""

import ctypes
import os
import platform
from typing import NamedTuple, Self

import psutil

from tapjepa.core.errors import TapJepaError

DECODE_TIMEOUT_SECONDS = 120.0
CACHE_GB = 4.0


class Rank(NamedTuple):
    number: int = 0
    total: int = 1

    @classmethod
    def in_job(cls) -> Self:
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    @classmethod
    def on_machine(cls) -> Self:
        env = os.environ
        return cls(int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)))

    @classmethod
    def parse(cls, text: str) -> Self:
        number, _, total = text.partition("/")
        if not (number.isdecimal() and total.isdecimal() and int(number) < int(total)):
            raise TapJepaError(f"--shard takes I/N with I from 0 to N-1, not {text!r}.")
        return cls(int(number), int(total))


def cores() -> int:
    """This process's share of the cores that the job may use."""
    process = psutil.Process()
    usable = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return max(1, (usable or 1) // Rank.on_machine().total)


def memory_bytes() -> int:
    """This process's share of the machine's memory."""
    return psutil.virtual_memory().total // Rank.on_machine().total


def reuse_freed_memory() -> None:
    """Have glibc keep large blocks, for the rest of this process's life.

    By default it returns each to the system, and the next frame or tensor pays a fault for every
    page. That is about a quarter of the backbone's time on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, 2**31 - 1)
        mallopt(mmap_max, 0)
