"""This process's place in a job, as torchrun's environment tells it, and what it may use."""

import ctypes
import os
import platform
import re
from typing import NamedTuple, Self

import psutil

from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.cgroups import core_limit, memory_limit_bytes

DECODE_TIMEOUT_SECONDS = 120.0
CACHE_GB = 4.0
MAX_SHARDS = 10_000
ASSUMED_TFLOPS, ASSUMED_DISK_GBPS = 400.0, 2.0
ASSUMED_DECODING_SPEED = 2.6
"""As measured for EK-100's 1080p at 60 fps, on a core with AVX2."""


class Rank(NamedTuple):
    """One of `total` processes or shards, counted from 0."""

    number: int = 0
    total: int = 1

    @classmethod
    def in_job(cls) -> Self:
        """This process among all of the job's."""
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    @classmethod
    def on_machine(cls) -> Self:
        """This process among the job's processes on this machine."""
        env = os.environ
        return cls(int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1)))

    @classmethod
    def parse(cls, text: str) -> Self:
        """The shard that a text such as `2/8` names."""
        match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)
        if not match or not int(match[1]) < int(match[2]) <= MAX_SHARDS:
            raise TapJepaError(
                f"--shard takes I/N with I from 0 to N-1 and N at most {MAX_SHARDS:,}, "
                f"not {text!r}."
            )
        return cls(int(match[1]), int(match[2]))


def cores() -> int:
    """This process's share of the cores that the job may use, by its affinity and its cgroups."""
    process = psutil.Process()
    usable = len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else os.cpu_count()
    return max(1, int(min(usable or 1, core_limit())) // Rank.on_machine().total)


def memory_bytes() -> int:
    """This process's share of the memory that the job may use: the machine's, or its cgroups'."""
    usable = min(psutil.virtual_memory().total, memory_limit_bytes())
    return int(usable) // Rank.on_machine().total


def reuse_freed_memory() -> None:
    """Have glibc keep large blocks, for the rest of this process's life.

    By default it returns each to the system, and the next frame or tensor pays a fault for every
    page. That is about a quarter of the backbone's time on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, never = -1, -4, -1
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, never)
        mallopt(mmap_max, 0)
