"""One probe in training: its weights, its optimiser and its history."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tapjepa.core.data.classes import Classes
from tapjepa.core.errors import StoreError
from tapjepa.core.recipe import Recipe
from tapjepa.core.system.files import replacing
from tapjepa.probe.model import blank_probe


class Replica:
    """Depends on no other replica, so any subset can be trained, stopped or resumed."""

    def __init__(
        self, number: int, recipe: Recipe, token_width: int, classes: Classes, device: torch.device
    ) -> None:
        self.number, self.settings = number, recipe.train
        probe = blank_probe(recipe.probe, token_width, classes, "cpu")
        seed = np.random.SeedSequence([self.settings.seed, number]).generate_state(1)[0]
        probe.initialise(torch.Generator().manual_seed(int(seed)), classes)
        self.probe = probe.to(device)

        parameters = list(self.probe.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        # Every gradient and the loss share one buffer: one zeroing, one norm, one all-reduce.
        self.sums = torch.zeros(sum(sizes) + 1, device=device)
        self.gradient, self.loss = self.sums[:-1], self.sums[-1]
        for parameter, gradient in zip(parameters, self.gradient.split(sizes), strict=True):
            parameter.grad = gradient.view_as(parameter)

        rates, decays = self.settings.learning_rate, self.settings.weight_decay
        self.peak_rate, decay = rates[number % len(rates)], decays[number % len(decays)]
        groups = [
            {"params": [p for p in parameters if p.ndim > 1], "weight_decay": decay},
            {"params": [p for p in parameters if p.ndim == 1], "weight_decay": 0.0},
        ]
        self.optimiser = torch.optim.AdamW(groups, fused=True)

        self.step_log: list[dict[str, Any]] = []
        self.epoch_log: list[dict[str, Any]] = []
        self._unread: list[tuple[float, Tensor]] = []

    @property
    def steps(self) -> int:
        return len(self.step_log) + len(self._unread)

    def update(self, rate_factor: float) -> None:
        """Clip the summed gradient and take a step, without waiting for the device."""
        norm = self.gradient.dot(self.gradient).sqrt()
        self.gradient.mul_((self.settings.clip_norm / (norm + 1e-6)).clamp(max=1))
        for group in self.optimiser.param_groups:
            group["lr"] = self.peak_rate * rate_factor
        self.optimiser.step()
        self._unread.append((self.peak_rate * rate_factor, torch.stack([self.loss, norm])))

    def read_losses(self) -> None:
        """Move the latest steps' figures from the device to the log."""
        for rate, figures in self._unread:
            loss, norm = figures.tolist()
            step = len(self.step_log) + 1
            self.step_log.append({"step": step, "rate": rate, "loss": loss, "gradient_norm": norm})
        self._unread.clear()

    def save(self, path: Path, clips: int) -> None:
        self.read_losses()
        state = {
            "clips": clips,
            "probe": self.probe.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "step_log": self.step_log,
            "epoch_log": self.epoch_log,
        }
        with replacing(path) as file:
            try:
                torch.save(state, file)
            except RuntimeError as error:
                # torch reports a full disk as a fault of its own, raised while handling the cause.
                raise error.__context__ or error from None

    def resume(self, path: Path, clips: int) -> None:
        try:
            state = torch.load(path, map_location="cpu", weights_only=True)
        except (RuntimeError, OSError, EOFError, pickle.UnpicklingError):
            raise StoreError(f"{path} is damaged. Delete it to train that replica anew.") from None
        if state["clips"] != clips:
            raise StoreError(
                f"{path} was trained on {state['clips']:,} clips, and there are now {clips:,}. "
                "Use a new run name."
            )
        self.probe.load_state_dict(state["probe"])
        self.optimiser.load_state_dict(state["optimiser"])
        self.step_log, self.epoch_log = state["step_log"], state["epoch_log"]
