"""The epochs: stream, step, score, save."""

import math
import time
from pathlib import Path

import numpy as np

from tapjepa.core.scoring.objectives import ALPHA, GAMMA
from tapjepa.core.store.runs import probe_path
from tapjepa.core.system.console import progress, say
from tapjepa.core.system.processes import Rank
from tapjepa.probe.group import from_first
from tapjepa.probe.model import save_probe
from tapjepa.probe.replica import Replica
from tapjepa.probe.schedule import Schedule, rate_factor
from tapjepa.probe.scoring import Scorer

SAVE_EVERY_SECONDS = 420.0
UNDECIDED_LOSS = (1 - ALPHA) * 0.5**GAMMA * math.log(2)
"""For each class, at a logit of zero. A replica that does ten times worse has diverged."""


class Loop:
    def __init__(self, numbers: list[int], schedule: Schedule, scorer: Scorer) -> None:
        self.run, self.engine, self.stream = scorer.run, scorer.engine, scorer.stream
        self.schedule, self.scorer, self.rank = schedule, scorer, Rank.in_job()
        self.total_steps = schedule.steps_until(schedule.settings.epochs)
        self.replicas = []
        for number in numbers:
            width, device = self.engine.stored.width, self.engine.device
            replica = Replica(number, self.run.recipe, width, self.run.classes, device)
            if self._state_path(replica).exists():
                replica.resume(self._state_path(replica), schedule.clips)
            self.replicas.append(replica)
        self._saved_at = time.monotonic()

    def train(self) -> None:
        done, first = min(replica.steps for replica in self.replicas), self.rank.number == 0
        with progress("Training", self.total_steps, "step", done, show=first) as self._bar:
            for epoch in range(1, self.schedule.settings.epochs + 1):
                # A crash between two replicas' saves leaves one ahead. It sits out until level.
                if behind := [r for r in self.replicas if len(r.epoch_log) < epoch]:
                    self._bar.set_description(f"Epoch {epoch}", refresh=False)
                    started, waited = time.perf_counter(), self.stream.waited_seconds
                    self._train_epoch(epoch, behind)
                    timing = {
                        "seconds": time.perf_counter() - started,
                        "waited_seconds": self.stream.waited_seconds - waited,
                    }
                    # Scoring can take minutes, which must not add to what a crash would lose.
                    self._save_if_older(behind, SAVE_EVERY_SECONDS / 4)
                    self._end_epoch(epoch, behind, timing)

    def _train_epoch(self, epoch: int, replicas: list[Replica]) -> None:
        first = min(replica.steps for replica in replicas)
        batches = self.schedule.batches(epoch)[first - self.schedule.steps_until(epoch - 1) :]
        shares = [batch[self.rank.number :: self.rank.total] for batch in batches]
        streamed = zip(batches, shares, self.stream.batches(shares), strict=True)
        for step, (batch, share, records) in enumerate(streamed, start=first):
            self.engine.step(
                [replica for replica in replicas if replica.steps == step],
                records,
                self.schedule.labels(share),
                self.engine.tokens_to_keep(share, epoch),
                len(batch),
                rate_factor(step, self.total_steps, self.schedule.settings.warmup),
            )
            self._bar.update()
            self._save_if_older(replicas, SAVE_EVERY_SECONDS)
        for replica in replicas:
            replica.read_losses()

    def _end_epoch(self, epoch: int, replicas: list[Replica], timing: dict[str, float]) -> None:
        probes = [replica.probe for replica in replicas]
        scores = {part: self.scorer.score(probes, part) for part in self.scorer.views}
        diverged = []
        for index, replica in enumerate(replicas):
            steps = replica.step_log[self.schedule.steps_until(epoch - 1) :]
            loss = float(np.mean([step["loss"] for step in steps]))
            replica.epoch_log.append({"epoch": epoch, "loss": loss, **timing})
            if self.rank.number:
                continue
            if not (
                loss < 10 * UNDECIDED_LOSS * sum(self.run.classes.sizes)
                and all(self.scorer.all_finite(scores[part][index], part) for part in scores)
            ):
                say(f"Replica {replica.number} diverged in epoch {epoch}. Fusion leaves it out.")
                diverged.append(replica.number)
                self._end(replica, epoch, diverged=True)
                continue
            replica.epoch_log[-1]["mt5r"] = self.scorer.holdout_mt5r(scores["holdout"][index])
            self._bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
            if epoch in self.run.kept_epochs:
                save_probe(replica.probe, probe_path(self.run.folder, replica.number, epoch))
            for part, logits in scores.items():
                self.run.write_scores(replica.number, epoch, part, logits[index])
            if epoch == self.schedule.settings.epochs:
                self._end(replica, epoch, diverged=False)
            else:
                self._save([replica])
        diverged = from_first(diverged)
        self.replicas = [replica for replica in self.replicas if replica.number not in diverged]

    def _save_if_older(self, replicas: list[Replica], seconds: float) -> None:
        if self.rank.number == 0 and time.monotonic() - self._saved_at > seconds:
            self._save(replicas)

    def _save(self, replicas: list[Replica]) -> None:
        for replica in replicas:
            replica.save(self._state_path(replica), self.schedule.clips)
            self._write_logs(replica)
        self._saved_at = time.monotonic()

    def _end(self, replica: Replica, epoch: int, diverged: bool) -> None:
        self._write_logs(replica)
        self.run.end_replica(replica.number, epoch, diverged)
        self._state_path(replica).unlink(missing_ok=True)

    def _write_logs(self, replica: Replica) -> None:
        self.run.write_log(replica.number, "steps", replica.step_log)
        self.run.write_log(replica.number, "epochs", replica.epoch_log)

    def _state_path(self, replica: Replica) -> Path:
        return self.run.replica_folder(replica.number) / "state.pt"
