"""The attentive probe (paper, section 2.3)."""

import math
from pathlib import Path

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tapjepa.core.data.classes import Classes
from tapjepa.core.errors import StoreError, TapJepaError
from tapjepa.core.nn.block import Block, Mlp
from tapjepa.core.recipe import FIELDS, ProbeSettings
from tapjepa.core.scoring.objectives import logit_of
from tapjepa.core.system.files import write_bytes

EPSILON = 1e-5
MLP_RATIO = 4
INITIAL_DEVIATION = 0.02


class QueryBlock(nn.Module):
    """Cross-attention from one learned query for each field to a clip's tokens."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.queries = nn.Parameter(torch.zeros(len(FIELDS), width))
        self.norm1 = nn.LayerNorm(width, EPSILON)
        self.q = nn.Linear(width, width)
        self.kv = nn.Linear(width, 2 * width)
        self.norm2 = nn.LayerNorm(width, EPSILON)
        self.mlp = Mlp(width, MLP_RATIO * width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Tokens [B, N, D] give [B, 3, D].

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


class Probe(nn.Module):
    def __init__(self, settings: ProbeSettings, token_width: int, sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.width = width = settings.width or token_width
        if width % settings.heads:
            raise TapJepaError(
                f"probe.heads is {settings.heads}; it must divide the width, {width}."
            )
        self.narrow = nn.Linear(token_width, width) if width != token_width else nn.Identity()
        self.blocks = nn.ModuleList(
            Block(width, MLP_RATIO * width, settings.heads, EPSILON)
            for _ in range(settings.blocks - 1)
        )
        self.query_block = QueryBlock(width, settings.heads)
        self.classifiers = nn.ModuleList(nn.Linear(width, size) for size in sizes)

    def forward(self, tokens: Tensor, recompute: bool = False) -> Tensor:
        """Tokens [B, N, D] give fp32 logits [B, verbs + nouns + actions]."""
        x = self.narrow(tokens).float()
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if recompute else block(x)
        fields = zip(self.classifiers, self.query_block(x).unbind(1), strict=True)
        return torch.cat([classify(summary) for classify, summary in fields], dim=1).float()

    @torch.no_grad()
    def initialise(self, generator: torch.Generator, classes: Classes) -> None:
        """As Meta does, except that each class starts at its prior rather than at one half."""
        for name, parameter in self.named_parameters():
            if parameter.ndim > 1:
                # Meta truncates at 100 deviations, which no draw reaches.
                parameter.normal_(0, INITIAL_DEVIATION, generator=generator)
            else:
                parameter.fill_(name.endswith("weight"))
        for number, block in enumerate(self.blocks, start=1):
            for output in ("attn.proj.weight", "mlp.fc2.weight"):
                block.get_parameter(output).div_(math.sqrt(2 * number))
        self.query_block.mlp.fc2.weight.div_(math.sqrt(2 * (len(self.blocks) + 1)))
        for field, classifier in zip(FIELDS, self.classifiers, strict=True):
            classifier.get_parameter("bias").copy_(torch.from_numpy(logit_of(classes.prior(field))))


def blank_probe(
    settings: ProbeSettings, token_width: int, classes: Classes, device: torch.device | str
) -> Probe:
    """A probe whose weights are yet to be initialised or loaded."""
    with torch.device("meta"):
        probe = Probe(settings, token_width, classes.sizes)
    return probe.to_empty(device=device)


def save_probe(probe: Probe, path: Path) -> None:
    halves = {name: tensor.to("cpu", torch.float16) for name, tensor in probe.state_dict().items()}
    write_bytes(path, safetensors.torch.save(halves))


def load_probe(probe: Probe, path: Path) -> Probe:
    try:
        probe.load_state_dict(safetensors.torch.load_file(path))
    except (FileNotFoundError, safetensors.SafetensorError, RuntimeError):
        raise StoreError(
            f"{path} is missing or damaged. A run keeps only the probes of its fused epochs."
        ) from None
    return probe
