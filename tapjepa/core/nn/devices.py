"""Choosing a device, and what that device does well."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.console import say
from tapjepa.core.system.processes import Rank

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}

Function = TypeVar("Function", bound=Callable[..., Any])


def choose_device(name: str | torch.device = "auto") -> torch.device:
    """`auto` is this process's GPU if there are any, and otherwise the CPU."""
    if (name := str(name)) == "auto":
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
    torch.cuda.set_device(int(index))
    return torch.device(name)


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies in bf16. Emulation is slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


@contextmanager
def fastest_attention() -> Iterator[None]:
    """Prefer cuDNN's kernel on a GPU. torch takes the next where one does not fit the shapes."""
    order = [
        SDPBackend.CUDNN_ATTENTION,
        SDPBackend.FLASH_ATTENTION,
        SDPBackend.EFFICIENT_ATTENTION,
        SDPBackend.MATH,
    ]
    with sdpa_kernel(order, set_priority=True):
        yield


def maybe_compile(function: Function, device: torch.device, wanted: bool | None) -> Function:
    """Compile if asked to, and by default on a GPU. Where that fails, run eagerly and say so."""
    if not (device.type == "cuda" if wanted is None else wanted):
        return function
    from torch._dynamo.exc import TorchDynamoException

    current: Callable[..., Any] = torch.compile(function, dynamic=False)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal current
        try:
            return current(*args, **kwargs)
        except TorchDynamoException as error:
            say(f"Cannot compile on this machine, so running eagerly: {str(error).splitlines()[0]}")
            current = function
            return function(*args, **kwargs)

    return cast(Function, call)
