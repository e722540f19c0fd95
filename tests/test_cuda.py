"""The CUDA branch, on the real card where there is one, and otherwise on two simulated ones."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

import tapjepa
from tapjepa.core.data.labels import Classes
from tapjepa.core.recipe_files import load_recipe
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.runs import open_runs
from tapjepa.probe.models.attentive import AttentiveProbe
from tapjepa.probe.models.build_and_run import ProbeRunner
from tapjepa.probe.models.shape import ProbeShape
from tapjepa.probe.training import replica as replica_module
from tapjepa.probe.training.replica import Replica
from tapjepa.probe.training.step import Batch, Stepper
from tapjepa.probe.training.timing import random_batch
from tests.fake_memory import peak_bytes
from tests.gpus import never_waiting
from tests.simulated_gpu import H100, T4, simulated_gpu
from tests.test_processes import stop_in_the_second_epoch
from tests.test_submission import assert_valid
from tests.test_training import distance_ratio, log_of, spoil_gradients
from tests.toys import cli, make_checkpoint, printed

CUDA = ("--device", "cuda")


def test_extraction_on_a_gpu_matches_the_cpu(extracted, fresh, gpu, capsys):
    cli(*fresh.extract("backbone.precision=auto"), *CUDA)
    said = capsys.readouterr().err
    assert said.splitlines()[0] == f"Extracting on cuda:0 ({gpu.card.name}) in fp16."
    assert "Cannot compile" not in said
    assert fresh.chunks().keys() == extracted.chunks().keys()
    ours, theirs = (tapjepa.open_tokens(toy.work, "validation") for toy in (fresh, extracted))
    for name in (name for name in ours.narration_ids if not name.endswith("_0")):
        on_gpu, on_cpu = (
            np.vstack([c.encoder, c.predictor]) for c in (ours.read(name), theirs.read(name))
        )
        assert np.linalg.norm(on_gpu - on_cpu) < 0.01 * np.linalg.norm(on_cpu)


def test_a_clip_that_overflows_is_redone(fresh, gpu, tmp_path, capsys):
    def enlarge(encoder, _):
        encoder["blocks.0.mlp.fc1.weight"] *= 1e3
        encoder["blocks.0.mlp.fc2.weight"] *= 1e3

    large = replace(fresh, checkpoint=make_checkpoint(tmp_path / "large.pt", change=enlarge))
    cli(*large.extract("backbone.precision=auto"), *CUDA, "--shard=0/8")
    assert f"were redone in {'bf16' if gpu.has_bf16 else 'fp32'}" in capsys.readouterr().err


def test_training_resumes_and_matches_the_cpu(trained, toy, gpu, capsys):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        stop_in_the_second_epoch(patch.setattr)
        cli(*toy.train(), *CUDA)
    precision = "bf16" if gpu.has_bf16 else "fp16"
    assert capsys.readouterr().err.startswith(
        f"Training on cuda:0 ({gpu.card.name}) in {precision}."
    )
    cli(*toy.train(), *CUDA)
    assert distance_ratio(toy.work / "runs/default", trained.work / "runs/default") < 0.15
    norms = [[step["gradient_norm"] for step in log_of(t, "steps")] for t in (toy, trained)]
    assert norms[0] == pytest.approx(norms[1], rel=0.05)
    assert_valid(toy.submit(), [f"P04_101_{index}" for index in range(4)])


def test_a_nan_gradient_and_an_overflowing_loss_scale_only_skip_steps(toy, gpu, monkeypatch):
    monkeypatch.setattr(replica_module, "FIRST_LOSS_SCALE", 2.0**40)
    spoil_gradients(monkeypatch, lambda replica: replica.steps == 6)
    cli(*toy.train("probe.replicas=1", "probe.blocks=1"), *CUDA)
    skipped = [step["step"] for step in log_of(toy, "steps") if step["gradient_norm"] is None]
    assert skipped == ([7] if gpu.has_bf16 else [1, 7])
    assert (
        json.loads((toy.work / "runs/default/replica0/outcome.json").read_text())["diverged"]
        is False
    )


def test_the_loss_scale_halves_on_overflow_and_doubles_after_a_long_stretch():
    scale, factors = replica_module.LossScale(torch.device("cpu")), []
    for is_finite in [True] * 199 + [False] + [True] * 400:
        scale.update(torch.tensor(is_finite))
        factors.append(float(scale.factor))
    assert [factors[n] for n in (198, 199, 398, 399, 598, 599)] == [
        1024,
        512,
        512,
        1024,
        1024,
        2048,
    ]


@pytest.mark.parametrize(
    "sets",
    [
        [],
        [
            "train.token_dropout=0.5",
            "probe.action_head=composed",
            "train.loss=balanced_softmax",
            "history.enabled=true",
        ],
    ],
    ids=["default", "every-table"],
)
def test_a_step_never_waits_for_the_gpu(trained, gpu, sets):
    (run,) = open_runs(trained.work, ["default"])
    shape = ProbeShape(run.recipe.with_sets(sets), run.store.layout, run.classes)
    runner = ProbeRunner(shape, gpu.device)
    stepper, replica = Stepper(runner, 1, 2, compiled=False), Replica(0, runner)
    batch = random_batch(shape, 2, gpu.device)
    with never_waiting():
        for _ in range(2):
            stepper.step([replica], batch, 1.0)
    replica.read_losses()
    assert replica.step_log[0].loss > replica.step_log[1].loss > 0


def test_predict_and_the_timed_check(learnt, gpu):
    video = learnt.video("test0")
    ours, theirs = (
        tapjepa.predict(video, [1.875, 4.875], work=learnt.work, device=d) for d in ("cuda", "cpu")
    )
    for on_gpu, on_cpu in zip(ours, theirs, strict=True):
        assert on_gpu.action[0].name == on_cpu.action[0].name
        assert on_gpu.action[0].probability == pytest.approx(on_cpu.action[0].probability, abs=0.02)
    out = printed(*learnt.extract(verb="check"), "--time", *CUDA)
    assert "clips/s on cuda:0" in out
    assert f"clips/s in {'bf16' if gpu.has_bf16 else 'fp16'}" in out


def test_a_model_on_the_second_card_predicts_in_any_thread(learnt):
    video, times = learnt.video("test0"), [1.875, 4.875]
    with simulated_gpu(T4, H100), ThreadPoolExecutor(1) as thread:
        model = tapjepa.load_model(work=learnt.work, device="cuda:1")
        assert thread.submit(torch.cuda.current_device).result() == 0
        assert thread.submit(model.predict, video, times).result() == model.predict(video, times)


def test_training_runs_on_the_second_card_in_that_cards_precision(toy, capsys):
    with simulated_gpu(T4, H100):
        cli(*toy.train("probe.replicas=1", "probe.blocks=1"), "--device", "cuda:1")
    assert capsys.readouterr().err.startswith(f"Training on cuda:1 ({H100.name}) in bf16.")
    assert all(step["gradient_norm"] > 0 for step in log_of(toy, "steps"))


@pytest.mark.parametrize(
    ("name", "card", "replicas", "turns"),
    [
        ("compact", T4, 8, 2),
        ("full", H100._replace(memory_bytes=24 * 10**9), 1, 1),
        ("paper", H100._replace(memory_bytes=24 * 10**9), 1, 1),
        ("full", H100, 8, 1),
    ],
    ids=["compact-T4", "full-8x24GB", "paper-8x24GB", "full-H100"],
)
def test_training_at_the_real_sizes_fits_the_card(name, card, replicas, turns, monkeypatch):
    """`replicas` are those of one process. Two batches are on the device at once."""
    recipe = load_recipe(name)
    counts = {
        field: np.ones(size, int) for field, size in (("verb", 97), ("noun", 300), ("action", 3806))
    }
    shape = ProbeShape(
        recipe, Layout.of(recipe, 1664), Classes(counts, [divmod(n, 300) for n in range(3806)])
    )

    def hollow_probe(runner, seed):
        with torch.device("meta"):
            return AttentiveProbe(recipe.probe, 1664, shape.sizes).to("cuda")

    def train():
        runner = ProbeRunner(shape, torch.device("cuda", 0))
        groups = runner.budget(128).turns(list(range(replicas)), runner.device_bytes)
        assert len(groups) == turns
        stepper = Stepper(runner, len(groups[0]), 128, compiled=False)
        assert not stepper.micro.recompute
        training = [Replica(number, runner) for number in groups[0]]
        size = (128, shape.stored.buffer(0).shape[1])
        held = [torch.empty(size, dtype=torch.uint8, device="cuda") for _ in range(2)]
        clips = stepper.micro.clips
        batch = Batch(held[0][:clips], np.zeros((clips, 3), np.int64), None, 128)
        # The first step makes the optimisers' state.
        stepper.step(training, batch._replace(records=held[0][:0]), 1.0)
        stepper.step(training[:1], batch, 1.0)

    monkeypatch.setattr(ProbeRunner, "new_probe", hollow_probe)
    assert 0.4 * card.memory_bytes < peak_bytes(train, card) < 0.92 * card.memory_bytes
