"""Containers' limits, shards and locks."""

import errno
import fcntl
import os
import re
from types import SimpleNamespace

import psutil
import pytest

from tapjepa import TapJepaError
from tapjepa.core.system import processes
from tapjepa.core.system.locks import locked
from tapjepa.core.system.processes import Rank, cores, memory_bytes

GB = 10**9
VERSION_2 = "30 24 0:26 / {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
VERSION_1 = (
    "31 24 0:27 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 24 0:28 {root} {top}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 24 0:29 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
    "34 24 0:30 / {top}/unified rw - cgroup2 cgroup2 rw"
)
VERSION_1_GROUPS = "4:cpuset:/\n3:cpu,cpuacct:{0}\n2:memory:{0}\n0::/"


@pytest.fixture
def container(tmp_path, monkeypatch):
    """Puts this process in some cgroups, on a machine with 64 cores and 500 GB."""

    def enter(groups, mounts, files, root="/"):
        top = tmp_path / "control groups"
        (tmp_path / "cgroup").write_text(groups + "\n")
        escaped = str(top).replace(" ", r"\040")
        (tmp_path / "mountinfo").write_text(mounts.format(top=escaped, root=root) + "\n")
        for name, text in files.items():
            (top / name).parent.mkdir(parents=True, exist_ok=True)
            (top / name).write_text(f"{text}\n")

    monkeypatch.setattr(processes, "PROCESS", tmp_path)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=500 * GB))
    return enter


def test_without_cgroups_the_whole_machine_is_used(container):
    assert (cores(), memory_bytes()) == (64, 500 * GB)


def test_the_tightest_of_nested_version_2_limits_is_shared_out(container, monkeypatch):
    files = {
        "job/cpu.max": "650000 100000",
        "job/step/cpu.max": "max 100000",
        "job/step/task/cpu.max": "800000 100000",
        "job/memory.max": 40 * GB,
        "job/step/memory.max": 16 * GB,
        "job/step/task/memory.max": "max",
        "other/memory.max": GB,
    }
    container("0::/job/step/task", VERSION_2, files)
    assert (cores(), memory_bytes()) == (6, 16 * GB)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert (cores(), memory_bytes()) == (3, 8 * GB)


def test_a_container_sees_its_own_group_at_the_top(container):
    container("0::/", VERSION_2, {"cpu.max": "50000 100000", "memory.high": 2 * GB})
    assert (cores(), memory_bytes()) == (1, 2 * GB)


def test_nested_version_1_limits(container):
    files = {
        "cpu/job/cpu.cfs_quota_us": 200000,
        "cpu/job/cpu.cfs_period_us": 50000,
        "cpu/job/step/cpu.cfs_quota_us": -1,
        "cpu/job/step/cpu.cfs_period_us": 100000,
        "memory/job/memory.limit_in_bytes": 12 * GB,
        "memory/job/step/memory.limit_in_bytes": 9223372036854771712,
    }
    container(VERSION_1_GROUPS.format("/job/step"), VERSION_1, files)
    assert (cores(), memory_bytes()) == (4, 12 * GB)


def test_a_version_1_container_is_mounted_below_its_ancestors(container):
    files = {
        "cpu/cpu.cfs_quota_us": 300000,
        "cpu/cpu.cfs_period_us": 100000,
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "memory/memory.stat": f"cache 0\nhierarchical_memory_limit {7 * GB}\ntotal_cache 0",
    }
    container(VERSION_1_GROUPS.format("/docker/abc"), VERSION_1, files, root="/docker/abc")
    assert (cores(), memory_bytes()) == (3, 7 * GB)


@pytest.mark.parametrize(
    "text", ["5/99999999999", "0/10001", "2/2", "-1/2", "1", "1/" + "9" * 5000], ids=range(6)
)
def test_absurd_shards_are_refused(text):
    with pytest.raises(TapJepaError, match="at most 10,000"):
        Rank.parse(text)


def test_the_last_of_the_most_shards_is_accepted():
    assert Rank.parse("9999/10000") == (9999, 10000)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, None])
def test_a_file_system_without_working_flock_is_refused_by_name(tmp_path, monkeypatch, code):
    def flock(*_):
        if code:
            raise OSError(code, os.strerror(code))

    mounts = [("/", "ext4"), (str(tmp_path.resolve()), "lustre")]
    partitions = [SimpleNamespace(mountpoint=place, fstype=kind) for place, kind in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda **_: partitions)
    monkeypatch.setattr(fcntl, "flock", flock)
    message = re.escape(f"{tmp_path / 'locks'} is on the lustre file system")
    with pytest.raises(TapJepaError, match=message), locked(tmp_path / "locks/store"):
        pytest.fail("The lock was granted.")
    assert list((tmp_path / "locks").iterdir()) == []


def test_a_lock_keeps_others_out_until_it_is_released(tmp_path):
    def is_free():
        with (tmp_path / "store").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True

    with locked(tmp_path / "store"):
        assert not is_free()
    assert is_free()
