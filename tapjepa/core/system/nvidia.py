"""The NVIDIA GPUs that this process has been given, found without torch."""

import ctypes
import os
import sys
from pathlib import Path
from typing import NamedTuple

DEVICE_FOLDER = Path("/dev")
DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

# From cuda.h.
SUCCESS, NO_DEVICE = 0, 100
CAPABILITY_ATTRIBUTES = (75, 76)

Version = tuple[int, int]


class Gpu(NamedTuple):
    """A GPU as its driver describes it. `driver_cuda` is the newest CUDA that the driver runs."""

    name: str
    capability: Version
    driver_cuda: Version


class DriverError(Exception):
    """This process has been given a GPU, but the driver does not work."""


def first_gpu() -> Gpu | None:
    """The first GPU that this process may use, if there is one.

    The driver is asked, since a container or a job can see GPUs in /proc that it was not given.
    """
    if _all_are_hidden():
        return None
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        fault = f"{DRIVER_LIBRARY} cannot be loaded"
    else:
        status = driver.cuInit(0)
        if status in (SUCCESS, NO_DEVICE):
            return _describe_first(driver) if status == SUCCESS else None
        fault = f"cuInit gives error {status}"
    if any(map(_can_open, DEVICE_FOLDER.glob("nvidia[0-9]*"))):
        raise DriverError(fault)
    return None


def _all_are_hidden() -> bool:
    """CUDA's list ends at its first entry that is no device, such as -1 or Slurm's NoDevFiles."""
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    return not (first.isdecimal() or first.startswith(("GPU-", "MIG-")))


def _describe_first(driver: ctypes.CDLL) -> Gpu | None:
    device, version, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuDeviceGet(ctypes.pointer(device), 0) != SUCCESS:
        return None
    name = ctypes.create_string_buffer(256)
    driver.cuDeviceGetName(name, len(name), device)
    for part, attribute in zip((major, minor), CAPABILITY_ATTRIBUTES, strict=True):
        driver.cuDeviceGetAttribute(ctypes.pointer(part), attribute, device)
    driver.cuDriverGetVersion(ctypes.pointer(version))
    driver_cuda = (version.value // 1000, version.value % 1000 // 10)
    return Gpu(name.value.decode(errors="replace"), (major.value, minor.value), driver_cuda)


def _can_open(device_file: Path) -> bool:
    """Slurm leaves other jobs' GPUs in /dev, with the same modes, and forbids opening them."""
    try:
        os.close(os.open(device_file, os.O_RDONLY))
    except OSError:
        return False
    return True
