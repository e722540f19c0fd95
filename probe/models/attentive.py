"""The attentive probe (paper, section 2.3)."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tapjepa.core.nn.block import Block, Mlp
from tapjepa.core.recipe import ProbeSettings
from tapjepa.probe.models.shape import MLP_RATIO, probe_width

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

    def folded_queries(self) -> Tensor:
        """The queries [fields x heads, D], to be multiplied with normalised tokens.

        The queries do not depend on the clip, so the keys' projection and `norm1`'s gain are
        folded into them. The keys' biases shift all of a query's scores alike, which softmax
        ignores.
        """
        to_keys = self.kv.weight.view(2, self.heads, -1, self.kv.in_features)[0]
        queries = self.q(self.queries).unflatten(-1, (self.heads, -1))
        folded = torch.einsum("qhc,hcd->qhd", queries, to_keys).flatten(0, 1)
        scaled: Tensor = folded * self.norm1.weight * queries.shape[-1] ** -0.5
        return scaled

    def summarise(self, means: Tensor) -> Tensor:
        """Each query's mean of the tokens [B, fields x heads, D] gives [B, fields, D].

        The values' projection is linear, so it can follow the weighted sum.
        """
        width = self.kv.in_features
        to_values = self.kv.weight.view(2, self.heads, -1, width)[1]
        pooled = (means * self.norm1.weight + self.norm1.bias).unflatten(1, (-1, self.heads))
        values = torch.einsum("bqhd,hcd->bqhc", pooled, to_values)
        x = self.queries + self.kv.bias[width:] + values.flatten(2)
        out: Tensor = x + self.mlp(self.norm2(x))
        return out


def weighted_means(tokens: Tensor, queries: Tensor) -> Tensor:
    """Normalise tokens [B, N, D], and average them by each query's [Q, D] attention: [B, Q, D].

    The queries are the only weights that are used, so they may come from several probes.
    """
    standard = F.layer_norm(tokens, tokens.shape[-1:], eps=EPSILON)
    if torch.is_autocast_enabled(tokens.device.type):
        standard = standard.to(torch.get_autocast_dtype(tokens.device.type))
    return F.linear(standard, queries).mT.softmax(-1, dtype=torch.float32) @ standard


class AttentiveProbe(nn.Module):
    """Self-attention over a clip's tokens, then one query and one classifier for each field."""

    def __init__(self, settings: ProbeSettings, token_width: int, sizes: Sequence[int]) -> None:
        super().__init__()
        self.sizes, width = list(sizes), probe_width(settings, token_width)
        self.dropout = settings.dropout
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
        return self.from_means(weighted_means(x, self.folded_queries()))

    def folded_queries(self) -> Tensor:
        """The folded queries of the last block."""
        return self.query_block.folded_queries()

    def from_means(self, means: Tensor) -> Tensor:
        """Each query's mean of the last block's input gives fp32 logits [B, sum(sizes)]."""
        summaries = F.dropout(self.query_block.summarise(means), self.dropout, self.training)
        fields = zip(self.classifiers, summaries.unbind(1), strict=True)
        return torch.cat([layer(summary) for layer, summary in fields], dim=1).float()

    @torch.no_grad()
    def initialise(self, generator: torch.Generator, first_bias: Tensor) -> None:
        """Initialise as Meta does, except that the classifiers start at `first_bias` [class]."""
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
