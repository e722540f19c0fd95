"""The frozen backbone: frames in, observed and predicted tokens out."""

import copy
import functools
import math
from collections.abc import Sequence, Set
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from tapjepa.core.errors import TapJepaError
from tapjepa.core.nn.block import Block, Rotation
from tapjepa.core.nn.devices import (
    DTYPES,
    choose_device,
    fastest_attention,
    has_bf16,
    maybe_compile,
)
from tapjepa.core.recipe import BackboneSettings, Precision, Products, Recipe, Rescale
from tapjepa.core.store.layout import PATCH_PIXELS, SLICE_FRAMES, Layout
from tapjepa.extract.backbone.architecture import Architecture, Stack
from tapjepa.extract.backbone.checkpoints import Checkpoint, open_checkpoint
from tapjepa.extract.backbone.cost import extraction_bytes
from tapjepa.extract.backbone.networks import (
    Networks,
    RunBlock,
    empty_networks,
    load_networks,
    slice_rotation,
    stream_networks,
)
from tapjepa.extract.backbone.precision import resolve_precision, resolve_products
from tapjepa.extract.video.augment import PIXEL_DEVIATION, PIXEL_MEAN

WEIGHTS_KEY = "the digest of backbone.checkpoint"
DEFAULT_FPS = 8


class Tokens(NamedTuple):
    """The tokens that one pass of the backbone gives, as fp32 [B, N, D]."""

    observed: dict[int, Tensor]
    """The encoder's tokens, by the number of blocks that they have passed."""
    predicted: Tensor
    """Without the predictor, N is 0."""

    def joined(self, blocks: int) -> Tensor:
        """The encoder's tokens of one depth, and then the predictor's."""
        return torch.cat([self.observed[blocks], self.predicted], dim=1)


class Backbone:
    """The frozen encoder and predictor on one device.

    The checkpoint is checked at once. The weights move to the device on first use.
    """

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
        self._require_mask_token()
        self.blocks = settings.blocks(self.architecture.encoder.depth)
        self.precision = resolve_precision(settings, device)
        self.products = resolve_products(settings, device)
        # A card without bf16 has no fused attention for it, and the scores alone would not fit.
        lacks_bf16 = device.type == "cuda" and not has_bf16(device)
        self.redo_precision: Literal["bf16", "fp32"] = "fp32" if lacks_bf16 else "bf16"
        self._loaded: dict[str, Networks] = {}
        self._slice_rotation = functools.lru_cache(maxsize=64)(slice_rotation)
        self._run_block = maybe_compile(Block.forward, device, compiled)
        self._pixel_mean, self._pixel_deviation = (
            255 * torch.tensor(values, device=device) for values in (PIXEL_MEAN, PIXEL_DEVIATION)
        )

    @classmethod
    def open(
        cls, settings: BackboneSettings, device: str | torch.device, compiled: bool | None = None
    ) -> Backbone:
        """The backbone that these settings name, downloaded if need be."""
        chosen = choose_device(device)
        return cls(open_checkpoint(settings.checkpoint), settings, chosen, compiled)

    def with_settings(
        self, *, mask_token: int | None = None, rescale_positions: Rescale | None = None
    ) -> Backbone:
        """A backbone with another mask token or position setting, and the same loaded weights."""
        changes = {"mask_token": mask_token, "rescale_positions": rescale_positions}
        given = {name: value for name, value in changes.items() if value is not None}
        other = copy.copy(self)
        other.settings = BackboneSettings.model_validate(self.settings.model_dump() | given)
        other._require_mask_token()
        return other

    def fingerprint(self) -> dict[str, Any]:
        """What the tokens depend on, beyond the settings as they were given."""
        return {
            WEIGHTS_KEY: self.checkpoint.digest(),
            "backbone.heads": self.architecture.encoder.heads,
            "backbone.predictor_heads": self.architecture.predictor.heads,
            "backbone.precision": self.precision,
            "backbone.products": self.products,
        }

    @property
    def networks(self) -> Networks:
        """The networks on the device, in the backbone's precision."""
        return self._networks_in(self.precision)

    def __call__(
        self, frames: Tensor | ArrayLike, gap_seconds: Tensor | ArrayLike, fps: float = DEFAULT_FPS
    ) -> tuple[Tensor, Tensor]:
        """The encoder's and the predictor's tokens, each fp32 [B, N, D].

        Frames are uint8 [B, T, H, W, 3] at `fps` frames a second, and gaps are [B].
        """
        pixels = frames if isinstance(frames, Tensor) else torch.from_numpy(np.array(frames))
        gaps = _as_written(gap_seconds)
        _require_clips(pixels, gaps, fps)
        tokens = self.launch(pixels, gaps, fps)
        for clip in torch.nonzero(~tokens.isfinite().flatten(1).all(1)).flatten().tolist():
            tokens[clip] = self.redo_overflow(pixels[clip], gaps[clip], fps)
        observed = math.prod(pixels.shape[1:4]) // (SLICE_FRAMES * PATCH_PIXELS**2)
        return tokens[:, :observed], tokens[:, observed:]

    def launch(self, frames: Tensor, gaps: Sequence[float], fps: float = DEFAULT_FPS) -> Tensor:
        """Queue a batch on the device, and return its encoder and predictor tokens [B, N, D].

        This does not wait for the device. In fp16 a clip may overflow, so the caller must check the
        tokens and call `redo_overflow`.
        """
        return self._tokens(self.networks, self._run_block, frames, gaps, fps).joined(self.blocks)

    def at_depths(self, frames: Tensor, gap_seconds: float, fps: float, depths: Set[int]) -> Tokens:
        """One clip's [T, H, W, 3] tokens after each of several numbers of blocks, in one pass.

        No depth may exceed the backbone's own.
        """
        clip = frames[None], [gap_seconds], fps, depths
        tokens = self._tokens(self.networks, self._run_block, *clip)
        if tokens.joined(self.blocks).isfinite().all():
            return tokens
        return self._redone(*clip)

    def redo_overflow(self, frames: Tensor, gap_seconds: float, fps: float = DEFAULT_FPS) -> Tensor:
        """The tokens [N, D], in `redo_precision`, of a clip [T, H, W, 3] that overflowed fp16."""
        return self._redone(frames[None], [gap_seconds], fps, frozenset()).joined(self.blocks)[0]

    def _redone(self, frames: Tensor, gaps: list[float], fps: float, depths: Set[int]) -> Tokens:
        if self.precision == "fp16":
            tokens = self._tokens(*self._redo_networks(frames[0]), frames, gaps, fps, depths)
            if tokens.joined(self.blocks).isfinite().all():
                return tokens
        raise TapJepaError(f"{self.checkpoint.path} gives non-finite tokens. Is it damaged?")

    def _require_mask_token(self) -> None:
        if self.settings.mask_token >= self.architecture.mask_tokens:
            raise TapJepaError(
                f"backbone.mask_token is {self.settings.mask_token}, but {self.checkpoint.path} "
                f"has {self.architecture.mask_tokens} mask tokens, counted from 0."
            )

    def _networks_in(self, precision: str) -> Networks:
        if precision not in self._loaded:
            self._loaded[precision] = load_networks(
                self.checkpoint,
                self.architecture,
                DTYPES[precision],
                self.device,
                encoder_blocks=None if self.settings.predictor else self.blocks,
                int8=self.products == "int8" and precision == self.precision,
            )
        return self._loaded[precision]

    def _redo_networks(self, frames: Tensor) -> tuple[Networks, RunBlock]:
        """Networks in `redo_precision`: a whole copy if it fits, or else a block at a time."""
        dtype = DTYPES[self.redo_precision]
        if self.device.type == "cuda":
            parameters = sum(tensor.numel() for tensor in self.checkpoint.tensors.values())
            grid, width = max(frames.shape[1:3]) // PATCH_PIXELS, self.architecture.encoder.width
            layout = Layout(len(frames), grid, width, 16, 0, "time", self.settings.predictor)
            one_clip = extraction_bytes(self.architecture, layout, self.blocks, 1)
            total = torch.cuda.get_device_properties(self.device).total_memory
            # The other half is left for batches of several clips, and for probes.
            if one_clip + parameters * dtype.itemsize > total / 2:
                return stream_networks(
                    self.checkpoint, self.architecture, dtype, self.device, self._run_block
                )
        return self._networks_in(self.redo_precision), self._run_block

    @torch.no_grad()
    def _tokens(
        self,
        networks: Networks,
        run: RunBlock,
        frames: Tensor,
        gaps: Sequence[float],
        fps: float,
        other_depths: Set[int] = frozenset(),
    ) -> Tokens:
        pixels = frames.to(self.device, non_blocking=True).float()
        pixels = pixels.sub_(self._pixel_mean).div_(self._pixel_deviation)
        slices = range(frames.shape[1] // SLICE_FRAMES)
        grid = (frames.shape[2] // PATCH_PIXELS, frames.shape[3] // PATCH_PIXELS)
        settings, depths = self.settings, {self.blocks, *other_depths}
        rescale = settings.rescale_positions != "none"
        rotation = self._rotation(self.architecture.encoder, slices, grid, rescale)
        with fastest_attention():
            if not settings.predictor:
                observed = networks.encoder(pixels, rotation, run, depths)
                return Tokens(observed, observed[self.blocks][:, :0])
            depths.update(networks.predictor.read_depths)
            observed = networks.encoder(pixels, rotation, run, depths)
            rotation = self._predictor_rotation(slices, grid, gaps, fps)
            return Tokens(
                observed, networks.predictor(observed, rotation, settings.mask_token, run)
            )

    def _predictor_rotation(
        self, slices: range, grid: tuple[int, int], gaps: Sequence[float], fps: float
    ) -> Rotation:
        """The rotary factors of the observed slices, and then of each clip's target slice."""
        predictor, rescale = self.architecture.predictor, self.settings.rescale_positions == "both"
        past = self._rotation(predictor, slices, grid, rescale)
        times = [target_slice(len(slices), gap, fps) for gap in gaps]
        futures = [self._rotation(predictor, range(t, t + 1), grid, rescale) for t in times]
        cos, sin = (
            torch.cat([context.expand(len(gaps), -1, -1, -1, -1), torch.cat(targets)], dim=1)
            for context, *targets in zip(past, *futures, strict=True)
        )
        return Rotation(cos, sin)

    def _rotation(
        self, stack: Stack, times: range, grid: tuple[int, int], rescale: bool
    ) -> Rotation:
        newer, head_width = self.architecture.version_2_1, stack.width // stack.heads
        return self._slice_rotation(times, grid, head_width, newer, newer and rescale, self.device)


def target_slice(observed_slices: int, gap_seconds: float, fps: float = DEFAULT_FPS) -> int:
    """The time position of the slice that the predictor is asked for."""
    # In floats, 4.6 s at 50 fps is just under 115 slices. The rounding is finer than a nanosecond.
    return observed_slices + math.floor(round(gap_seconds * fps / SLICE_FRAMES, 11))


def _as_written(gap_seconds: Tensor | ArrayLike) -> list[float]:
    """Each gap as the decimal that it prints as: widened from fp32, 1.4 would be 1.39999998."""
    values = gap_seconds.numpy(force=True) if isinstance(gap_seconds, Tensor) else gap_seconds
    return [float(str(gap)) for gap in np.ravel(values)]


def _require_clips(frames: Tensor, gaps: list[float], fps: float) -> None:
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
    if not 0 < fps < math.inf:
        raise TapJepaError(f"fps must be a positive number, not {fps}.")


def load_backbone(
    checkpoint: str | Path,
    heads: int | None = None,
    predictor_heads: int | None = None,
    mask_token: int = 0,
    rescale_positions: Rescale = "both",
    precision: Precision = "auto",
    device: str | torch.device = "auto",
    depth: float = 1.0,
    predictor: bool = True,
    products: Products = "float",
) -> Backbone:
    """The backbone of a released name, a Hugging Face id, a folder or a `.pt` file."""
    settings = {
        "backbone.checkpoint": str(checkpoint),
        "backbone.heads": heads,
        "backbone.predictor_heads": predictor_heads,
        "backbone.mask_token": mask_token,
        "backbone.rescale_positions": rescale_positions,
        "backbone.precision": precision,
        "backbone.depth": depth,
        "backbone.predictor": predictor,
        "backbone.products": products,
    }
    return Backbone.open(Recipe().updated(settings).backbone, device)
