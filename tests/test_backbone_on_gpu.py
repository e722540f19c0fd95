"""The backbone's CUDA branch, against its own fp32 tokens on the CPU."""

import pytest
import torch

from tapjepa import TapJepaError
from tapjepa.core.nn.devices import choose_device, describe_device
from tests.gpus import never_waiting
from tests.simulated_gpu import H100, T4, simulated_gpu
from tests.test_backbone import FRAMES, distance, load
from tests.toys import make_checkpoint

GAPS = [1, 0.3]


@pytest.fixture(scope="module")
def overflowing(tmp_path_factory):
    def enlarge(encoder, _):
        encoder["blocks.0.mlp.fc1.weight"] *= 1e3
        encoder["blocks.0.mlp.fc2.weight"] *= 1e3

    return make_checkpoint(tmp_path_factory.mktemp("weights") / "large.pt", change=enlarge)


def on_gpu(checkpoint):
    return load(checkpoint, precision="auto", device="auto")


def test_the_gpu_is_chosen_and_named(gpu):
    assert describe_device(choose_device("auto")) == f"cuda:0 ({gpu.card.name})"
    assert describe_device(choose_device("cpu")) == "cpu"


def test_fp16_tokens_are_near_the_cpus(gpu, checkpoint):
    backbone = on_gpu(checkpoint)
    assert backbone.precision == "fp16"
    for ours, exact in zip(backbone(FRAMES, GAPS), load(checkpoint)(FRAMES, GAPS), strict=True):
        assert ours.is_cuda
        assert 0 < distance(ours, exact) < 0.005


def test_a_launch_never_waits_once_the_weights_are_loaded(gpu, checkpoint):
    backbone, frames = on_gpu(checkpoint), torch.from_numpy(FRAMES).pin_memory()
    first = backbone.launch(frames, GAPS)
    with never_waiting():
        second = backbone.launch(frames, GAPS)
    assert torch.equal(first, second)


def test_an_overflow_is_redone_in_a_precision_that_the_card_has(gpu, overflowing):
    backbone = on_gpu(overflowing)
    assert not backbone.launch(torch.from_numpy(FRAMES), GAPS, 12).isfinite().all()
    assert backbone.redo_precision == ("bf16" if gpu.has_bf16 else "fp32")
    exact = load(overflowing)(FRAMES, GAPS, fps=12)
    for ours, theirs in zip(backbone(FRAMES, GAPS, fps=12), exact, strict=True):
        assert distance(ours, theirs) < (0.04 if gpu.has_bf16 else 1e-4)


@pytest.mark.parametrize("card", [H100, T4])
def test_a_small_card_redoes_block_by_block_with_the_same_tokens(overflowing, card):
    tokens, copies = [], []
    for memory_bytes in (card.memory_bytes, 1):
        with simulated_gpu(card._replace(memory_bytes=memory_bytes)) as simulated:
            backbone, frames = on_gpu(overflowing), torch.from_numpy(FRAMES[0])
            backbone.redo_overflow(frames, 1)
            simulated.waits.clear()
            tokens.append(backbone.redo_overflow(frames, 1).cpu())
            copies.append(simulated.waits.count("a copy to the GPU"))
    assert torch.equal(*tokens)
    assert copies == [0, len(backbone.checkpoint.tensors)]


def test_damaged_weights_are_named(gpu, tmp_path):
    broken = make_checkpoint(
        tmp_path / "nan.pt", change=lambda e, _: e["norm.bias"].fill_(torch.nan)
    )
    with pytest.raises(TapJepaError, match=r"nan\.pt gives non-finite"):
        on_gpu(broken)(FRAMES, GAPS)
