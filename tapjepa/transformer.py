"""The pre-norm transformer block of the encoder, the predictor and the probes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

TILE_SCORES = 1 << 22


class Rotation(NamedTuple):
    """Rotary factors [B or 1, N, 1, 1, head width]. Channel c pairs with c + head width / 2."""

    cos: Tensor
    sin: Tensor

    def apply(self, x: Tensor) -> Tensor:
        first, second = x.chunk(2, dim=-1)
        return torch.addcmul(x * self.cos, torch.cat([second, first], dim=-1), self.sin).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Scaled attention over [B, heads, N, head width]."""
    if _tiles_are_faster(q):
        return _attend_in_tiles(q, k, v)
    return F.scaled_dot_product_attention(q, k, v)


def _tiles_are_faster(q: Tensor) -> bool:
    # Without AMX, torch's fused CPU kernel multiplies bf16 at the fp32 rate; `@` is 5 times that.
    return (
        q.device.type == "cpu"
        and q.dtype == torch.bfloat16
        and not q.requires_grad
        and not torch.compiler.is_compiling()
        and not torch.cpu.get_capabilities().get("amx_bf16")
    )


def _attend_in_tiles(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Attention as plain products, over tiles whose scores stay in the processor's cache."""
    shape = q.shape
    q, k, v = (x.flatten(0, 1).contiguous() for x in (q, k, v))
    out = torch.empty_like(q)
    queries = min(q.shape[1], 512)
    heads = max(2, TILE_SCORES // (queries * k.shape[1]))
    nothing, scale = q.new_zeros(()), shape[-1] ** -0.5
    for head in range(0, len(q), heads):
        some = slice(head, head + heads)
        for start in range(0, q.shape[1], queries):
            rows = slice(start, start + queries)
            scores = torch.baddbmm(nothing, q[some, rows], k[some].mT, beta=0, alpha=scale)
            out[some, rows] = scores.softmax(-1) @ v[some]
    return out.view(shape)


class Projection(nn.Linear):
    """A linear layer that casts its input to the precision in which its weights are held."""

    def forward(self, x: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(x.device.type):
            x = x.to(self.weight.dtype)
        return F.linear(x, self.weight, self.bias)


class Mlp(nn.Module):
    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.fc1 = Projection(width, hidden)
        self.fc2 = Projection(hidden, width)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.fc2(F.gelu(self.fc1(x)))
        return out


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = Projection(width, 3 * width)
        self.proj = Projection(width, width)

    def forward(self, x: Tensor, rotation: Rotation | None, first_query: int) -> Tensor:
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1))
        q, k, v = qkv.unbind(2)
        if rotation is not None:
            q, k = rotation.apply(qkv[:, :, :2]).unbind(2)
        q = q[:, first_query:] if first_query else q
        mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2))
        out: Tensor = self.proj(mixed.transpose(1, 2).flatten(2))
        return out


class Block(nn.Module):
    """The residual stream and the norms stay in fp32, whatever the precision of the products."""

    def __init__(self, width: int, hidden: int, heads: int, epsilon: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width, epsilon)
        self.attn = Attention(width, heads)
        self.norm2 = nn.LayerNorm(width, epsilon)
        self.mlp = Mlp(width, hidden)

    def forward(self, x: Tensor, rotation: Rotation | None = None, first_query: int = 0) -> Tensor:
        """Tokens [B, N, D] give the outputs [B, N - first_query, D] of the last ones."""
        update = self.attn(self.norm1(x), rotation, first_query)
        x = (x[:, first_query:] if first_query else x) + update
        out: Tensor = x + self.mlp(self.norm2(x))
        return out
