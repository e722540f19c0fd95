"""Pooling and quantising tokens, and the way back. All of it runs on the tokens' device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tapjepa.core.store.layout import Layout

_TORCH_TYPES = {"f4": torch.float32, "i2": torch.int16, "i1": torch.int8, "u1": torch.uint8}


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
    """Tokens [B, N, D] give the leading bytes [B, bytes] of their records.

    Each channel is standardised over the clip, for the encoder and the predictor apart. Then
    each token gets one scale.
    """
    parts = tokens.tensor_split([layout.encoder_tokens], dim=1)
    means = [part.mean(1, keepdim=True) for part in parts]
    centred = [part - mean for part, mean in zip(parts, means, strict=True)]
    deviations = [part.square().mean(1, keepdim=True).sqrt().clamp(min=1e-6) for part in centred]
    standard = torch.cat([part / dev for part, dev in zip(centred, deviations, strict=True)], dim=1)
    scale = standard.abs().amax(-1, keepdim=True).clamp(min=1e-6) / (2 ** (layout.bits - 1) - 1)
    codes = standard.div_(scale).round_().to(torch.int16 if layout.bits == 16 else torch.int8)
    if layout.bits == 4:
        low, high = (codes + 8).to(torch.uint8).chunk(2, dim=-1)
        codes = low | high << 4
    fields = (*means, *deviations, scale, codes)
    return torch.cat([field.flatten(1).view(torch.uint8) for field in fields], dim=1)


def decode(records: Tensor, layout: Layout, out: Tensor | None = None) -> Tensor:
    """Records as bytes [B, at least their length] give fp32 tokens [B, N, D]."""
    mean, deviation, scale, codes = (
        _field(records, layout, name) for name in ("mean", "deviation", "scale", "codes")
    )
    if layout.bits == 4:
        codes = torch.cat([codes & 15, codes >> 4], dim=-1).to(torch.int8) - 8
    tokens = (codes.float() if out is None else out.copy_(codes)).mul_(scale[..., None])
    for index, part in enumerate(tokens.tensor_split([layout.encoder_tokens], dim=1)):
        torch.addcmul(mean[:, index, None], part, deviation[:, index, None], out=part)
    return tokens


def _field(records: Tensor, layout: Layout, name: str) -> Tensor:
    assert layout.dtype.fields is not None
    dtype, offset, *_ = layout.dtype.fields[name]
    raw = records[:, offset : offset + dtype.itemsize]
    return raw.view(_TORCH_TYPES[dtype.base.str[1:]]).view(len(raw), *dtype.shape)
