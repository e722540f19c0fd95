"""Action anticipation from cached V-JEPA tokens."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tapjepa.core.errors import TapJepaError

if TYPE_CHECKING:
    from tapjepa.extract.backbone.model import load_backbone
    from tapjepa.fuse.arrays import balance, metrics, write_challenge
    from tapjepa.inference.answers import ContinuousPrediction, Guess, Prediction
    from tapjepa.inference.model import Model, load_model
    from tapjepa.inference.predict import predict
    from tapjepa.probe.dataset import TokenDataset
    from tapjepa.probe.reader import open_tokens

__all__ = [
    "ContinuousPrediction",
    "Guess",
    "Model",
    "Prediction",
    "TapJepaError",
    "TokenDataset",
    "balance",
    "load_backbone",
    "load_model",
    "metrics",
    "open_tokens",
    "predict",
    "write_challenge",
]

# Most of these import torch, which `--help`, fusion and the decoding workers do without.
_MODULES = {
    "ContinuousPrediction": "inference.answers",
    "Guess": "inference.answers",
    "Model": "inference.model",
    "Prediction": "inference.answers",
    "TokenDataset": "probe.dataset",
    "balance": "fuse.arrays",
    "load_backbone": "extract.backbone.model",
    "load_model": "inference.model",
    "metrics": "fuse.arrays",
    "open_tokens": "probe.reader",
    "predict": "inference.predict",
    "write_challenge": "fuse.arrays",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tapjepa' has no attribute {name!r}")
    return getattr(import_module(f"tapjepa.{_MODULES[name]}"), name)
