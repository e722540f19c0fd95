"""The transformer block of the encoder, the predictor and the probes, with its attention."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TILE_QUERIES, TILE_SCORES = 512, 1 << 22
"""The most queries in a tile of attention, and about how many scores a tile holds."""


class Rotation(NamedTuple):
    """Rotary factors [B or 1, N, 1, 1, head width]. Channel c pairs with c + head width / 2."""

    cos: Tensor
    sin: Tensor

    def apply(self, x: Tensor) -> Tensor:
        """Queries and keys [B, N, 2, heads, head width], turned in fp32."""
        exact = x.float()
        turned = exact * self.cos
        half = x.shape[-1] // 2
        turned[..., :half].addcmul_(exact[..., half:], self.sin[..., :half])
        turned[..., half:].addcmul_(exact[..., :half], self.sin[..., half:])
        return turned.to(x.dtype)


class Projection(nn.Linear):
    """A linear layer that casts its input to the precision in which its weights are held."""

    def forward(self, x: Tensor) -> Tensor:
        """The product, in autocast's precision where that is on."""
        if not torch.is_autocast_enabled(x.device.type):
            x = x.to(self.weight.dtype)
        return F.linear(x, self.weight, self.bias)


class Mlp(nn.Module):
    """Two linear layers with an exact GELU between them."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = Projection(width, hidden)
        self.fc2 = Projection(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        """Tokens [..., D] give their updates [..., D]."""
        out: Tensor = self.fc2(F.gelu(self.fc1(x)))
        return out


class Attention(nn.Module):
    """Multi-head self-attention, with rotary positions where they are given."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = Projection(width, 3 * width)
        self.proj = Projection(width, width)

    def forward(self, x: Tensor, rotation: Rotation | None, first_query: int) -> Tensor:
        """Tokens [B, N, D] give the updates [B, N - first_query, D] from `first_query` on."""
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.unbind(2)
        if rotation is not None:
            q, k = rotation.apply(qkv[:, :, :2]).unbind(2)
        q = q[:, first_query:] if first_query else q
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        out: Tensor = self.proj(mixed.transpose(1, 2).flatten(2))
        return out


class Block(nn.Module):
    """A pre-norm transformer block: attention, then an MLP.

    The residual stream and the norms stay in fp32, whatever the precision of the products.
    """

    def __init__(self, width: int, hidden: int, heads: int, epsilon: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, epsilon)
        self.attn = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width, epsilon)
        self.mlp = Mlp(width, hidden)

    def forward(self, x: Tensor, rotation: Rotation | None = None, first_query: int = 0) -> Tensor:
        """Tokens [B, N, D] give the outputs [B, N - first_query, D] from `first_query` on."""
        update = self.attn(self.norm1(x), rotation, first_query)
        x = (x[:, first_query:] if first_query else x) + update
        out: Tensor = x + self.mlp(self.norm2(x))
        return out


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Scaled dot-product attention over [B, heads, N, head width], with any number of queries."""
    # Without AMX, torch's fused CPU kernel multiplies bf16 at the fp32 rate; `@` is 5 times as
    # fast.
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
        # These gradients are summed transposed, so that no large tile has to be transposed.
        d_k, d_v = torch.zeros(2, *k.mT.shape)
        for heads, rows, attention in _tiles(q, k):
            d_scores = (d_out[heads, rows] @ v[heads].mT).sub_(means[heads, rows]).mul_(attention)
            d_q[heads, rows] = d_scores @ k[heads]
            d_k[heads] += q[heads, rows].mT.contiguous() @ d_scores
            d_v[heads] += d_out[heads, rows].mT.contiguous() @ attention
        return d_q * scale, (d_k.mT * scale).to(k.dtype), d_v.mT.to(v.dtype)
