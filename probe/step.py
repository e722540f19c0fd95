"""The training step and the scoring pass, from stored records on the device."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from tapjepa.core.data.annotations import Ints
from tapjepa.core.data.classes import Classes
from tapjepa.core.data.windows import View, clip_rng
from tapjepa.core.errors import TapJepaError
from tapjepa.core.nn.codec import decode, pool
from tapjepa.core.nn.devices import fastest_attention, has_bf16, maybe_compile
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.layout import Layout
from tapjepa.core.system.processes import Rank
from tapjepa.probe.loss import focal_loss
from tapjepa.probe.memory import CPU_TOKENS, device_bytes, fit_micro_batch
from tapjepa.probe.model import Probe, blank_probe
from tapjepa.probe.replica import Replica

NARROWEST_MIXED_ON_CPU = 128
"""Below this width bf16 saves a CPU under a fifth of its time, so fp32 is kept."""


def _loss(probe: Probe, tokens: Tensor, columns: Tensor, recompute: bool) -> Tensor:
    return focal_loss(probe(tokens, recompute), columns)


class Engine:
    """Runs probes over records. Tokens are decoded once for all the replicas."""

    def __init__(
        self,
        recipe: Recipe,
        stored: Layout,
        classes: Classes,
        device: torch.device,
        replicas: int = 0,
        compiled: bool | None = None,
    ) -> None:
        self.settings, self.stored, self.device = recipe.train, stored, device
        self.seen = _as_the_probe_sees(stored, recipe)
        self.kept_tokens = max(1, round(self.seen.tokens * (1 - self.settings.token_dropout)))
        shape = blank_probe(recipe.probe, stored.width, classes, "meta")
        # Without replicas to train, there is no optimiser's state and no stream to make room for.
        streamed = recipe.train.batch_clips if replicas else 0
        self.micro, self._scoring = (
            fit_micro_batch(shape, replicas, stored, tokens, streamed, device_bytes(device))
            for tokens in (self.kept_tokens, self.seen.tokens)
        )
        pays = device.type == "cuda" or shape.width >= NARROWEST_MIXED_ON_CPU
        self.mixed = self.settings.precision == "bf16" or (
            self.settings.precision == "auto" and pays and has_bf16(device)
        )
        if device.type == "cpu":
            self.micro = self.micro.at_most(CPU_TOKENS // self.kept_tokens)
            self._scoring = self._scoring.at_most(CPU_TOKENS // self.seen.tokens)
        self.micro = self.micro.at_most(math.ceil(recipe.train.batch_clips / Rank.in_job().total))
        self._compiled_loss = maybe_compile(_loss, device, compiled)

    def step(
        self,
        replicas: Sequence[Replica],
        records: Tensor,
        columns: Ints,
        kept: Ints | None,
        global_clips: int,
        rate_factor: float,
    ) -> None:
        """One update of each replica from this process's part of a global batch."""
        labels, indices = self._upload(columns), None if kept is None else self._upload(kept)
        while True:
            try:
                self._accumulate(replicas, records, global_clips, labels, indices)
                break
            except torch.OutOfMemoryError:
                self.micro = self.micro.smaller()
        sums = [dist.all_reduce(r.sums, async_op=True) for r in replicas if dist.is_initialized()]
        for reduction in sums:
            reduction.wait()
        for replica in replicas:
            replica.update(rate_factor)

    def _accumulate(
        self,
        replicas: Sequence[Replica],
        records: Tensor,
        global_clips: int,
        columns: Tensor,
        kept: Tensor | None,
    ) -> None:
        for replica in replicas:
            replica.sums.zero_()
        for start in range(0, len(records), self.micro.clips):
            some = slice(start, start + self.micro.clips)
            tokens = self._tokens(records[some])
            if kept is not None:
                tokens = tokens.take_along_dim(kept[some, :, None], dim=1)
            # An epoch's last few clips would each time be a new shape to compile.
            loss_of = self._compiled_loss if len(tokens) == self.micro.clips else _loss
            for replica in replicas:
                with fastest_attention():
                    with self._autocast():
                        loss = loss_of(replica.probe, tokens, columns[some], self.micro.recompute)
                    (loss / global_clips).backward()
                replica.loss.add_(loss.detach(), alpha=1 / global_clips)

    @torch.no_grad()
    def score(self, probes: Sequence[Probe], records: Tensor) -> Tensor:
        """fp16 logits [probe, clip, class], on the device."""
        parts = []
        with fastest_attention(), self._autocast():
            for some in records.split(self._scoring.clips):
                tokens = self._tokens(some)
                parts.append(torch.stack([probe(tokens) for probe in probes]).half())
        return torch.cat(parts, dim=1)

    def tokens_to_keep(self, views: Sequence[View], epoch: int) -> Ints | None:
        """Indices [clip, kept] under token dropout, which follow the clip and not the process."""
        if self.kept_tokens == self.seen.tokens:
            return None
        rngs = (clip_rng(self.settings.seed, view.narration_id, epoch) for view in views)
        kept = [rng.permutation(self.seen.tokens)[: self.kept_tokens] for rng in rngs]
        return np.array(kept, np.int64).reshape(len(views), self.kept_tokens)

    def _tokens(self, records: Tensor) -> Tensor:
        return pool(decode(records, self.stored), self.seen)

    def _autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.mixed)

    def _upload(self, array: Ints) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.device, non_blocking=True)


def _as_the_probe_sees(stored: Layout, recipe: Recipe) -> Layout:
    if not 0 < recipe.probe.max_tokens < stored.tokens:
        return stored
    if stored.pooled:
        raise TapJepaError("probe.max_tokens needs a store with every token; this one is pooled.")
    return replace(stored, max_tokens=recipe.probe.max_tokens, pooling=recipe.probe.pooling)
