"""Scaled attention, by the fastest means that a device has."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

TILE_QUERIES, TILE_SCORES = 512, 1 << 22


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Scaled dot-product attention over [B, heads, N, head width], with any number of queries."""
    # Without AMX, torch's fused CPU kernel multiplies bf16 at the fp32 rate; `@` is 5 times that.
    if (
        q.device.type == "cpu"
        and q.dtype == torch.bfloat16
        and not torch.compiler.is_compiling()
        and not torch.cpu.get_capabilities().get("amx_bf16")
    ):
        heads = (x.flatten(0, 1).contiguous() for x in (q, k, v))
        out: Tensor = _TiledAttention.apply(*heads)  # type: ignore[no-untyped-call, unused-ignore]
        return out.view(q.shape)
    return F.scaled_dot_product_attention(q, k, v)


def _tiles(q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Heads, queries and their attention, in tiles small enough for the processor's cache."""
    queries = min(q.shape[1], TILE_QUERIES)
    count = max(2, TILE_SCORES // (queries * k.shape[1]))
    nothing, scale = q.new_zeros(()), q.shape[-1] ** -0.5
    for head in range(0, len(q), count):
        for start in range(0, q.shape[1], queries):
            heads, rows = slice(head, head + count), slice(start, start + queries)
            scores = torch.baddbmm(nothing, q[heads, rows], k[heads].mT, beta=0, alpha=scale)
            yield heads, rows, scores.softmax(-1)


class _TiledAttention(torch.autograd.Function):
    """Plain products over [heads, N, head width]. The backward pass computes each tile again."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = torch.empty_like(q)
        for heads, rows, attention in _tiles(q, k):
            out[heads, rows] = attention @ v[heads]
        ctx.save_for_backward(q, k, v, out)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v, out = ctx.saved_tensors
        d_out, scale = d_out.contiguous(), q.shape[-1] ** -0.5
        # Softmax takes from each score's gradient the attention-weighted mean of them all.
        means = (d_out.float() * out).sum(-1, keepdim=True).to(q.dtype)
        d_q = torch.empty_like(q)
        # Summed transposed, so that no large tile has to be.
        d_k, d_v = torch.zeros(2, *k.mT.shape)
        for heads, rows, attention in _tiles(q, k):
            d_scores = (d_out[heads, rows] @ v[heads].mT).sub_(means[heads, rows]).mul_(attention)
            d_q[heads, rows] = d_scores @ k[heads]
            d_k[heads] += q[heads, rows].mT.contiguous() @ d_scores
            d_v[heads] += d_out[heads, rows].mT.contiguous() @ attention
        return d_q * scale, (d_k.mT * scale).to(k.dtype), d_v.mT.to(v.dtype)
