"""Why the installed torch cannot use a GPU, and which of its wheels can."""

import re
from typing import NamedTuple

import torch

from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.nvidia import DriverError, Gpu, Version, first_gpu

INSTRUCTIONS = "https://pytorch.org/get-started/locally/"
OR_THE_CPU = "To run on the CPU instead, give --device cpu."


class Wheel(NamedTuple):
    """A CUDA build of torch, with the driver that it needs and the cards that it serves."""

    name: str
    cuda_major: int
    least_driver: int
    oldest_card: Version
    newest_card: Version


WHEELS = (Wheel("cu130", 13, 580, (7, 5), (12, 9)), Wheel("cu126", 12, 525, (5, 0), (9, 0)))
"""Newest first. Every supported release of torch has both."""


def require_no_unusable_gpu() -> None:
    """Where torch sees no GPU, refuse a machine that has one."""
    try:
        gpu = first_gpu()
    except DriverError as error:
        raise TapJepaError(
            f"This machine has an NVIDIA GPU, but its driver does not work: {error}. Repair the "
            f"driver (nvidia-smi tests it), or start the container with its GPUs. {OR_THE_CPU}"
        ) from None
    if gpu is None:
        return
    remedy = _remedy(gpu)
    if torch.version.cuda is None:
        cause = "it was built without CUDA"
    elif int(torch.version.cuda.split(".")[0]) > gpu.driver_cuda[0]:
        driver_cuda = "{}.{}".format(*gpu.driver_cuda)
        cause = f"it needs CUDA {torch.version.cuda}, and the driver stops at {driver_cuda}"
    else:
        cause = "CUDA does not start"
        remedy = 'Run python -c "import torch; torch.cuda.init()" to see why.'
    raise _refusal(gpu.name, cause, remedy)


def require_kernels(index: int) -> None:
    """Refuse a GPU that torch sees, but was not compiled for."""
    targets, capability = torch.cuda.get_arch_list(), torch.cuda.get_device_capability(index)
    if torch.version.hip or not targets or any(_runs_on(t, capability) for t in targets):
        return
    # torch started CUDA, so the driver runs at least this wheel's version.
    driver_cuda = (int((torch.version.cuda or "0").split(".")[0]), 0)
    gpu = Gpu(torch.cuda.get_device_name(index), capability, driver_cuda)
    raise _refusal(gpu.name, "it has no kernels for sm_{}{}".format(*capability), _remedy(gpu))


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


def _remedy(gpu: Gpu) -> str:
    wheels = [w for w in WHEELS if w.oldest_card <= gpu.capability <= w.newest_card]
    if not wheels:
        return f"No wheel that we know has kernels for this card; see {INSTRUCTIONS}."
    for wheel in wheels:
        if wheel.cuda_major <= gpu.driver_cuda[0]:
            return f"Reinstall torch as its {wheel.name} wheel; {INSTRUCTIONS} gives the command."
    return (
        f"Update the NVIDIA driver to {wheels[-1].least_driver} or later, and use torch's "
        f"{wheels[-1].name} wheel; {INSTRUCTIONS} gives the command."
    )


def _refusal(card: str, cause: str, remedy: str) -> TapJepaError:
    return TapJepaError(
        f"torch {torch.__version__} cannot use this machine's {card}: {cause}. "
        f"{remedy} {OR_THE_CPU}"
    )
