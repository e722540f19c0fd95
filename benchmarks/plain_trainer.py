"""The baseline: a plain eager trainer, as Meta's is described.

Replicas run in a loop under autocast. Every self-attention block is checkpointed, and the
cross-attention projects every token to keys and values.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tapjepa.core.nn.block import Block
from tapjepa.probe.model import Probe


def plain_block(block: Block, x: Tensor) -> Tensor:
    qkv = block.attn.qkv(block.norm1(x)).unflatten(-1, (3, block.attn.heads, -1))
    mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
    x = x + block.attn.proj(mixed.transpose(1, 2).flatten(2))
    return x + block.mlp(block.norm2(x))


def plain_logits(probe: Probe, tokens: Tensor) -> list[Tensor]:
    for block in probe.blocks:
        tokens = checkpoint(plain_block, block, tokens, use_reentrant=False)
    last = probe.query_block
    queries = last.queries.expand(len(tokens), -1, -1)
    q = last.q(queries).unflatten(-1, (last.heads, -1)).transpose(1, 2)
    k, v = last.kv(last.norm1(tokens)).unflatten(-1, (2, last.heads, -1)).permute(2, 0, 3, 1, 4)
    x = queries + F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
    x = x + last.mlp(last.norm2(x))
    return [classify(x[:, field]) for field, classify in enumerate(probe.classifiers)]


def plain_loss(logits: Tensor, labels: Tensor) -> Tensor:
    true, p = F.one_hot(labels, logits.shape[1]).float(), logits.float().sigmoid()
    entropy = F.binary_cross_entropy_with_logits(logits.float(), true, reduction="none")
    wrong = true * (1 - p) + (1 - true) * p
    return ((0.25 * true + 0.75 * (1 - true)) * wrong**2 * entropy).sum()


def plain_gradients(probe: Probe, tokens: Tensor, labels: Tensor) -> None:
    with torch.autocast(tokens.device.type, torch.bfloat16):
        loss = sum(plain_loss(logits, labels) for logits in plain_logits(probe, tokens))
    loss.backward()


def plain_update(probe: Probe, optimiser: torch.optim.Optimizer) -> None:
    nn.utils.clip_grad_norm_(probe.parameters(), 1.0)
    optimiser.step()
