import numpy as np
import pytest
import torch

import tapjepa
from tapjepa.core.store.runs import Run
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tapjepa.probe.replica import Replica
from tapjepa.probe.step import Engine
from tests.toys import cli

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize(("precision", "noise"), [("fp32", 0.01), ("auto", 0.02), ("bf16", 0.05)])
def test_extraction_on_a_gpu_matches_the_cpu(extracted, fresh, precision, noise, capsys):
    cli(*fresh.extract(f"backbone.precision={precision}"), "--device", "cuda")
    assert "Cannot compile" not in capsys.readouterr().err
    ours, theirs = (
        tapjepa.open_tokens(t.work, "test").read("P04_101_3") for t in (fresh, extracted)
    )
    for gpu, cpu in ((ours.encoder, theirs.encoder), (ours.predictor, theirs.predictor)):
        assert np.linalg.norm(gpu - cpu) < noise * np.linalg.norm(cpu)


def test_training_on_a_gpu_matches_the_cpu(trained, toy):
    cli(*toy.train(), "--device", "cuda")
    name = "runs/default/replica1/epoch3.test.npy"
    np.testing.assert_allclose(np.load(toy.work / name), np.load(trained.work / name), atol=0.2)


def test_a_step_never_waits_for_the_gpu(trained):
    run, device = Run.open(Work.open(trained.work), "default"), torch.device("cuda")
    layout = TokenStore(run.work).layout
    engine = Engine(run.recipe, layout, run.classes, device, compiled=False)
    replica = Replica(0, run.recipe, layout.width, run.classes, device)
    records = torch.from_numpy(layout.buffer(2)).to(device)
    torch.cuda.set_sync_debug_mode("error")
    try:
        engine.step([replica], records, np.array([[0, 97, 397]] * 2), None, 2, 1.0)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert replica.loss > 0
