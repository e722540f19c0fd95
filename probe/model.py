"""The attentive probe (paper, section 2.3)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tapjepa.core.nn.block import Block, Mlp
from tapjepa.core.recipe import ProbeSettings
from tapjepa.probe.cost import MLP_RATIO, probe_width

EPSILON = 1e-5
INITIAL_DEVIATION = 0.02


class QueryBlock(nn.Module):
    """Cross-attention from one learned query for each field to a clip's tokens."""

    def __init__(self, width: int, heads: int, fields: int) -> None:
        super().__init__()
        self.heads = heads
        self.queries = nn.Parameter(torch.zeros(fields, width))
        self.norm1 = nn.LayerNorm(width, EPSILON)
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.norm2 = nn.LayerNorm(width, EPSILON)
        self.mlp = Mlp(width, MLP_RATIO * width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Tokens [B, N, D] give [B, fields, D].

        The queries do not depend on the clip. So the keys' projection and `norm1`'s gain are
        folded into them, and the values' projection follows the weighted sum. The keys' biases
        shift all of a query's scores alike, which softmax ignores.
        """
        width = tokens.shape[-1]
        to_keys, to_values = self.kv.weight.view(2, self.heads, -1, width)
        queries = self.q(self.queries).unflatten(-1, (self.heads, -1))
        folded = torch.einsum("qhc,hcd->qhd", queries, to_keys).flatten(0, 1)
        folded = folded * self.norm1.weight * queries.shape[-1] ** -0.5

        standard = F.layer_norm(tokens, (width,), eps=EPSILON).to(queries.dtype)
        attention = F.linear(standard, folded).mT.softmax(-1, dtype=torch.float32)
        pooled = (attention @ standard) * self.norm1.weight + self.norm1.bias
        values = torch.einsum("bqhd,hcd->bqhc", pooled.unflatten(1, (-1, self.heads)), to_values)

        x = self.queries + self.kv.bias[width:] + values.flatten(2)
        out: Tensor = x + self.mlp(self.norm2(x))
        return out


class AttentiveProbe(nn.Module):
    """Self-attention over a clip's tokens, then one query and one classifier for each field."""

    def __init__(self, settings: ProbeSettings, token_width: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes, width = list(sizes), probe_width(settings, token_width)
        self.narrow = nn.Linear(token_width, width) if width != token_width else nn.Identity()
        self.blocks = nn.ModuleList(
            Block(width, MLP_RATIO * width, settings.heads, EPSILON)
            for _ in range(settings.blocks - 1)
        )
        self.query_block = QueryBlock(width, settings.heads, len(sizes))
        self.classifiers = nn.ModuleList(nn.Linear(width, size) for size in sizes)

    def forward(self, tokens: Tensor, recompute: bool = False) -> Tensor:
        """Tokens [B, N, D] give fp32 logits [B, sum(sizes)]."""
        x = self.narrow(tokens).float()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
        fields = zip(self.classifiers, self.query_block(x).unbind(1), strict=True)
        return torch.cat([classify(summary) for classify, summary in fields], dim=1).float()

    @torch.no_grad()
    def initialise(self, generator: torch.Generator, first_bias: Tensor) -> None:
        """As Meta does, except that the classifiers start at the biases [class] that are given."""
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                # Meta truncates at 100 deviations, which no draw reaches.
                parameter.normal_(0, INITIAL_DEVIATION, generator=generator)
            else:
                is_norm_gain = name.endswith("weight")
                parameter.fill_(1.0 if is_norm_gain else 0.0)
        for number, block in enumerate(self.blocks, start=1):
            for output in ("attn.proj.weight", "mlp.fc2.weight"):
                block.get_parameter(output).div_(math.sqrt(2 * number))
        self.query_block.mlp.fc2.weight.div_(math.sqrt(2 * (len(self.blocks) + 1)))
        for classifier, bias in zip(self.classifiers, first_bias.split(self.sizes), strict=True):
            classifier.get_parameter("bias").copy_(bias)
