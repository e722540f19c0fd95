"""The training step, from stored records on the device."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tapjepa.core.arrays import Ints
from tapjepa.core.data.moments import UNKNOWN, WAIT_BINS
from tapjepa.core.nn.compilation import Backpropagation
from tapjepa.core.nn.devices import cudnn_gradients_are_sound, fastest_attention
from tapjepa.probe.models.build_and_run import ProbeRunner
from tapjepa.probe.models.gpu_memory import MicroBatch
from tapjepa.probe.training.replica import Replica
from tapjepa.probe.training.teams import ALONE, Team

WAIT_BLUR = {-1: 0.17, 0: 0.66, 1: 0.17}

Scales = Sequence[Tensor | float]


class Batch(NamedTuple):
    """This process's part of a batch."""

    records: Tensor
    targets: Ints
    """[clip, output]: as `Schedule.targets` gives them."""
    kept: Ints | None
    """[clip, token]: the tokens that token dropout keeps."""
    whole_size: int
    """The clips of the whole batch, over all the team's processes."""


class _BatchSlice(NamedTuple):
    """A micro-batch on the device, and where in this process's batch it starts."""

    records: Tensor
    targets: Tensor
    kept: Tensor | None
    start: int


class Stepper:
    """Takes training steps. Tokens are decoded once for all the replicas."""

    def __init__(
        self,
        runner: ProbeRunner,
        replicas: int,
        batch_clips: int,
        compiled: bool | None = None,
        team: Team = ALONE,
    ) -> None:
        self.runner, self.team = runner, team
        self.micro = runner.micro_batch(replicas, batch_clips, runner.shape.kept_tokens)
        if runner.own_class:
            # Its batch statistics should be those of plain torch, so batches stay whole.
            self.micro = MicroBatch(batch_clips)
        self._with_cudnn = cudnn_gradients_are_sound(runner.device, runner.shape.kept_tokens)
        self._offset = torch.from_numpy(runner.objective.offset()).to(runner.device)
        self._backpropagate = Backpropagation(self._loss, runner.device, compiled, runner.autocast)

    def step(self, replicas: Sequence[Replica], batch: Batch, rate_factor: float) -> None:
        """Update each replica once, without ever waiting for the device."""
        targets = self._upload(batch.targets)
        kept = None if batch.kept is None else self._upload(batch.kept)
        while True:
            try:
                self._accumulate(replicas, batch, targets, kept)
                break
            except torch.OutOfMemoryError:
                self.micro = self.micro.smaller()
        for replica in replicas:
            self.team.add_up(replica.sums)
            replica.update(rate_factor)

    def _accumulate(
        self, replicas: Sequence[Replica], batch: Batch, targets: Tensor, kept: Tensor | None
    ) -> None:
        for replica in replicas:
            replica.sums.zero_()
            replica.probe.train()
        for start in range(0, len(batch.records), self.micro.clips):
            some = slice(start, start + self.micro.clips)
            part = _BatchSlice(
                batch.records[some], targets[some], None if kept is None else kept[some], start
            )
            scales = [
                (r.loss_scale.factor if r.loss_scale else 1.0) / batch.whole_size for r in replicas
            ]
            add_gradients = self._together if self.runner.shape.shares_attention else self._in_turn
            for replica, loss in zip(replicas, add_gradients(replicas, part, scales), strict=True):
                replica.loss.add_(loss, alpha=1 / batch.whole_size)

    def _together(
        self, replicas: Sequence[Replica], part: _BatchSlice, scales: Scales
    ) -> list[Tensor]:
        """Add the scaled gradients in one pass, and return the losses.

        The replicas have no weight in common, so each gets the gradient of its own loss alone.
        """
        probes, losses = [replica.probe for replica in replicas], []
        with self.runner.autocast():
            shared = self.runner.shared_means(probes, part.records, part.kept)
            for replica, means in zip(replicas, shared, strict=True):
                self._seed(replica, part)
                logits = self.runner.logits_from_means(replica.probe, means)
                losses.append(self.loss_of(logits, part.targets))
        torch.autograd.backward([loss * scale for loss, scale in zip(losses, scales, strict=True)])
        return [loss.detach() for loss in losses]

    def _in_turn(
        self, replicas: Sequence[Replica], part: _BatchSlice, scales: Scales
    ) -> list[Tensor]:
        """Add the scaled gradients of one replica after another, and return the losses."""
        tokens, losses = self.runner.tokens(part.records, part.kept), []
        for replica, scale in zip(replicas, scales, strict=True):
            self._seed(replica, part)
            arguments = replica.probe, self.runner.private_tokens(tokens), part.targets
            with fastest_attention(self._with_cudnn):
                loss = self._backpropagate(
                    replica.parameters,
                    scale,
                    *arguments,
                    self.micro.recompute,
                    # An epoch's last few clips would each time be a new shape to compile.
                    eager=len(tokens) != self.micro.clips,
                )
            losses.append(loss)
        return losses

    def _seed(self, replica: Replica, part: _BatchSlice) -> None:
        """Seed dropout, so that it depends neither on other replicas nor on being resumed."""
        if self.runner.is_random:
            # Seeding every kind of device takes as long as a small probe's whole step.
            on_cpu = self.runner.device.type == "cpu"
            seed = torch.default_generator.manual_seed if on_cpu else torch.manual_seed
            seed(replica.seed(replica.steps, part.start, self.team.place))

    def _loss(self, probe: nn.Module, tokens: Tensor, targets: Tensor, recompute: bool) -> Tensor:
        return self.loss_of(self.runner.logits(probe, tokens, recompute), targets)

    def loss_of(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The sum of the losses of every clip and output that has a target."""
        outputs, fields = self.runner.shape.outputs, len(self.runner.shape.classes.fields)
        starts = logits[:, outputs.start_columns] + self._offset
        losses = self.runner.objective.loss(starts, targets[:, :fields].clamp(min=0))
        loss = (losses * (targets[:, 0] != UNKNOWN)).sum()
        scanned = logits[:, outputs.scan_columns]
        for place, (output, span) in enumerate(outputs.scan_spans.items(), start=fields):
            log_p, true = scanned[:, span].log_softmax(1), targets[:, place]
            for share, target in _blurred(true) if output.question == "wait" else [(1, true)]:
                own = F.nll_loss(log_p, target, ignore_index=UNKNOWN, reduction="sum")
                loss = loss + output.weight * share * own
        return loss

    def _upload(self, array: Ints) -> Tensor:
        tensor = torch.from_numpy(array)
        if self.runner.device.type == "cpu":
            return tensor
        return tensor.pin_memory().to(self.runner.device, non_blocking=True)


def _blurred(targets: Tensor) -> Iterator[tuple[float, Tensor]]:
    """A wait also counts a little for the bins beside its own, which look much the same."""
    bins = targets % (WAIT_BINS + 1)
    for shift, share in WAIT_BLUR.items():
        shifted = targets - bins + (bins + shift).clamp(0, WAIT_BINS)
        yield share, torch.where(targets == UNKNOWN, UNKNOWN, shifted)
