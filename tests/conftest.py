import gc
import os
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import tapjepa
from tapjepa.core.errors import VideoError
from tapjepa.extract import clips_to_store, footage, survey
from tapjepa.extract.video.workers import Failure
from tests import colours
from tests.gpus import gpu  # noqa: F401
from tests.toys import Toy, cli, make_checkpoint, make_dataset

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


def pytest_configure():
    # Collections should be rare, since a full one walks all of torch's objects for half a second.
    gc.set_threshold(50_000)
    # Tests run side by side, and on inputs too small to gain from threads.
    if "PYTEST_XDIST_WORKER" in os.environ:
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


def skip_unless_ci(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@pytest.fixture(scope="session")
def shared():
    if not (folder := os.environ.get("TAPJEPA_TEST_DATA")):
        skip_unless_ci("TAPJEPA_TEST_DATA does not name the folder with data/ and reference/")
    return Path(folder).absolute()


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("weights") / "tiny.pt")


@pytest.fixture(scope="session")
def extracted(tmp_path_factory, checkpoint):
    """A toy dataset and its work folder. Tests that change either take `toy` instead."""
    folder = tmp_path_factory.mktemp("toy")
    toy = Toy(make_dataset(folder / "data"), folder / "work", checkpoint)
    cli(*toy.extract())
    return toy


@pytest.fixture(scope="session")
def trained(extracted, tmp_path_factory):
    """With the runs `default`, and `alone`, which is trained on train alone."""
    toy = copy_of(extracted, tmp_path_factory.mktemp("trained"))
    cli(*toy.train())
    cli(*toy.train("train.holdout=1"), "--run", "alone")
    return toy


@pytest.fixture(scope="session")
def model(trained):
    return tapjepa.load_model(work=trained.work, device="cpu")


@pytest.fixture(scope="session")
def learnt(tmp_path_factory, checkpoint):
    """The toy that can be learnt, with a finished `default` run. To change it, take `learner`."""
    folder = tmp_path_factory.mktemp("colours")
    data = colours.make_colours(folder / "data")
    toy = Toy(data, folder / "work", checkpoint, tuple(colours.SETTINGS))
    cli(*toy.extract())
    cli(*toy.train())
    return toy


@pytest.fixture
def learner(learnt, tmp_path, no_workers):
    return copy_of(learnt, tmp_path)


def run_tasks_here(tasks, *_):
    for task in tasks:
        try:
            yield from task.run(lambda: None)
        except (VideoError, OSError) as error:
            yield Failure(task.video_id, str(error))


@pytest.fixture
def no_workers(monkeypatch):
    """Decode in this process, which spares an extraction two interpreters, and a report five."""
    for module in (survey, clips_to_store, footage):
        monkeypatch.setattr(module, "run_tasks", run_tasks_here)


def copy_of(toy, folder):
    data, work = (shutil.copytree(old, folder / old.name) for old in (toy.data, toy.work))
    return replace(toy, data=data, work=work)


@pytest.fixture
def toy(extracted, tmp_path, no_workers):
    return copy_of(extracted, tmp_path)


@pytest.fixture
def fresh(toy):
    """The toy dataset, not yet extracted."""
    shutil.rmtree(toy.work)
    return toy
