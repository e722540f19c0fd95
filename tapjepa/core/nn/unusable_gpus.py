"""Refusing an NVIDIA GPU that the installed torch cannot use, and saying why."""

import re

import torch

from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.nvidia import DriverError, Version, first_gpu

ANOTHER_BUILD = (
    "a build of torch for this card and driver (https://pytorch.org/get-started/locally/)"
)
OR_THE_CPU = "To run on the CPU instead, give --device cpu."


def require_no_unusable_gpu() -> None:
    """Where torch sees no GPU, refuse a machine that has one of NVIDIA's."""
    try:
        gpu = first_gpu()
    except DriverError as error:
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
    driver_cuda = first.driver_cuda if (first := first_gpu()) else None
    card = _describe(torch.cuda.get_device_name(index), capability, driver_cuda)
    cause = f"it has kernels only for {', '.join(targets)}"
    raise _refusal(card, cause, f"Install {ANOTHER_BUILD}.")


def _runs_on(target: str, capability: Version) -> bool:
    """Machine code, as in sm_80, runs on later cards of its generation; PTX on all later cards."""
    match = re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", target)
    if not match:
        return True
    built = (int(match[2]), int(match[3]))
    if match[4] == "a":
        return built == capability
    is_portable = match[1] == "compute" and not match[4]
    return built <= capability and (is_portable or built[0] == capability[0])


def _describe(name: str, capability: Version, driver_cuda: Version | None) -> str:
    """As in "Tesla T4 (sm_75, with a driver for CUDA 12.2)"."""
    driver = ", with a driver for CUDA {}.{}".format(*driver_cuda) if driver_cuda else ""
    return f"{name} (sm_{capability[0]}{capability[1]}{driver})"


def _refusal(card: str, cause: str, remedy: str) -> TapJepaError:
    return TapJepaError(
        f"torch {torch.__version__} cannot use this machine's {card}: {cause}. "
        f"{remedy} {OR_THE_CPU}"
    )
