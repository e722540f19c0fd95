"""The frozen backbone: frames in, observed and predicted tokens out."""

import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tapjepa.core.data.windows import FPS
from tapjepa.core.errors import TapJepaError
from tapjepa.core.nn.block import Block, Rotation
from tapjepa.core.nn.devices import (
    DTYPES,
    choose_device,
    fastest_attention,
    has_bf16,
    maybe_compile,
)
from tapjepa.core.recipe import BackboneSettings, Precision, Recipe, Rescale
from tapjepa.core.store.layout import PATCH_PIXELS, SLICE_FRAMES
from tapjepa.extract.backbone.architecture import Architecture, Stack
from tapjepa.extract.backbone.checkpoints import Checkpoint, open_checkpoint
from tapjepa.extract.backbone.networks import Networks, empty_networks, load_networks
from tapjepa.extract.backbone.rotary import slice_rotation
from tapjepa.extract.video.augment import PIXEL_DEVIATION, PIXEL_MEAN

WEIGHTS_KEY = "the digest of backbone.checkpoint"


class Backbone:
    """The checkpoint is checked at once. Its weights reach the device on first use."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: BackboneSettings,
        device: torch.device,
        compiled: bool | None = None,
    ) -> None:
        self.checkpoint, self.settings, self.device = checkpoint, settings, device
        self.architecture = Architecture.of(checkpoint, settings.heads, settings.predictor_heads)
        empty_networks(checkpoint, self.architecture)
        if settings.mask_token >= self.architecture.mask_tokens:
            raise TapJepaError(
                f"backbone.mask_token is {settings.mask_token}, but {checkpoint.path} has "
                f"{self.architecture.mask_tokens} mask tokens, counted from 0."
            )
        fastest = "fp16" if device.type == "cuda" else "bf16" if has_bf16(device) else "fp32"
        self.precision = fastest if settings.precision == "auto" else settings.precision
        self._run_block = maybe_compile(Block.forward, device, compiled)
        self._pixel_mean, self._pixel_deviation = (
            255 * torch.tensor(values, device=device) for values in (PIXEL_MEAN, PIXEL_DEVIATION)
        )

    @classmethod
    def open(
        cls, settings: BackboneSettings, device: str | torch.device, compiled: bool | None = None
    ) -> "Backbone":
        chosen = choose_device(device)
        return cls(open_checkpoint(settings.checkpoint), settings, chosen, compiled)

    def fingerprint(self) -> dict[str, Any]:
        return {
            WEIGHTS_KEY: self.checkpoint.digest(),
            "backbone.heads": self.architecture.encoder.heads,
            "backbone.predictor_heads": self.architecture.predictor.heads,
            "backbone.precision": self.precision,
        }

    @cached_property
    def networks(self) -> Networks:
        dtype = DTYPES[self.precision]
        return load_networks(self.checkpoint, self.architecture, dtype, self.device)

    @cached_property
    def _bf16_networks(self) -> Networks:
        return load_networks(self.checkpoint, self.architecture, torch.bfloat16, self.device)

    def __call__(
        self, frames: Tensor | ArrayLike, gap_seconds: Tensor | ArrayLike
    ) -> tuple[Tensor, Tensor]:
        """uint8 frames [B, T, H, W, 3] at 8 fps and gaps [B] give two fp32 tensors [B, N, D]."""
        pixels = frames if isinstance(frames, Tensor) else torch.from_numpy(np.array(frames))
        gaps = torch.as_tensor(gap_seconds, dtype=torch.float64).flatten().tolist()
        _require_clips(pixels, gaps)
        tokens = self.launch(pixels, gaps)
        for clip in torch.nonzero(~tokens.isfinite().flatten(1).all(1)).flatten().tolist():
            tokens[clip] = self.redo_in_bf16(pixels[clip], gaps[clip])
        predicted = pixels.shape[2] * pixels.shape[3] // PATCH_PIXELS**2
        return tokens[:, :-predicted], tokens[:, -predicted:]

    def launch(self, frames: Tensor, gaps: Sequence[float]) -> Tensor:
        """Encoder then predictor tokens [B, N, D], without waiting for the device.

        In fp16 a clip may overflow. The caller finds that out, and calls `redo_in_bf16`.
        """
        return self._tokens(self.networks, frames, gaps)

    def redo_in_bf16(self, frames: Tensor, gap_seconds: float) -> Tensor:
        """The tokens [N, D] of one clip [T, H, W, 3] for which `launch` gave non-finite ones."""
        if self.precision == "fp16":
            tokens = self._tokens(self._bf16_networks, frames[None], [gap_seconds])[0]
            if tokens.isfinite().all():
                return tokens
        raise TapJepaError(f"{self.checkpoint.path} gives non-finite tokens. Is it damaged?")

    @torch.no_grad()
    def _tokens(self, networks: Networks, frames: Tensor, gaps: Sequence[float]) -> Tensor:
        pixels = frames.to(self.device, non_blocking=True).float()
        pixels = pixels.sub_(self._pixel_mean).div_(self._pixel_deviation)
        observed = range(frames.shape[1] // SLICE_FRAMES)
        grid = (frames.shape[2] // PATCH_PIXELS, frames.shape[3] // PATCH_PIXELS)
        encoder, predictor = self.architecture.encoder, self.architecture.predictor
        rescale = self.settings.rescale_positions

        past = self._rotation(predictor, observed, grid, rescale == "both")
        times = [target_slice(len(observed), gap) for gap in gaps]
        futures = [
            self._rotation(predictor, range(t, t + 1), grid, rescale == "both") for t in times
        ]
        cos, sin = (
            torch.cat([context.expand(len(gaps), -1, -1, -1, -1), torch.cat(targets)], dim=1)
            for context, *targets in zip(past, *futures, strict=True)
        )
        with fastest_attention():
            rotation = self._rotation(encoder, observed, grid, rescale != "none")
            context = networks.encoder(pixels, rotation, self._run_block)
            predicted = networks.predictor(
                context, Rotation(cos, sin), self.settings.mask_token, self._run_block
            )
        return torch.cat([context[-1], predicted], dim=1)

    def _rotation(
        self, stack: Stack, times: range, grid: tuple[int, int], rescale: bool
    ) -> Rotation:
        newer, head_width = self.architecture.version_2_1, stack.width // stack.heads
        return slice_rotation(times, grid, head_width, newer, newer and rescale, self.device)


def target_slice(observed_slices: int, gap_seconds: float) -> int:
    """The time position at which the predictor aims."""
    return observed_slices + math.floor(gap_seconds * FPS / SLICE_FRAMES)


def _require_clips(frames: Tensor, gaps: list[float]) -> None:
    multiples = (1, SLICE_FRAMES, PATCH_PIXELS, PATCH_PIXELS)
    if (
        frames.dtype != torch.uint8
        or frames.shape[4:] != (3,)
        or any(size % step or not size for size, step in zip(frames.shape, multiples, strict=False))
    ):
        raise TapJepaError(
            "frames must be uint8 [B, T, H, W, 3], with T even and H and W multiples of 16, "
            f"not {frames.dtype} {list(frames.shape)}."
        )
    if len(gaps) != len(frames) or not all(0 <= gap < math.inf for gap in gaps):
        raise TapJepaError(f"gap_seconds must be {len(frames)} numbers from 0, not {gaps}.")


def load_backbone(
    checkpoint: str | Path,
    heads: int | None = None,
    predictor_heads: int | None = None,
    mask_token: int = 0,
    rescale_positions: Rescale = "both",
    precision: Precision = "auto",
    device: str | torch.device = "auto",
) -> Backbone:
    """Open a released name, a Hugging Face id, a folder or a `.pt` file."""
    settings = {
        "backbone.checkpoint": str(checkpoint),
        "backbone.heads": heads,
        "backbone.predictor_heads": predictor_heads,
        "backbone.mask_token": mask_token,
        "backbone.rescale_positions": rescale_positions,
        "backbone.precision": precision,
    }
    return Backbone.open(Recipe().updated(settings).backbone, device)
