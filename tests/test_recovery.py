"""Nothing is lost to a kill, a full disk, a damaged chunk or a second job."""

import multiprocessing
import random
import resource
import subprocess
import time

import pytest

import tapjepa
from tapjepa import TapJepaError
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tapjepa.probe import loop
from tests.conftest import copy_of
from tests.toys import cli, command, spawn


def run_saving_every_step(arguments):
    loop.SAVE_EVERY_SECONDS = 0
    cli(*arguments)


def kill_at_random(arguments, progress, kills, rng):
    """Each kill comes a random moment after the job has got somewhere."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [__name__, "torch._dynamo", "zarr", "tapjepa.extract.backbone.tokenizer"]
    )
    for _ in range(kills):
        before, job = progress(), context.Process(target=run_saving_every_step, args=[arguments])
        job.start()
        while job.is_alive() and progress() == before:
            time.sleep(0.002)
        time.sleep(rng.uniform(0, 0.03))
        job.kill()
        job.join()
        assert job.exitcode == -9
    cli(*arguments)


def test_twenty_kills_end_with_the_same_tokens_and_scores(toy, tmp_path):
    rng, calm = random.Random(0), copy_of(toy, tmp_path / "calm")
    more, longer = "cache.draws=100", ("train.epochs=30", "train.token_dropout=0.3")
    cli(*calm.extract(more))
    cli(*calm.train(*longer))

    kill_at_random(toy.extract(more), lambda: len(list(toy.work.rglob("c.*.0"))), 10, rng)
    state = toy.work / "runs/default/replica0/state.pt"
    kill_at_random(toy.train(*longer), lambda: state.exists() and state.stat().st_mtime_ns, 10, rng)
    assert toy.chunks() == calm.chunks()
    assert toy.scores() == calm.scores()


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 4
    path.write_bytes(content)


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
    view, row = store.stored_views("test", -1)[-1], store.layout.buffer(1)[0]
    store.read_into(view, row)
    store.layout.record(row)["frame_times"][-1] = 2.52
    store.chunk_path(view).unlink()
    store.write(view, row[: store.layout.dtype.itemsize])
    with pytest.raises(TapJepaError, match="1 clips"):
        cli("verify", "--work", toy.work)
    assert "P04_101_3 (evaluation) does not show the window" in capsys.readouterr().err


def test_a_full_disk_is_named_and_the_same_command_goes_on(trained, fresh):
    def no_file_above(size):
        return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))

    for arguments, size in ((fresh.extract(), 1000), (fresh.train(), 100_000)):
        result = spawn(*arguments, preexec_fn=no_file_above(size))
        assert result.returncode == 1
        assert result.stderr.splitlines()[-1].startswith("Error: Cannot write")
        assert "Traceback" not in result.stderr
        assert not list(fresh.work.rglob("*.partial"))
        cli(*arguments)
    assert fresh.chunks() == trained.chunks()
    assert fresh.scores() == trained.scores()


def test_two_jobs_on_one_work_folder_do_no_harm(trained, fresh):
    for lines in ([fresh.extract(), [*fresh.extract(), "--shard", "0/2"]], [fresh.train()] * 2):
        jobs = [subprocess.Popen(command(*line)) for line in lines]
        assert [job.wait(300) for job in jobs] == [0, 0]
    assert fresh.chunks() == trained.chunks()
    assert fresh.scores() == trained.scores()
