"""The training run: check the store and the run's name, then do what is left to do."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

import torch

from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.nn.devices import choose_device, describe_device
from tapjepa.core.store.runs import TEST, Run, open_folds, parse_replicas
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work, lock_file
from tapjepa.core.system.console import say
from tapjepa.core.system.files import remove_abandoned
from tapjepa.core.system.job_messages import JobMessages, job_messages
from tapjepa.core.system.locks import locked
from tapjepa.core.system.processes import CACHE_GB, Rank, memory_bytes
from tapjepa.probe.models.build_and_run import ProbeRunner
from tapjepa.probe.models.shape import ProbeShape
from tapjepa.probe.training.diagnosis import learnt_nothing_note
from tapjepa.probe.training.loop import EpochListener, Loop
from tapjepa.probe.training.run_settings import asked_settings, own_settings_note, runs_to_train
from tapjepa.probe.training.schedule import Schedule
from tapjepa.probe.training.scoring import ScoredClips, Scorer, scored_clips
from tapjepa.probe.training.step import Stepper
from tapjepa.probe.training.teams import Pacer, Team
from tapjepa.probe.training.tensorboard import TensorBoardLogs
from tapjepa.probe.training.token_stream import TokenStream


@dataclass(frozen=True)
class Options:
    """The flags of `train-probes`."""

    device: str = "auto"
    replicas: str | None = None
    compiled: bool | None = None
    cache_gb: float = CACHE_GB
    tensorboard: bool = False
    recipe: str | None = None


def train_probes(work: Work, name: str, sets: Sequence[str], options: Options) -> list[Run]:
    """Train a run or its folds, resume them, or bring their scores up to date."""
    rank = Rank.in_job()
    if rank.total > 1 and "MASTER_ADDR" not in os.environ:
        raise TapJepaError(
            "WORLD_SIZE is set but MASTER_ADDR is not, so the processes cannot meet. Start them "
            "with torchrun, or unset WORLD_SIZE and give each its own --replicas."
        )
    store, asked = TokenStore(work), asked_settings(options.recipe, sets)
    runs = runs_to_train(work, store, name, asked)
    runs[0].require_probes()
    numbers = parse_replicas(options.replicas, runs[0].recipe.probe.replicas)
    device = choose_device(options.device)
    trainers = [_Trainer.of(run, store, device, options) for run in runs]
    say(f"Training on {describe_device(device)} in {trainers[0].runner.precision}.")
    # If there are enough folds for every process to get one, each process trains whole folds alone.
    deals_folds = 1 < rank.total <= len(runs)
    for trainer in trainers:
        trainer.require_ready(numbers, Rank() if deals_folds else rank)
    # The name is taken only now that the settings are known to work.
    with locked(lock_file(work.root, "runs")):
        for run in runs_to_train(work, store, name, asked):
            run.save()
    for trainer, run in zip(trainers, open_folds(work, work.run_folder(name)), strict=True):
        trainer.run = run

    first = trainers[0].run
    notes = own_settings_note(first, asked), first.shared_videos_note(), first.newer_data_note()
    for note in filter(None, notes) if rank.number == 0 else ():
        say(note)
    did_work = False
    with job_messages("train") as messages:
        for number, trainer in enumerate(trainers):
            if deals_folds and number % rank.total != rank.number:
                continue
            if len(trainers) > 1 and (deals_folds or rank.number == 0):
                kept_out = sorted(set(trainer.run.table(TEST).participant_ids))
                say(f"Fold {number} keeps out {first_few(kept_out)}.")
            is_alone = deals_folds or rank.total == 1
            did_work |= trainer.do_my_part(
                numbers, JobMessages(None, Rank()) if is_alone else messages.section(str(number))
            )
        messages.wait_for_all("done")
    return _conclude(open_folds(work, work.run_folder(name)), numbers, did_work)


def _conclude(runs: list[Run], numbers: list[int], did_work: bool) -> list[Run]:
    """Say how training went."""
    finished = [set(run.replicas_that_are("finished")).intersection(numbers) for run in runs]
    if not all(finished):
        raise TapJepaError("Every replica diverged. Train a new run with a lower learning rate.")
    if Rank.in_job().number == 0:
        lead, count = "Done" if did_work else "Nothing to do", sum(map(len, finished))
        folder = runs[0].work.run_folder(runs[0].name)
        say(f"{lead}: {count} of {len(numbers) * len(runs)} replicas are trained in {folder}.")
        if note := learnt_nothing_note(runs, finished):
            say(note)
    return runs


@dataclass
class _Trainer:
    """Trains and scores one run or fold. Every process of a job builds the same trainers."""

    run: Run
    store: TokenStore
    runner: ProbeRunner
    options: Options
    schedule: Schedule
    scored: ScoredClips
    listener: EpochListener | None

    @classmethod
    def of(cls, run: Run, store: TokenStore, device: torch.device, options: Options) -> Self:
        """Prepare to train a run, without writing anything."""
        shape = ProbeShape(run.recipe, store.layout, run.classes)
        runner = ProbeRunner(shape, device, [run.work.root])
        listener = TensorBoardLogs() if options.tensorboard else None
        return cls(
            run, store, runner, options, Schedule(run, store), scored_clips(run, store), listener
        )

    def require_ready(self, numbers: list[int], rank: Rank) -> None:
        """Refuse now what would otherwise fail after the run has taken its name."""
        needed = [clip for clips in self.scored.values() for clip in clips]
        if any(self.run.replica(number).status() == "unfinished" for number in numbers):
            needed += self.schedule.all_clips
        lacking, settings = self.store.lacking(needed), self.run.recipe.train
        if lacking and settings.splits_anew and not self.run.work.recipe.train.splits_anew:
            raise TapJepaError(
                f"This run scores actions of train, and the store lacks {len(lacking):,} of its "
                f"clips, such as {lacking[0]}. Give `tapjepa extract` the same train.folds or "
                "train.holdout_participants."
            )
        if self.run.recipe.continuous.enabled:
            self._require_fit_for_continuous(bool(lacking))
        self.store.require_complete(lacking)
        team = Team.of(rank, len(numbers))
        self.runner.budget(self._batch_clips(team)).turns(numbers, self.runner.device_bytes)
        if self.runner.own_class:
            blank = torch.from_numpy(self.store.layout.buffer(2)).to(self.runner.device)
            self.runner.score([self.runner.new_probe(0)], blank, clips_at_once=2)

    def _require_fit_for_continuous(self, lacks_clips: bool) -> None:
        if lacks_clips and not self.run.work.recipe.continuous.enabled:
            raise TapJepaError(
                "This run trains on every moment, and the store lacks those clips. Give `tapjepa "
                "extract` --set continuous.enabled=true."
            )
        if not (self.schedule.grid_clips and self.run.calibration_videos):
            raise TapJepaError(
                "continuous.enabled needs training videos that are longer than history.stride, and "
                "held-out videos to calibrate on. A video that has a row in train is not held out."
            )

    def do_my_part(self, numbers: list[int], messages: JobMessages) -> bool:
        """Train and score this process's replicas, and tell whether there was anything to do."""
        waiting = [n for n in numbers if self.run.replica(n).status() == "unfinished"]
        waiting = messages.from_process(0, "unfinished", waiting)
        team = Team.of(messages.rank, len(waiting or numbers))
        mine = sorted(team.dealt(waiting) + team.dealt([n for n in numbers if n not in waiting]))
        with ExitStack() as held:
            for number in mine if team.is_leader else ():
                fold = f"@{self.run.folder.name}" if self.run.recipe.train.folds else ""
                lock = lock_file(self.run.work.root, f"train-{self.run.name}{fold}-{number}")
                held.enter_context(
                    locked(lock, f"training replica {number} of run {self.run.name}")
                )
                remove_abandoned(self.run.replica(number).path, older_than_seconds=0)
            held.enter_context(team.joined(messages, self.runner.device))
            # Dropout seeds torch's generators, which belong to the caller.
            held.enter_context(torch.random.fork_rng([], enabled=self.runner.is_random))
            return self._train_and_score(mine, team, messages)

    def _train_and_score(self, mine: list[int], team: Team, messages: JobMessages) -> bool:
        runner, layout, batch_clips = self.runner, self.store.layout, self._batch_clips(team)
        room = min(self.options.cache_gb * 1e9, memory_bytes() / 2)
        keep = self._clip_count * layout.dtype.itemsize <= room
        whole_batch_bytes = self.schedule.batch_clips * layout.dtype.itemsize
        pacer = Pacer(
            messages,
            Rank() if keep or messages.rank.total == 1 else Rank.on_machine(),
            whole_batch_bytes,
        )
        stream = TokenStream(self.store, runner.device, batch_clips, keep)
        scorer = Scorer(self.run, self.scored, runner, stream, team, pacer)

        def turns(status: str) -> list[list[int]]:
            numbers = [n for n in mine if self.run.replica(n).status() == status]
            return team.from_leader(runner.budget(batch_clips).turns(numbers, runner.device_bytes))

        training = turns("unfinished")
        if len(training) > 1 and team.is_leader:
            say(f"The replicas do not fit at once, so they train in {len(training)} turns.")
        for turn, numbers in enumerate(training):
            stepper = Stepper(runner, len(numbers), batch_clips, self.options.compiled, team)
            folders = {number: self.run.replica(number) for number in numbers}
            Loop(folders, self.schedule, stepper, scorer, turn, self.listener).train()
        scored = [
            scorer.score_with_kept_probes({n: self.run.replica(n) for n in numbers}, turn)
            for turn, numbers in enumerate(turns("finished"), start=self.run.recipe.probe.replicas)
        ]
        pacer.finish()
        return bool(training) or any(scored)

    @property
    def _clip_count(self) -> int:
        return sum(map(len, [self.schedule.all_clips, *self.scored.values()]))

    def _batch_clips(self, team: Team) -> int:
        """How many clips of each batch this process takes."""
        # A tiny grid may come several times in one batch.
        most = math.inf if self.schedule.grid_clips else self._clip_count
        return math.ceil(min(self.schedule.batch_clips, most) / team.size)
