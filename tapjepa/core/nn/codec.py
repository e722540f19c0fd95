"""Pooling and quantising tokens, and the way back. All of it runs on the tokens' device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tapjepa.core.store.layout import Layout

_TORCH_TYPES = {"f4": torch.float32, "i2": torch.int16, "i1": torch.int8, "u1": torch.uint8}
PACKED_ZERO = {4: 8.0, 2: 1.5, 1: 0.5}
"""The code that stands for zero, for each number of bits that is packed into bytes."""


def pool(tokens: Tensor, layout: Layout) -> Tensor:
    """All of a clip's tokens [B, N, D], encoder's then predictor's, give [B, layout.tokens, D]."""
    if tokens.shape[1] == layout.tokens:
        return tokens
    slices = tokens.unflatten(1, (-1, layout.grid, layout.grid))
    spans = slices.split([group.slices for group in layout.groups], dim=1)
    grids = [
        F.adaptive_avg_pool2d(span.mean(1).permute(0, 3, 1, 2), group.side)
        for span, group in zip(spans, layout.groups, strict=True)
    ]
    return torch.cat([grid.permute(0, 2, 3, 1).flatten(1, 2) for grid in grids], dim=1)


def encode(tokens: Tensor, layout: Layout) -> Tensor:
    """The backbone's tokens [B, N, D] give the leading bytes [B, bytes] of their records.

    They are pooled if the layout says so. Each channel is standardised over the clip, separately
    for the encoder and the predictor. Then each token gets one scale.
    """
    parts = pool(tokens, layout).split(layout.parts, dim=1)
    means = [part.mean(1, keepdim=True) for part in parts]
    centred = [part - mean for part, mean in zip(parts, means, strict=True)]
    deviations = [part.square().mean(1, keepdim=True).sqrt().clamp(min=1e-6) for part in centred]
    standard = torch.cat([part / dev for part, dev in zip(centred, deviations, strict=True)], dim=1)
    quantise = _coarse_levels if layout.bits <= 2 else _fine_levels
    levels, scale = quantise(standard, layout.bits)
    fields = (*means, *deviations, scale, _codes(levels, layout.bits))
    return torch.cat([field.flatten(1).view(torch.uint8) for field in fields], dim=1)


def decode(records: Tensor, layout: Layout, out: Tensor | None = None) -> Tensor:
    """Records as bytes [B, at least their length] give fp32 tokens [B, N, D]."""
    mean, deviation, scale, codes = (
        _field(records, layout, name) for name in ("mean", "deviation", "scale", "codes")
    )
    if is_packed := layout.bits in PACKED_ZERO:
        codes = (codes[..., None, :] >> _shifts(layout.bits, codes.device)).flatten(-2)
        codes &= 2**layout.bits - 1
    tokens = codes.float() if out is None else out.copy_(codes)
    if is_packed:
        tokens.sub_(PACKED_ZERO[layout.bits])
    tokens.mul_(scale[..., None])
    for index, part in enumerate(tokens.split(layout.parts, dim=1)):
        torch.addcmul(mean[:, index, None], part, deviation[:, index, None], out=part)
    return tokens


def _fine_levels(standard: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Whole numbers that reach each token's largest value, and the scales."""
    scale = standard.abs().amax(-1, keepdim=True).clamp(min=1e-6) / (2 ** (bits - 1) - 1)
    return standard.div_(scale).round_(), scale


def _coarse_levels(standard: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """Two or four even levels around zero, and the scales.

    Four levels suit a bell curve best when they are one deviation apart. The scale leaves a
    token's product with its true self unchanged, so attention's scores do not shrink.
    """
    power, top = standard.square().mean(-1, keepdim=True), PACKED_ZERO[bits]
    levels = (standard / power.sqrt().clamp(min=1e-6)).floor_().add_(0.5).clamp_(-top, top)
    return levels, power / (standard * levels).mean(-1, keepdim=True).clamp(min=1e-6)


def _codes(levels: Tensor, bits: int) -> Tensor:
    """Below 8 bits, the lowest bits of the bytes hold the first stretch of channels, and so on."""
    if bits not in PACKED_ZERO:
        return levels.to(torch.int16 if bits == 16 else torch.int8)
    stretches = levels.add_(PACKED_ZERO[bits]).to(torch.uint8).unflatten(-1, (8 // bits, -1))
    return torch.sum(stretches << _shifts(bits, levels.device), dim=-2, dtype=torch.uint8)


def _shifts(bits: int, device: torch.device) -> Tensor:
    return torch.arange(0, 8, bits, dtype=torch.uint8, device=device)[:, None]


def _field(records: Tensor, layout: Layout, name: str) -> Tensor:
    assert layout.dtype.fields is not None
    dtype, offset, *_ = layout.dtype.fields[name]
    raw = records[:, offset : offset + dtype.itemsize]
    return raw.view(_TORCH_TYPES[dtype.base.str[1:]]).view(len(raw), *dtype.shape)
