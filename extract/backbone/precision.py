"""The precision in which the backbone multiplies."""

import torch

from tapjepa.core.nn.devices import has_bf16, require_precision
from tapjepa.core.recipe import BackboneSettings


def resolve_precision(settings: BackboneSettings, device: torch.device) -> str:
    """What `backbone.precision` means on a device."""
    if settings.precision != "auto":
        require_precision(settings.precision, device, "backbone.precision")
        return settings.precision
    if device.type == "cuda":
        return "fp16"
    return "bf16" if has_bf16(device) else "fp32"
