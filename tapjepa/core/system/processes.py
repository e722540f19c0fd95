"""This process's place in a job, and the cores and memory that it may use."""

import ctypes
import math
import os
import platform
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Self

import psutil

from tapjepa.core.errors import TapJepaError

# The defaults of some flags. They are here because `--help` must not import the stages.
DECODE_TIMEOUT_SECONDS = 120.0
CACHE_GB = 4.0
ASSUMED_TFLOPS, ASSUMED_DISK_GBPS = 400.0, 2.0
ASSUMED_DECODING_SPEED = 2.6
"""As measured for EK-100's 1080p at 60 fps, on a core with AVX2."""

MAX_SHARDS = 10_000
PROCESS = Path("/proc/self")


class Rank(NamedTuple):
    """One of `total` processes or shards, counted from 0."""

    number: int = 0
    total: int = 1

    @classmethod
    def in_job(cls) -> Self:
        """This process's rank among all the job's processes."""
        return cls(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)))

    @classmethod
    def on_machine(cls) -> Self:
        """This process's rank among the job's processes on this machine."""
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
    return max(1, int(min(usable or 1, _core_limit())) // Rank.on_machine().total)


def memory_bytes() -> int:
    """This process's share of the memory that the job may use: the machine's, or its cgroups'."""
    usable = min(psutil.virtual_memory().total, _memory_limit_bytes())
    return int(usable) // Rank.on_machine().total


def reuse_freed_memory() -> None:
    """Have glibc keep large blocks, for the rest of this process's life.

    By default glibc returns each freed block to the system, and the next frame or tensor pays a
    fault for every page. Those faults take about a quarter of the backbone's time on a CPU.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max, never = -1, -4, -1
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(trim_threshold, never)
        mallopt(mmap_max, 0)


def _core_limit() -> float:
    """The cores' worth of time that this process's cgroups allow, or infinity."""
    limit = math.inf
    for group in _cgroups("cpu"):
        version_2 = _read(group / "cpu.max")
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        # No limit is written as "max" in version 2, and as -1 in version 1.
        if match := re.fullmatch(r"(\d+) (\d+)", version_2 or version_1):
            limit = min(limit, int(match[1]) / int(match[2]))
    return limit


def _memory_limit_bytes() -> float:
    """The memory that this process's cgroups allow, or infinity."""
    texts = []
    for group in _cgroups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            texts.append(_read(group / name))
        # Version 1 also tells the limits of ancestors that a container cannot see.
        texts += re.findall(r"hierarchical_memory_limit (\d+)", _read(group / "memory.stat"))
    return min((int(text) for text in texts if text.isdecimal()), default=math.inf)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of its ancestors, whose limits all apply."""
    for line in _read(PROCESS / "cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        is_version_2 = not controllers
        if not is_version_2 and controller not in controllers.split(","):
            continue
        group = PurePosixPath(name)
        for root, mount_point in _mounts(None if is_version_2 else controller):
            if group.is_relative_to(root):
                inside = group.relative_to(root)
                yield from (mount_point / folder for folder in (inside, *inside.parents))


def _mounts(controller: str | None) -> Iterator[tuple[str, Path]]:
    """The cgroup at the top of each mount, and the mount point. Version 2 has no controller."""
    for line in _read(PROCESS / "mountinfo").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        is_version_1 = kind == "cgroup" and controller in options.split(",")
        if is_version_1 or (kind == "cgroup2" and controller is None):
            root, mount_point = map(_unescaped, mount.split(" ")[3:5])
            yield root, Path(mount_point)


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read(path: Path) -> str:
    """A file's text, or "" if it is missing, as on other systems or without the controller."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
