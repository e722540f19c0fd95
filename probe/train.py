"""The training run: check the store and the run's name, then do what is left to do."""

import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from tapjepa.core.errors import TapJepaError
from tapjepa.core.nn.devices import choose_device, describe_device
from tapjepa.core.store.runs import Run, parse_replicas
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work, lock_file
from tapjepa.core.system.board import Board, job_board
from tapjepa.core.system.console import say
from tapjepa.core.system.files import remove_abandoned
from tapjepa.core.system.locks import locked
from tapjepa.core.system.processes import CACHE_GB, Rank, memory_bytes
from tapjepa.probe.cost import ProbeShape
from tapjepa.probe.loop import EpochListener, Loop
from tapjepa.probe.opening import own_settings_note, run_to_train
from tapjepa.probe.pacing import Pacer
from tapjepa.probe.runner import ProbeRunner
from tapjepa.probe.schedule import Schedule
from tapjepa.probe.scoring import ScoredClips, Scorer, scored_clips
from tapjepa.probe.step import Stepper
from tapjepa.probe.stream import TokenStream
from tapjepa.probe.teams import Team
from tapjepa.probe.tensorboard import TensorBoardLogs


@dataclass(frozen=True)
class Options:
    """The flags of `train-probes`."""

    device: str = "auto"
    replicas: str | None = None
    compiled: bool | None = None
    cache_gb: float = CACHE_GB
    tensorboard: bool = False


def train_probes(work: Work, name: str, sets: Sequence[str], options: Options) -> Run:
    """Train a run, resume it, or bring its scores up to date."""
    if Rank.in_job().total > 1 and "MASTER_ADDR" not in os.environ:
        raise TapJepaError(
            "WORLD_SIZE is set but MASTER_ADDR is not, so the processes cannot meet. Start them "
            "with torchrun, or unset WORLD_SIZE and give each its own --replicas."
        )
    store = TokenStore(work)
    run = run_to_train(work, store, name, sets)
    if run.stored.imported:
        raise TapJepaError(f"Run {name} is another model's scores, and has no probes to train.")
    numbers = parse_replicas(options.replicas, run.recipe.probe.replicas)
    device = choose_device(options.device)
    runner = ProbeRunner(ProbeShape(run.recipe, store.layout, run.classes), device, [work.root])
    say(f"Training on {describe_device(device)} in {runner.precision}.")
    listener = TensorBoardLogs() if options.tensorboard else None
    job = _Job(
        run, store, runner, options, Schedule(run, store), scored_clips(run, store), listener
    )
    job.require_ready(numbers)
    # The name is taken only now that the settings are known to work.
    with locked(lock_file(work.root, "runs")):
        run_to_train(work, store, name, sets).save()
    run = job.run = Run.open(work, run.folder)

    is_first = Rank.in_job().number == 0
    for note in (own_settings_note(run, sets), run.shared_videos_note(), run.newer_data_note()):
        if note and is_first:
            say(note)
    with job_board("train") as board:
        did_work = job.do_my_part(numbers, board)
        board.wait_for_all("done")
    finished = [n for n in numbers if run.replica(n).status() == "finished"]
    if not finished:
        raise TapJepaError("Every replica diverged. Train a new run with a lower learning rate.")
    if is_first:
        lead = "Done" if did_work else "Nothing to do"
        say(f"{lead}: {len(finished)} of {len(numbers)} replicas are trained in {run.folder}.")
    return Run.open(work, run.folder)


@dataclass
class _Job:
    """What every process of a training job knows."""

    run: Run
    store: TokenStore
    runner: ProbeRunner
    options: Options
    schedule: Schedule
    scored: ScoredClips
    listener: EpochListener | None

    def require_ready(self, numbers: list[int]) -> None:
        """Refuse now what would otherwise fail after the run has taken its name."""
        needed = [clip for clips in self.scored.values() for clip in clips]
        if any(self.run.replica(number).status() == "unfinished" for number in numbers):
            needed += [clip for clips in self.schedule.clips.values() for clip in clips]
        self.store.require_complete(self.store.lacking(needed))
        team = Team.of(Rank.in_job(), len(numbers))
        self.runner.budget(self._batch_clips(team)).turns(numbers, self.runner.device_bytes)
        if self.runner.own_class:
            blank = torch.from_numpy(self.store.layout.buffer(2)).to(self.runner.device)
            self.runner.score([self.runner.new_probe(0)], blank, clips_at_once=2)

    def do_my_part(self, numbers: list[int], board: Board) -> bool:
        """Train and score this process's replicas, and tell whether there was anything to do."""
        waiting = [n for n in numbers if self.run.replica(n).status() == "unfinished"]
        waiting = board.from_process(0, "unfinished", waiting)
        team = Team.of(board.rank, len(waiting or numbers))
        mine = sorted(team.dealt(waiting) + team.dealt([n for n in numbers if n not in waiting]))
        with ExitStack() as held:
            for number in mine if team.is_leader else ():
                lock = lock_file(self.run.work.root, f"train-{self.run.name}-{number}")
                held.enter_context(
                    locked(lock, f"training replica {number} of run {self.run.name}")
                )
                remove_abandoned(self.run.replica(number).path, older_than_seconds=0)
            held.enter_context(team.joined(board, self.runner.device))
            # A probe of one's own seeds torch's generators, which belong to the caller.
            held.enter_context(torch.random.fork_rng([], enabled=bool(self.runner.own_class)))
            return self._train_and_score(mine, team, board)

    def _train_and_score(self, mine: list[int], team: Team, board: Board) -> bool:
        runner, layout, batch_clips = self.runner, self.store.layout, self._batch_clips(team)
        room = min(self.options.cache_gb * 1e9, memory_bytes() / 2)
        keep = self._clip_count * layout.dtype.itemsize <= room
        whole_batch_bytes = self.run.recipe.train.batch_clips * layout.dtype.itemsize
        pacer = Pacer(board, Rank() if keep else Rank.on_machine(), whole_batch_bytes)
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
        return sum(map(len, [*self.schedule.clips.values(), *self.scored.values()]))

    def _batch_clips(self, team: Team) -> int:
        """This process's part of a batch."""
        return math.ceil(min(self.run.recipe.train.batch_clips, self._clip_count) / team.size)
