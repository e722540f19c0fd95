"""One probe in training, with its optimiser and its logs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from tapjepa.core.errors import TapJepaError
from tapjepa.core.store.replicas import EpochEntry, ReplicaFolder, StepEntry
from tapjepa.core.system.files import replacing
from tapjepa.probe.models.build_and_run import ProbeRunner

FIRST_LOSS_SCALE, MAX_LOSS_SCALE = 2.0**10, 2.0**16
STEPS_BEFORE_DOUBLING = 200


class LossScale:
    """The factor that keeps small fp16 gradients from vanishing. It never leaves the device."""

    def __init__(self, device: torch.device) -> None:
        self.factor = torch.full((), FIRST_LOSS_SCALE, device=device)
        self.good_steps = torch.zeros((), device=device)

    def update(self, is_finite: Tensor) -> None:
        """Halve the factor after an overflow, and double it after a long stretch with none."""
        self.good_steps = (self.good_steps + 1) * is_finite
        is_due = self.good_steps >= STEPS_BEFORE_DOUBLING
        self.good_steps = self.good_steps * ~is_due
        change = (1 + is_due) / (1 + ~is_finite)
        self.factor = (self.factor * change).clamp(1 / MAX_LOSS_SCALE, MAX_LOSS_SCALE)


class Replica:
    """One probe with its optimiser and logs. Replicas are independent, so any can be trained."""

    def __init__(self, number: int, runner: ProbeRunner) -> None:
        self.number, self.settings = number, runner.shape.recipe.train
        self.probe = runner.new_probe(self.seed())
        self.parameters = [p for p in self.probe.parameters() if p.requires_grad]
        if not self.parameters:
            raise TapJepaError(f"{type(self.probe).__name__} has no parameters to train.")
        sizes = [parameter.numel() for parameter in self.parameters]
        # Every gradient and the loss share one buffer: one zeroing, one norm, one all-reduce.
        self.sums = torch.zeros(sum(sizes) + 1, device=runner.device)
        self.gradient, self.loss = self.sums[:-1], self.sums[-1]
        for parameter, gradient in zip(self.parameters, self.gradient.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)

        rates, decays = self.settings.rates, self.settings.weight_decay
        self.peak_rate, decay = rates[number % len(rates)], decays[number % len(decays)]
        groups = [
            {"params": [p for p in self.parameters if p.ndim > 1], "weight_decay": decay},
            {"params": [p for p in self.parameters if p.ndim <= 1], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, fused=True)
        self.loss_scale = LossScale(runner.device) if runner.precision == "fp16" else None

        self.step_log: list[StepEntry] = []
        self.epoch_log: list[EpochEntry] = []
        self._unread: list[tuple[float, Tensor]] = []

    def seed(self, *purpose: int) -> int:
        """A seed for this replica and a purpose; with no purpose, for its initial weights."""
        sequence = np.random.SeedSequence([self.settings.seed, self.number], spawn_key=purpose)
        return int(sequence.generate_state(1)[0])

    @property
    def steps(self) -> int:
        """How many steps the replica has taken or skipped."""
        return len(self.step_log) + len(self._unread)

    def update(self, rate_factor: float) -> None:
        """Clip the summed gradient and take a step, without waiting for the device.

        A gradient that is not finite changes nothing: the fused optimiser reads `found_inf`.
        """
        if self.loss_scale:
            self.gradient.div_(self.loss_scale.factor)
        norm = self.gradient.dot(self.gradient).sqrt()
        self.gradient.mul_((self.settings.clip_norm / (norm + 1e-6)).clamp(max=1))
        is_finite = norm.isfinite()
        self.optimiser.found_inf = (~is_finite).float()  # type: ignore[attr-defined]
        for group in self.optimiser.param_groups:
            group["lr"] = self.peak_rate * rate_factor
        self.optimiser.step()
        if self.loss_scale:
            self.loss_scale.update(is_finite)
        self._unread.append((self.peak_rate * rate_factor, torch.stack([self.loss, norm])))

    def read_losses(self) -> None:
        """Move the latest steps' figures from the device to the log."""
        figures = torch.stack([pair for _, pair in self._unread]).tolist() if self._unread else []
        for (rate, _), (loss, norm) in zip(self._unread, figures, strict=True):
            step = len(self.step_log) + 1
            self.step_log.append(StepEntry(step=step, rate=rate, loss=loss, gradient_norm=norm))
        self._unread.clear()

    def save(self, folder: ReplicaFolder) -> None:
        """Write the checkpoint from which training resumes, and the logs."""
        self.read_losses()
        state: dict[str, Any] = {
            "probe": self.probe.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "step_log": [entry.model_dump() for entry in self.step_log],
            "epoch_log": [entry.model_dump() for entry in self.epoch_log],
        }
        if self.loss_scale:
            state["loss_scale"] = [self.loss_scale.factor, self.loss_scale.good_steps]
        with replacing(folder.state_path) as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:
                # torch reports a full disk as a fault of its own, raised while handling the cause.
                raise error.__context__ or error from None
        self.write_logs(folder)

    def write_logs(self, folder: ReplicaFolder) -> None:
        """Write steps.jsonl and epochs.jsonl."""
        folder.write_log(StepEntry, self.step_log)
        folder.write_log(EpochEntry, self.epoch_log)

    def resume(self, folder: ReplicaFolder) -> None:
        """Load the checkpoint, if there is one."""
        if not folder.state_path.exists():
            return
        folder.require_intact_state()
        try:
            state = torch.load(folder.state_path, map_location="cpu", weights_only=True)
        except Exception:  # Damage to the zip's index can raise nearly anything.
            raise folder.damaged_state() from None
        try:
            self.probe.load_state_dict(state["probe"])
        except RuntimeError as error:
            raise TapJepaError(f"{folder.state_path} is of another probe: {error}") from None
        self.optimiser.load_state_dict(state["optimiser"])
        self.step_log = [StepEntry(**entry) for entry in state["step_log"]]
        self.epoch_log = [EpochEntry(**entry) for entry in state["epoch_log"]]
        if self.loss_scale and "loss_scale" in state:
            factor, good_steps = (value.to(self.sums.device) for value in state["loss_scale"])
            self.loss_scale.factor, self.loss_scale.good_steps = factor, good_steps
