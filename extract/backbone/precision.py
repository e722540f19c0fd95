"""The types in which the backbone multiplies."""

import torch

from tapjepa.core.errors import TapJepaError
from tapjepa.core.nn.devices import describe_device, has_bf16, require_precision
from tapjepa.core.recipe import BackboneSettings

OLDEST_INT8_CARD = (7, 5)


def resolve_precision(settings: BackboneSettings, device: torch.device) -> str:
    """The precision that `backbone.precision` comes to on a device."""
    if settings.precision != "auto":
        require_precision(settings.precision, device, "backbone.precision")
        return settings.precision
    if device.type == "cuda":
        return "fp16"
    return "bf16" if has_bf16(device) else "fp32"


def resolve_products(settings: BackboneSettings, device: torch.device) -> str:
    """The kind of matrix product, `float` or `int8`, that `backbone.products` comes to."""
    if settings.products == "auto":
        # Neither a GPU nor a CPU with AMX has been measured.
        is_measured = device.type == "cpu" and not torch.cpu.get_capabilities().get("amx_bf16")
        return "int8" if is_measured and has_int8(device) else "float"
    if settings.products == "int8" and not has_int8(device):
        raise TapJepaError(
            f"int8 products need an x86 CPU with AVX2, or an NVIDIA card from sm_75 on, and this "
            f"{describe_device(device)} is neither. Choose `float` or `auto`."
        )
    return settings.products


def has_int8(device: torch.device) -> bool:
    """Whether a device can multiply in int8."""
    if device.type == "cuda":
        is_nvidia = not torch.version.hip
        return is_nvidia and torch.cuda.get_device_capability(device) >= OLDEST_INT8_CARD
    return bool(torch.cpu.get_capabilities().get("avx2")) and torch.backends.mkldnn.is_available()


def describe_arithmetic(settings: BackboneSettings, device: torch.device) -> str:
    """The device and number formats for a message, as in "cpu in bf16 with int8 products"."""
    products = " with int8 products" if resolve_products(settings, device) == "int8" else ""
    return f"{describe_device(device)} in {resolve_precision(settings, device)}{products}"
