"""Action anticipation on EPIC-KITCHENS-100 from cached V-JEPA tokens."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tapjepa.core.errors import TapJepaError

if TYPE_CHECKING:
    from tapjepa.extract.backbone.model import load_backbone
    from tapjepa.inference.prediction import predict
    from tapjepa.probe.reader import open_tokens

__all__ = ["TapJepaError", "load_backbone", "open_tokens", "predict"]

# These import torch, which `--help`, fusion and the decoding workers do without.
_LAZY = {
    "load_backbone": "extract.backbone.model",
    "open_tokens": "probe.reader",
    "predict": "inference.prediction",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tapjepa' has no attribute {name!r}")
    return getattr(import_module(f"tapjepa.{_LAZY[name]}"), name)
