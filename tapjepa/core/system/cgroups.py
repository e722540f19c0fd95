"""The limits that a container or a scheduler puts on this process, through Linux's cgroups."""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

PROCESS = Path("/proc/self")


def core_limit() -> float:
    """The cores' worth of time that this process's groups may use, or infinity."""
    limit = math.inf
    for group in _groups("cpu"):
        version_2 = _read(group / "cpu.max")
        version_1 = f"{_read(group / 'cpu.cfs_quota_us')} {_read(group / 'cpu.cfs_period_us')}"
        # No limit is written as "max" in version 2, and as -1 in version 1.
        if match := re.fullmatch(r"(\d+) (\d+)", version_2 or version_1):
            limit = min(limit, int(match[1]) / int(match[2]))
    return limit


def memory_limit_bytes() -> float:
    """The memory that this process's groups may use, or infinity."""
    texts = []
    for group in _groups("memory"):
        for name in ("memory.max", "memory.high", "memory.limit_in_bytes"):
            texts.append(_read(group / name))
        # Version 1 also tells the limits of ancestors that a container cannot see.
        texts += re.findall(r"hierarchical_memory_limit (\d+)", _read(group / "memory.stat"))
    return min((int(text) for text in texts if text.isdecimal()), default=math.inf)


def _groups(controller: str) -> Iterator[Path]:
    """The folders of this process's group and of its ancestors, whose limits all apply."""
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
    """The group at the top of each mount, and where it is. Version 2 names no controller."""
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
    """Empty where there is no such file, as on other systems and in groups with no controller."""
    try:
        return path.read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
