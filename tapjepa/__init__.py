"""Action anticipation from cached V-JEPA tokens."""

from tapjepa.core.errors import TapJepaError

# Most of these import torch, which `--help`, fusion and the decoding workers do without.
lazy from tapjepa.extract.backbone.model import load_backbone
lazy from tapjepa.fuse.arrays import balance, metrics, write_challenge
lazy from tapjepa.inference.answers import ContinuousPrediction, Guess, Prediction
lazy from tapjepa.inference.model import Model, load_model
lazy from tapjepa.inference.predict import predict
lazy from tapjepa.probe.dataset import TokenDataset
lazy from tapjepa.probe.reader import open_tokens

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
