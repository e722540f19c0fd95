"""The pre-norm transformer block of the encoder, the predictor and the probes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tapjepa.core.nn.attention import attend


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
        """Tokens [B, N, D] give the updates [B, N - first_query, D] of the last ones."""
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
        """Tokens [B, N, D] give the outputs [B, N - first_query, D] of the last ones."""
        update = self.attn(self.norm1(x), rotation, first_query)
        x = (x[:, first_query:] if first_query else x) + update
        out: Tensor = x + self.mlp(self.norm2(x))
        return out
