"""Training on many processes."""

import os
import signal
import subprocess
import threading
import time
from datetime import timedelta
from functools import partial

import pytest
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from tapjepa import TapJepaError
from tapjepa.core.store.work import lock_file
from tapjepa.core.system import job_messages
from tapjepa.core.system.job_messages import JobMessages
from tapjepa.core.system.locks import locked
from tapjepa.core.system.processes import Rank
from tapjepa.probe.models.build_and_run import ProbeRunner
from tapjepa.probe.training import loop, teams
from tapjepa.probe.training.teams import Team
from tests import jobs
from tests.test_training import assert_same_up_to_rounding
from tests.toys import cli, command, spawn


def forbid_process_groups():
    """Also makes the processes compare their places at every batch."""
    dist.init_process_group = dist.all_reduce = None
    teams.STRETCH_BYTES = 1


def test_eight_replicas_give_the_same_bytes_on_1_2_and_4_processes_and_exchange_nothing(toy):
    for processes in (1, 2, 4):
        line = [
            *toy.train("probe.replicas=8", "train.epochs=2"),
            "--run",
            processes,
            "--cache-gb=0",
        ]
        jobs.run(line, processes, prepare=forbid_process_groups)
    assert len(toy.scores("1")) == 8 * 2 * 2
    assert toy.scores("1") == toy.scores("2") == toy.scores("4")


def test_teams_that_split_batches_agree_with_one_process_under_torchrun(trained, toy):
    """Three processes: two train replica 0 together, and the third has replica 1."""
    result = spawn(*toy.train("train.holdout=1"), "--run", "alone", processes=3)
    assert result.returncode == 0, result.stderr
    assert_same_up_to_rounding(toy.work / "runs/alone", trained.work / "runs/alone")


def stop_in_the_second_epoch(patch=setattr):
    save = loop.Loop._save

    def save_and_stop(self, replicas):
        save(self, replicas)
        if replicas[0].steps == 5:
            raise SystemExit(3)

    patch(loop, "SAVE_EVERY_SECONDS", 0)
    patch(loop.Loop, "_save", save_and_stop)


@pytest.mark.parametrize("processes", [2, 4])
def test_a_run_resumes_on_another_number_of_processes(trained, toy, processes):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        stop_in_the_second_epoch(patch.setattr)
        cli(*toy.train())
    said = jobs.run(toy.train(), processes)
    assert "Epoch 1/3" not in said
    assert_same_up_to_rounding(toy.work / "runs/default", trained.work / "runs/default")
    assert processes > 2 or toy.scores() == trained.scores()


def quick_beats():
    job_messages.BEAT_SECONDS = 0.05


def impatient_groups():
    quick_beats()
    teams.LONGEST_SAVE = timedelta(seconds=2)


def test_a_team_outwaits_every_time_out_for_a_lock(toy):
    with locked(lock_file(toy.work, "train-default-0")):
        started = jobs.start(toy.train("probe.replicas=1"), 2, impatient_groups)
        while "Waiting for another job" not in started[0].stderr:
            time.sleep(0.05)
        time.sleep(2.5)
    assert [job.wait() for job in started] == [0, 0], started[1].stderr


def fall_silent(number):
    """A stopped process keeps its sockets open and answers nothing, as one behind a cut link."""

    def stop(*_):
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGSTOP)

    quick_beats()
    if Rank.in_job().number == number:
        loop.Loop._end_epoch = stop


@pytest.mark.parametrize(("silent", "name"), [(1, "process 1"), (0, "the job's first machine")])
def test_a_process_that_falls_silent_ends_the_job_with_an_error(toy, silent, name):
    started = jobs.start(toy.train("probe.replicas=1"), 2, partial(fall_silent, silent))
    other = started[1 - silent]
    try:
        other.process.join(30)
        assert other.process.exitcode == 1
        assert f"has not heard from {name}" in other.stderr
    finally:
        for job in started:
            job.process.kill()


@given(st.integers(1, 16), st.integers(1, 12))
def test_every_replica_has_one_team_and_no_process_is_idle(processes, replicas):
    found = [Team.of(Rank(number, processes), replicas) for number in range(processes)]
    dealt = [team.dealt(range(replicas)) for team in found if team.is_leader]
    assert sorted(replica for some in dealt for replica in some) == list(range(replicas))
    assert 1 <= min(map(len, dealt)) >= max(map(len, dealt)) - 1
    assert sum(team.size for team in found if team.is_leader) == processes
    assert processes > replicas or {team.size for team in found} == {1}


def test_a_fast_process_stays_within_the_page_caches_reach_of_a_slow_one():
    store, read, leads = dist.HashStore(), [0, 0], []
    pacers = [
        teams.Pacer(JobMessages(store, Rank(n, 2)), Rank(n, 2), teams.STRETCH_BYTES)
        for n in range(2)
    ]
    pacers[1].before_reading((0,), 0)

    def work(number):
        for batch in pacers[number].paced((0,), range(20)):
            read[number] = batch
            leads.append(read[0] - read[1])
            time.sleep(0.01 * number)
        pacers[number].finish()

    threads = [threading.Thread(target=work, args=[number]) for number in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert read == [19, 19]
    assert max(leads) <= teams.LEAD_STRETCHES + 1


def test_replicas_that_do_not_fit_at_once_train_in_turns(trained, toy, monkeypatch, capsys):
    room = property(lambda runner: runner.budget(5).least_bytes(2) - 1)
    monkeypatch.setattr(ProbeRunner, "device_bytes", room)
    cli(*toy.train())
    assert "train in 2 turns" in capsys.readouterr().err
    assert_same_up_to_rounding(toy.work / "runs/default", trained.work / "runs/default")


def test_a_mistake_under_the_makefiles_launcher_ends_in_its_own_message(toy):
    line = command(*toy.train("train.epoch=3"), processes=2)
    line[line.index("torch.distributed.run")] = "tapjepa.commands.torchrun"
    result = subprocess.run(line, capture_output=True, text=True)
    assert result.returncode == 1
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("Error: ")


def test_processes_that_cannot_meet_are_refused(toy, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(TapJepaError, match="MASTER_ADDR"):
        cli(*toy.train())
