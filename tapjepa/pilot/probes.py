"""Small probes, cross-validated over videos. All the folds and seeds train as one model."""

import hashlib
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tapjepa.core.arrays import Doubles, Ints
from tapjepa.core.data.annotations import Actions
from tapjepa.pilot.tokens import Narrowed
from tapjepa.probe.training.schedule import rate_factor

FOLDS, SEEDS, QUERIES = 8, 3, 8
EPOCHS, FEWEST_STEPS, BATCH_CLIPS = 20, 300, 32
RATE, WEIGHT_DECAY, WARMUP, DROPOUT = 5e-3, 0.5, 0.05, 0.3
TEMPERATURES = 2 ** np.arange(-0.5, 2.1, 0.25)
"""An arm's log-loss is taken at its best temperature, so that overconfidence does not count."""


class Outcomes(NamedTuple):
    """How probes that never saw an action's video did on it, as means over seeds and fields."""

    top1: Doubles
    log_loss: Doubles


class SmallProbes(nn.Module):
    """Independent probes, each of attention queries, dropout and a linear layer."""

    def __init__(self, count: int, width: int, classes: int, generator: torch.Generator) -> None:
        super().__init__()
        self.count = count
        self.queries = nn.Parameter(torch.randn(count * QUERIES, width, generator=generator) / 4)
        self.weight = nn.Parameter(torch.zeros(count, QUERIES * width, classes))
        self.bias = nn.Parameter(torch.zeros(count, 1, classes))

    def forward(self, tokens: Tensor) -> Tensor:
        """Tokens [B, N, D] give logits [probe, B, class]."""
        scores = self.queries @ tokens.mT * tokens.shape[-1] ** -0.25
        pooled = (scores.softmax(-1) @ tokens).view(len(tokens), self.count, -1).transpose(0, 1)
        return self.bias + F.dropout(pooled, DROPOUT, self.training) @ self.weight


class CrossValidation:
    """The folds and labels of some actions. Every arm gets the same first weights and batches."""

    def __init__(self, actions: Actions, device: torch.device) -> None:
        self.device, self.folds = device, _video_folds(actions.video_ids)
        self.fold_count = int(self.folds.max()) + 1
        fields = [np.unique(some, return_inverse=True)[1] for some in actions.annotated.values()]
        self.labels, self.sizes = np.stack(fields), [int(some.max()) + 1 for some in fields]

    def by_frequency(self) -> Outcomes:
        """The outcomes of answering with the whole sample's frequencies.

        The other folds' frequencies would do worse than chance where classes are even.
        """
        counts = [np.bincount(labels) for labels in self.labels]
        fields = list(zip(self.labels, counts, strict=True))
        hits = [labels == own.argmax() for labels, own in fields]
        losses = [-np.log(own[labels] / len(labels)) for labels, own in fields]
        return Outcomes(np.mean(hits, axis=0), np.mean(losses, axis=0))

    def outcomes(self, tokens: Narrowed, rows: Ints) -> Outcomes:
        """Train and score on one arm. `rows` are the actions' places among its tokens."""
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            torch.manual_seed(0)
            probes = self._trained(tokens, rows).eval()
        found = np.zeros((len(TEMPERATURES), 2, len(rows)))
        for batch in np.array_split(np.arange(len(rows)), math.ceil(len(rows) / BATCH_CLIPS)):
            logits = probes(self._upload(tokens[rows[batch]]).float()).detach()
            is_held_out = self._held_out(batch)
            for own, temperature in zip(found, TEMPERATURES, strict=True):
                judged = torch.stack(self._judged(logits / temperature, batch))
                own[:, batch] = ((judged * is_held_out).sum(1) / SEEDS).cpu().numpy()
        return Outcomes(*found[found[:, 1].sum(axis=1).argmin()])

    def _trained(self, tokens: Narrowed, rows: Ints) -> SmallProbes:
        count, generator = SEEDS * self.fold_count, torch.Generator().manual_seed(0)
        probes = SmallProbes(count, tokens.shape[-1], sum(self.sizes), generator).to(self.device)
        optimiser = torch.optim.AdamW(probes.parameters(), weight_decay=WEIGHT_DECAY, fused=True)
        rng, batches = np.random.default_rng(0), list[Ints]()
        each_epoch = math.ceil(len(rows) / BATCH_CLIPS)
        while len(batches) < max(EPOCHS * each_epoch, FEWEST_STEPS):
            batches += np.array_split(rng.permutation(len(rows)), each_epoch)
        for step, batch in enumerate(batches):
            _, losses = self._judged(probes(self._upload(tokens[rows[batch]]).float()), batch)
            optimiser.zero_grad()
            (losses * ~self._held_out(batch)).mean(1).sum().backward()
            optimiser.param_groups[0]["lr"] = RATE * rate_factor(step, len(batches), WARMUP)
            optimiser.step()
        return probes

    def _judged(self, logits: Tensor, batch: Ints) -> tuple[Tensor, Tensor]:
        """The hits and the losses [probe, B], as means over the fields."""
        hits, losses = [], []
        for own, labels in zip(logits.split(self.sizes, -1), self.labels[:, batch], strict=True):
            true = self._upload(labels).expand(len(own), -1)
            hits.append((own.argmax(-1) == true).float())
            losses.append(F.cross_entropy(own.mT, true, reduction="none"))
        return torch.stack(hits).mean(0), torch.stack(losses).mean(0)

    def _held_out(self, batch: Ints) -> Tensor:
        """[probe, B]: whether each action is in the fold that a probe leaves out."""
        probe_folds = np.tile(np.arange(self.fold_count), SEEDS)
        return self._upload(probe_folds[:, None] == self.folds[batch])

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array)).to(self.device)


def _video_folds(video_ids: Sequence[str]) -> Ints:
    """The fold of each action. Whole videos are dealt out in an order that ignores the labels."""
    videos = sorted(set(video_ids), key=lambda video: hashlib.sha256(video.encode()).digest())
    folds = {video: place % FOLDS for place, video in enumerate(videos)}
    return np.array([folds[video] for video in video_ids])
