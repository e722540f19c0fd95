"""Finding this process's NVIDIA GPUs, and refusing those that the installed torch cannot use."""

import ctypes
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import torch

from tapjepa.core.errors import TapJepaError

DEVICE_FOLDER = Path("/dev")
DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

# From cuda.h.
SUCCESS, NO_DEVICE = 0, 100
CAPABILITY_ATTRIBUTES = (75, 76)

ANOTHER_BUILD = (
    "a build of torch for this card and driver (https://pytorch.org/get-started/locally/)"
)
OR_THE_CPU = "To run on the CPU instead, give --device cpu."

Version = tuple[int, int]


class Gpu(NamedTuple):
    """A GPU as its driver describes it. `driver_cuda` is the newest CUDA that the driver runs."""

    name: str
    capability: Version
    driver_cuda: Version


class _DriverError(Exception):
    """This process has been given a GPU, but the driver does not work."""


def require_no_unusable_gpu() -> None:
    """Refuse a machine that has an NVIDIA GPU. Call this only where torch sees no GPU."""
    try:
        gpu = _first_gpu()
    except _DriverError as error:
        raise TapJepaError(
            f"This machine has an NVIDIA GPU, but its driver does not work: {error}. Repair the "
            f"driver (nvidia-smi tests it), or start the container with its GPUs. {OR_THE_CPU}"
        ) from None
    if gpu is None:
        return
    if torch.version.cuda is None:
        cause, remedy = "it was built without CUDA", f"Install {ANOTHER_BUILD}."
    elif int(torch.version.cuda.split(".")[0]) > gpu.driver_cuda[0]:
        cause = f"it needs CUDA {torch.version.cuda}"
        remedy = f"Update the driver, or install {ANOTHER_BUILD}."
    else:
        cause = "CUDA does not start"
        remedy = 'Run python -c "import torch; torch.cuda.init()" to see why.'
    raise _refusal(_describe(gpu.name, gpu.capability, gpu.driver_cuda), cause, remedy)


def require_kernels(index: int) -> None:
    """Refuse a GPU that torch sees, but was not compiled for."""
    targets, capability = torch.cuda.get_arch_list(), torch.cuda.get_device_capability(index)
    if torch.version.hip or not targets or any(_runs_on(t, capability) for t in targets):
        return
    # All cards share one driver, and torch does not tell its version.
    driver_cuda = first.driver_cuda if (first := _first_gpu()) else None
    card = _describe(torch.cuda.get_device_name(index), capability, driver_cuda)
    cause = f"it has kernels only for {', '.join(targets)}"
    raise _refusal(card, cause, f"Install {ANOTHER_BUILD}.")


def _first_gpu() -> Gpu | None:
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
        raise _DriverError(fault)
    return None


def _all_are_hidden() -> bool:
    """Whether CUDA_VISIBLE_DEVICES hides every GPU.

    CUDA's list ends at its first entry that is no device, such as -1 or Slurm's NoDevFiles.
    """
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
    """Whether this process may open a GPU's device file.

    Slurm leaves other jobs' GPUs in /dev, with the same modes, and forbids opening them.
    """
    try:
        os.close(os.open(device_file, os.O_RDONLY))
    except OSError:
        return False
    return True


def _runs_on(target: str, capability: Version) -> bool:
    """Whether code that was built for a target runs on a card.

    Machine code, as in sm_80, runs on later cards of its generation; PTX on all later cards.
    """
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", target)
    if not match:
        return True
    built = (int(match[2]), int(match[3]))
    if match[4] == "a":
        return built == capability
    is_portable = match[1] == "compute" and not match[4]
    return built <= capability and (is_portable or built[0] == capability[0])


def _describe(name: str, capability: Version, driver_cuda: Version | None) -> str:
    """A card for a message, as in "Tesla T4 (sm_75, with a driver for CUDA 12.2)"."""
    driver = ", with a driver for CUDA {}.{}".format(*driver_cuda) if driver_cuda else ""
    return f"{name} (sm_{capability[0]}{capability[1]}{driver})"


def _refusal(card: str, cause: str, remedy: str) -> TapJepaError:
    return TapJepaError(
        f"torch {torch.__version__} cannot use this machine's {card}: {cause}. "
        f"{remedy} {OR_THE_CPU}"
    )
