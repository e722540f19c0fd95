"""Nothing is lost to a kill, a full disk, a damaged chunk or a second job."""

import random
import resource
import time
from functools import partial

import pytest

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tapjepa.probe.training import loop
from tests import jobs
from tests.conftest import copy_of
from tests.toys import cli, flip_a_bit


def save_every_step():
    loop.SAVE_EVERY_SECONDS = 0


def kill_at_random(arguments, progress, kills, rng):
    """Each kill comes a random moment after the job has got somewhere."""
    for _ in range(kills):
        before = progress()
        (job,) = jobs.start(arguments, prepare=save_every_step)
        while job.process.is_alive() and progress() == before:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.03))
        job.process.kill()
        assert job.wait() == -9, job.stderr
    cli(*arguments)


def test_twenty_kills_end_with_the_same_tokens_and_scores(toy, tmp_path):
    rng, calm = random.Random(0), copy_of(toy, tmp_path / "calm")
    more, longer = "cache.draws=40", ("train.epochs=20", "train.token_dropout=0.3")
    cli(*calm.extract(more))
    cli(*calm.train(*longer))

    kill_at_random(toy.extract(more), lambda: len(list(toy.work.rglob("c.*.0"))), 10, rng)
    state = toy.work / "runs/default/replica0/state.pt"
    kill_at_random(toy.train(*longer), lambda: state.exists() and state.stat().st_mtime_ns, 10, rng)
    assert toy.chunks() == calm.chunks()
    assert toy.scores() == calm.scores()


DAMAGE = {
    "flipped bit": flip_a_bit,
    "deleted": lambda path: path.unlink(),
    "emptied": lambda path: path.write_bytes(b""),
    "another clip": lambda path: path.write_bytes(path.with_name("c.2.0").read_bytes()),
}


@pytest.mark.parametrize("compression", ["none", "zstd"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_chunk_is_caught_and_repaired(fresh, capsys, damage, compression):
    extract = fresh.extract(f"cache.compression={compression}")
    cli(*extract)
    whole = fresh.chunks()
    DAMAGE[damage](fresh.work / "tokens.zarr/train/draw0/c.3.0")
    with pytest.raises(TapJepaError, match="P01_101_3"):
        tapjepa.open_tokens(fresh.work, "train").read("P01_101_3", draw=0)
    for arguments in (fresh.train(), ["verify", "--work", fresh.work], fresh.train()):
        with pytest.raises(TapJepaError, match=r"damaged.*P01_101|P01_101.*damaged"):
            cli(*arguments)
    cli(*extract)
    assert "Extracted 1 clips" in capsys.readouterr().err
    assert fresh.chunks() == whole
    cli("verify", "--work", fresh.work)


def test_verify_catches_a_frame_past_the_cut_off(toy, capsys):
    store = TokenStore(Work.open(toy.work))
    clip, row = store.stored_clips()[-1], store.layout.buffer(1)[0]
    store.read_into(clip, row)
    store.layout.record(row)["frame_times"][-1] = 2.52
    store.chunk_path(clip).unlink()
    store.write(clip, row[: store.layout.dtype.itemsize])
    with pytest.raises(TapJepaError, match="1 clips"):
        cli("verify", "--work", toy.work)
    assert "P04_101_3 (evaluation) does not show the window" in capsys.readouterr().err


def no_file_above(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_full_disk_is_named_and_the_same_command_goes_on(trained, fresh):
    for arguments, size in ((fresh.extract(), 1000), (fresh.train(), 100_000)):
        (job,) = jobs.start(arguments, prepare=partial(no_file_above, size))
        assert job.wait() == 1
        assert job.stderr.splitlines()[-1].startswith("Error: Cannot write")
        assert "Traceback" not in job.stderr
        assert not list(fresh.work.rglob("*.partial"))
        cli(*arguments)
    assert fresh.chunks() == trained.chunks()
    assert fresh.scores() == trained.scores()


def test_two_jobs_on_one_work_folder_do_no_harm(trained, fresh):
    for lines in ([fresh.extract(), [*fresh.extract(), "--shard", "0/2"]], [fresh.train()] * 2):
        started = [job for line in lines for job in jobs.start(line)]
        assert [job.wait() for job in started] == [0, 0]
    assert fresh.chunks() == trained.chunks()
    assert fresh.scores() == trained.scores()
