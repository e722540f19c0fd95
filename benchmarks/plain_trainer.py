"""The baseline: a plain eager trainer, as Meta's is described.

Replicas run in a loop under autocast. The cross-attention projects every token to keys and values.
Meta checkpoints every self-attention block, which saves memory and costs a second forward pass.
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from tapjepa.core.nn.block import Block
from tapjepa.probe.models.attentive import AttentiveProbe


def plain_block(block: Block, x: Tensor) -> Tensor:
    qkv = block.attn.qkv(block.norm1(x)).unflatten(-1, (3, block.attn.heads, -1))
    mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4))
    x = x + block.attn.proj(mixed.transpose(1, 2).flatten(2))
    return x + block.mlp(block.norm2(x))


def plain_logits(probe: AttentiveProbe, tokens: Tensor, checkpoints: bool) -> list[Tensor]:
    for block in probe.blocks:
        run = partial(checkpoint, plain_block, use_reentrant=False) if checkpoints else plain_block
        tokens = run(block, tokens)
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


def plain_gradients(
    probe: AttentiveProbe, tokens: Tensor, labels: Tensor, checkpoints: bool, autocast: Callable
) -> None:
    with autocast():
        loss = sum(
            plain_loss(logits, labels) for logits in plain_logits(probe, tokens, checkpoints)
        )
    loss.backward()


def plain_update(probe: AttentiveProbe, optimiser: torch.optim.Optimizer) -> None:
    nn.utils.clip_grad_norm_(probe.parameters(), 1.0)
    optimiser.step()
