"""Choosing a device, and what that device does well."""

import functools
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tapjepa.core.errors import TapJepaError
from tapjepa.core.nn.compilation import Compiled
from tapjepa.core.nn.unusable_gpus import require_kernels, require_no_unusable_gpu
from tapjepa.core.system.console import say
from tapjepa.core.system.processes import Rank, cores

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """The device of this name, ready for use. `auto` is this process's GPU if there are any.

    Where torch sees no GPU, `auto` is the CPU. But an NVIDIA GPU that torch cannot use is refused.
    """
    _limit_threads()
    name = str(name)
    if name.partition(":")[0] in ("auto", "cuda") and not torch.cuda.is_available():
        require_no_unusable_gpu()
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if name == "cuda":
        name = f"cuda:{Rank.on_machine().number}"
    kind, _, index = name.partition(":")
    if kind == "cpu":
        return torch.device("cpu")
    if kind != "cuda" or not index.isdecimal() or int(index) >= torch.cuda.device_count():
        raise TapJepaError(
            f"No device {name}. Use auto, cpu or one of {torch.cuda.device_count()} cuda devices."
        )
    require_kernels(int(index))
    torch.cuda.set_device(int(index))
    return torch.device("cuda", int(index))


def _limit_threads() -> None:
    """Limit torch's threads to a container's cores, unless the user has set their number."""
    if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > (limit := cores()):
        torch.set_num_threads(limit)


def describe_device(device: torch.device) -> str:
    """The device's name for people: "cuda:0 (Tesla T4)" or "cpu"."""
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return device.type


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16. Emulation is slower than fp32."""
    if device.type == "cuda":
        # `torch.cuda.is_bf16_supported` answers for the thread's current card, not for this one.
        return bool(torch.version.hip) or torch.cuda.get_device_capability(device) >= (8, 0)
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def is_native_precision(precision: str, device: torch.device) -> bool:
    """Whether a device multiplies in a precision at full speed."""
    if precision == "bf16":
        return has_bf16(device)
    return precision == "fp32" or device.type == "cuda"


def require_precision(precision: str, device: torch.device, setting: str) -> None:
    """Refuse a precision that a card lacks.

    A card without bf16 has no fused attention for it, and would run out of memory.
    """
    if device.type == "cuda" and not is_native_precision(precision, device):
        raise TapJepaError(
            f"{setting} is {precision}, which {describe_device(device)} lacks. Leave it at auto."
        )


@contextmanager
def fastest_attention(with_cudnn: bool = True) -> Iterator[None]:
    """Prefer cuDNN's attention on a GPU. torch falls back if a kernel does not fit the shapes."""
    # Asking for cuDNN's version would start CUDA in a process that keeps to the CPU.
    with_cudnn = with_cudnn and torch.cuda.is_initialized() and _cudnn_version() > 0
    others = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    order = [SDPBackend.CUDNN_ATTENTION, *others] if with_cudnn else others
    with sdpa_kernel(order, set_priority=True):
        yield


def cudnn_gradients_are_sound(device: torch.device, tokens: int) -> bool:
    """Whether cuDNN's attention can be trusted to train on this many tokens.

    Before 9.26, cuDNN's attention is reported to give NaN gradients at some lengths.
    """
    if device.type != "cuda" or tokens % 128 != 64:
        return True
    return _cudnn_version() >= 92600


@functools.cache
def _cudnn_version() -> int:
    """cuDNN's version, or 0 if there is none that torch accepts.

    torch rejects a cuDNN that is older than its own, or too new for any visible card. It raises
    only the first time that it is asked, so the answer is kept.
    """
    try:
        return torch.backends.cudnn.version() or 0
    except RuntimeError as error:
        say(f"Going on without cuDNN's attention: {error}")
        return 0


def maybe_compile[Function: Callable[..., Any]](
    function: Function, device: torch.device, wanted: bool | None
) -> Function:
    """The function, compiled if asked and by default on a GPU. It runs eagerly where that fails.

    The function must leave its arguments unchanged. For a function that is differentiated, use
    `Backpropagation`.
    """
    compiled = Compiled(function, device, wanted)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return compiled.attempt(
            lambda fast: fast(*args, **kwargs), lambda: function(*args, **kwargs)
        )

    return cast(Function, call)
