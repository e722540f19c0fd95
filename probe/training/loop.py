"""The training loop of the replicas that share a device: stream, step, score, save."""

import time
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch

from tapjepa.core.arrays import Logits
from tapjepa.core.store.replicas import EpochEntry, ReplicaFolder
from tapjepa.core.store.runs import HOLDOUT, TEST, Part
from tapjepa.core.system.console import progress, say
from tapjepa.probe.models.simple import SimpleProbe
from tapjepa.probe.training.diagnosis import UntrainedLosses, mean_loss
from tapjepa.probe.training.replica import Replica
from tapjepa.probe.training.schedule import Schedule, rate_factor, tokens_to_keep
from tapjepa.probe.training.scoring import Scorer
from tapjepa.probe.training.step import Batch, Stepper

SAVE_EVERY_SECONDS = 420.0
WHITENING_CLIPS, WHITENING_TOKENS = 256, 32768

EpochListener = Callable[[Replica, ReplicaFolder], None]


class Loop:
    """Trains some replicas side by side, on one stream of batches."""

    def __init__(
        self,
        folders: dict[int, ReplicaFolder],
        schedule: Schedule,
        stepper: Stepper,
        scorer: Scorer,
        turn: int,
        listener: EpochListener | None = None,
    ) -> None:
        self.folders, self.schedule, self.stepper, self.scorer = folders, schedule, stepper, scorer
        self.run, self.team, self.turn, self.listener = scorer.run, scorer.team, turn, listener
        self.epochs = schedule.settings.epoch_count
        self.untrained_losses = UntrainedLosses.of(stepper, schedule)
        self.replicas = [Replica(number, stepper.runner) for number in folders]
        if stepper.runner.shape.is_simple:
            self._fit_whitening()
        for replica in self.replicas:
            if self.team.is_leader:
                folders[replica.number].commit()
            replica.resume(folders[replica.number])
        self._saved_at = time.monotonic()

    def _fit_whitening(self) -> None:
        """Fit the whitening on a sample of the last epoch's clips. Resuming then overwrites it."""
        runner, rng = self.stepper.runner, np.random.default_rng(0)
        shuffled = [clip for batch in self.schedule.batches(self.epochs) for clip in batch]
        clips = shuffled[: max(WHITENING_CLIPS, WHITENING_TOKENS // len(runner.shape.seen))]
        samples = []
        for record in self.scorer.stream.batches([clip] for clip in clips):
            (tokens,) = runner.tokens(record).cpu()
            samples.append(tokens[rng.permutation(len(tokens))[: WHITENING_TOKENS // len(clips)]])
        first, *others = (cast(SimpleProbe, replica.probe).whitening for replica in self.replicas)
        first.fit(torch.cat(samples))
        self.team.share_buffers(first)
        for other in others:
            other.load_state_dict(first.state_dict())

    def train(self) -> None:
        """Train until every replica has finished or diverged."""
        done = min(replica.steps for replica in self.replicas)
        total, shown = self.schedule.steps_until(self.epochs), self.team.number == 0
        with progress("Training", total, "step", done, shown and self.team.is_leader) as self._bar:
            for epoch in range(1, self.epochs + 1):
                # A crash between two replicas' saves leaves one replica ahead. That replica waits
                # until the others catch up.
                if behind := [r for r in self.replicas if len(r.epoch_log) < epoch]:
                    started, waited = time.perf_counter(), self.scorer.stream.waited_seconds
                    self._train_epoch(epoch, behind)
                    timing = {
                        "seconds": time.perf_counter() - started,
                        "waited_seconds": self.scorer.stream.waited_seconds - waited,
                    }
                    # Scoring can take minutes, which must not add to what a crash would lose.
                    self._save_if_older(behind, SAVE_EVERY_SECONDS / 4)
                    self._end_epoch(epoch, behind, timing)

    def _train_epoch(self, epoch: int, replicas: list[Replica]) -> None:
        schedule, shape = self.schedule, self.stepper.runner.shape
        first, total = min(replica.steps for replica in replicas), schedule.steps_until(self.epochs)
        done = first - schedule.steps_until(epoch - 1)
        batches, targets = schedule.batches(epoch)[done:], schedule.targets(epoch)
        parts = [list(self.team.my_part(batch)) for batch in batches]
        paced = self.scorer.pacer.paced((self.turn, epoch, 0), parts, done)
        streamed = zip(batches, parts, self.scorer.stream.batches(paced), strict=True)
        for step, (whole, clips, records) in enumerate(streamed, start=first):
            wanted = targets[[clip.row for clip in clips]]
            self.stepper.step(
                [replica for replica in replicas if replica.steps == step],
                Batch(records, wanted, tokens_to_keep(shape, clips, epoch), len(whole)),
                rate_factor(step, total, schedule.settings.warmup),
            )
            self._bar.update()
            self._save_if_older(replicas, SAVE_EVERY_SECONDS)
        for replica in replicas:
            replica.read_losses()

    def _end_epoch(self, epoch: int, replicas: list[Replica], timing: dict[str, Any]) -> None:
        probes = [replica.probe for replica in replicas]
        scores_test = TEST in self.scorer.clips and epoch in self.run.recipe.test_epochs
        parts = [HOLDOUT, TEST] if scores_test else [HOLDOUT]
        scores = {
            part: self.scorer.score(probes, part, (self.turn, epoch, place))
            for place, part in enumerate(parts, start=1)
        }
        diverged = []
        for index, replica in enumerate(replicas):
            steps = replica.step_log[self.schedule.steps_until(epoch - 1) :]
            skipped = sum(step.skipped for step in steps)
            entry = EpochEntry(epoch=epoch, loss=mean_loss(steps), skipped_steps=skipped, **timing)
            replica.epoch_log.append(entry)
            if self.team.is_leader:
                own = {part: logits[index] for part, logits in scores.items()}
                if not self._record_epoch(replica, own):
                    diverged.append(replica.number)
        diverged = self.team.from_leader(diverged)
        self.replicas = [replica for replica in self.replicas if replica.number not in diverged]
        if self.team.is_leader and (going := [r for r in replicas if r.number not in diverged]):
            say(_summary(going, self.epochs))

    def _record_epoch(self, replica: Replica, scores: dict[Part, Logits]) -> bool:
        """Write an epoch's probe, scores and logs. Return False if the replica has diverged."""
        folder, entry = self.folders[replica.number], replica.epoch_log[-1]
        epoch, is_last = entry.epoch, entry.epoch == self.epochs
        fault = self.untrained_losses.fault(replica.step_log, entry.loss or 0.0, is_last)
        if not all(self.scorer.all_finite(logits, part) for part, logits in scores.items()):
            fault = "its scores are not finite"
        if fault:
            say(f"Replica {replica.number} diverged in epoch {epoch}: {fault}. It is left out.")
            replica.write_logs(folder)
            folder.end(epoch, diverged=True)
            return False
        if entry.skipped_steps:
            say(
                f"Replica {replica.number} skipped {entry.skipped_steps} of epoch {epoch}'s "
                "steps, whose gradients were not finite."
            )
        figures = self.scorer.held_out_figures(scores[HOLDOUT])
        replica.epoch_log[-1] = entry.model_copy(update=figures)
        if epoch in self.run.fused_epochs:
            folder.write_probe(epoch, self.stepper.runner.probe_bytes(replica.probe))
        for part, logits in scores.items():
            folder.write_scores(epoch, str(part), logits, self.scorer.origins[part])
        folder.commit()
        if self.listener:
            self.listener(replica, folder)
        if is_last:
            replica.write_logs(folder)
            folder.end(epoch, diverged=False)
        else:
            self._save([replica])
        return True

    def _save_if_older(self, replicas: list[Replica], seconds: float) -> None:
        if self.team.is_leader and time.monotonic() - self._saved_at > seconds:
            self._save(replicas)

    def _save(self, replicas: list[Replica]) -> None:
        for replica in replicas:
            replica.save(self.folders[replica.number])
        self._saved_at = time.monotonic()


def _summary(replicas: list[Replica], epochs: int) -> str:
    """One line with the latest epoch's figures, averaged over some replicas."""
    entries = [replica.epoch_log[-1] for replica in replicas]
    numbers = ",".join(str(replica.number) for replica in replicas)
    loss = np.mean([entry.loss or 0.0 for entry in entries])
    line = f"Epoch {entries[0].epoch}/{epochs}, replicas {numbers}: loss {loss:.3f}"
    if not entries[0].top1:
        return line
    top1, mt5r = np.mean([[e.top1["action"] or 0, e.mt5r["action"] or 0] for e in entries], axis=0)
    return f"{line}; held-out action top-1 {top1:.1f}, MT5R {mt5r:.1f}"
