"""The planned FLOPs and memory of extraction, against counts of the real code at real sizes."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from tapjepa.core.recipe import BackboneSettings, Recipe
from tapjepa.core.store.layout import Layout
from tapjepa.extract.backbone import cost
from tapjepa.extract.backbone.architecture import Architecture
from tapjepa.extract.backbone.checkpoints import Checkpoint
from tapjepa.extract.backbone.cost import (
    batch_clips,
    clip_flops,
    extraction_bytes,
    released_architecture,
)
from tapjepa.extract.backbone.model import Backbone
from tapjepa.extract.backbone.networks import Networks
from tapjepa.extract.backbone.tokenizer import Tokenizer, clips_per_second
from tests.fake_memory import peak_bytes
from tests.simulated_gpu import CUDA, H100, T4
from tests.test_backbone import hollow_checkpoint, load, released_shapes

VIT_G = "vjepa2_1_vitG_384"
MB = 1 << 20


def test_released_names_give_the_sizes_of_their_weights(shared, tmp_path):
    for number, (name, entry) in enumerate(released_shapes(shared).items()):
        checkpoint = hollow_checkpoint(entry, tmp_path / f"{number}.pt")
        expected = Architecture.of(checkpoint, entry["encoder_heads"], entry["predictor_heads"])
        assert released_architecture(name) == expected
        assert released_architecture(name.removesuffix(".pt")) == expected


def test_hub_ids_are_known_and_other_checkpoints_are_not(tmp_path, monkeypatch):
    ids = {"vitl-fpc16-256-ssv2": "vitl", "vith-fpc64-256": "vith", "vitg-fpc64-384": "vitg-384"}
    for suffix, name in ids.items():
        assert released_architecture(f"facebook/vjepa2-{suffix}") == released_architecture(name)
    assert released_architecture("someone/vjepa2-vitl-tuned") is None
    monkeypatch.chdir(tmp_path)
    Path("vitl.pt").touch()
    assert released_architecture("vitl.pt") is None


def test_planning_does_not_import_torch():
    program = (
        "import sys; from tapjepa.extract.backbone.cost import *; "
        "layout = Layout(32, 24, 1664, 8, 0, 'time'); "
        f"print(clip_flops(released_architecture('{VIT_G}'), layout, 48), 'torch' in sys.modules)"
    )
    flops, imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert imported == "False"
    assert float(flops) == pytest.approx(65e12, rel=0.01)


@pytest.mark.parametrize("name", ["tiny_vjepa2", "tiny_vjepa2_1", "tiny_vjepa2_1_distilled"])
@pytest.mark.parametrize(("depth", "predictor"), [(1, True), (0.5, True), (0.5, False)])
def test_flops_are_those_that_torch_counts(shared, name, depth, predictor, monkeypatch):
    backbone = load(shared / "reference/backbone" / f"{name}.pt", depth=depth, predictor=predictor)
    # The counter does not know the CPU's fused attention.
    plain = partial(sdpa_kernel, SDPBackend.MATH)
    monkeypatch.setattr("tapjepa.extract.backbone.model.fastest_attention", plain)
    with FlopCounterMode(display=False) as counter:
        backbone(np.zeros((1, 6, 48, 48, 3), np.uint8), [1.0])
    layout = Layout(6, 3, backbone.architecture.encoder.width, 8, 0, "time", predictor)
    assert clip_flops(backbone.architecture, layout, backbone.blocks) == counter.get_total_flops()


def test_fake_memory_counts_what_is_alive_at_once():
    def work():
        first = torch.empty(MB, device="cuda")
        view = first[:10]
        del first
        (view.new_empty(2 * MB) + 1).half()
        torch.empty(3 * MB, device="cuda")

    assert peak_bytes(work, T4) == (4 + 8 + 8) * MB


@pytest.mark.parametrize(
    ("card", "dtype", "fused"),
    [
        (H100, torch.bfloat16, True),
        (T4, torch.float16, True),
        (T4, torch.float32, True),
        (T4, torch.bfloat16, False),
    ],
)
def test_fake_memory_stores_scores_only_without_a_fused_kernel(card, dtype, fused):
    def work():
        q = torch.empty(1, 4, 4096, 64, device="cuda", dtype=dtype, requires_grad=True)
        F.scaled_dot_product_attention(q, q, q).sum().backward()

    scores = 4 * 4096**2 * dtype.itemsize
    assert (peak_bytes(work, card) < scores / 2) == fused


def extraction_peak(architecture, frames, resolution, card):
    """Of the tokenizer's batches, with an overflow redone before the last of them."""
    with torch.device("meta"):
        checkpoint = Checkpoint(Path("hollow"), Networks(architecture).state_dict(), {})
    layout = Layout(frames, resolution // 16, architecture.encoder.width, 8, 0, "space")

    def extract():
        backbone = Backbone(checkpoint, BackboneSettings(), CUDA)
        assert backbone.networks
        backbone.redo_overflow(torch.zeros(frames, resolution, resolution, 3).byte(), 1.0)
        clips_per_second(Tokenizer(backbone, layout, Recipe().window), batches=1)

    return peak_bytes(extract, card), batch_clips(layout, "cuda")


def assert_planned(architecture, frames, resolution, peak, clips):
    layout = Layout(frames, resolution // 16, architecture.encoder.width, 8, 0, "space")
    planned = extraction_bytes(architecture, layout, architecture.encoder.depth, clips)
    tensors = (planned - cost.CONTEXT_BYTES) / cost.ALLOCATOR_MARGIN
    # The plan errs high for short clips: it gives the predicted slice room in the encoder too.
    assert 0.98 * peak < tensors < 1.15 * peak


def test_vit_g_extracts_and_redoes_an_overflow_in_half_of_a_16_gb_card():
    architecture = released_architecture(VIT_G)
    peak, clips = extraction_peak(architecture, 32, 384, T4)
    assert 2 * 1.9e9 < peak < 8e9
    assert_planned(architecture, 32, 384, peak, clips)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "frames", "resolution"),
    [
        ("vitl", 8, 256),
        ("vitl", 64, 512),
        ("vith", 4, 32),
        ("vjepa2_1_vitg_384", 64, 512),
        ("vjepa2_1_vitb_dist_vitG_384", 32, 384),
    ],
)
def test_the_plan_holds_for_other_models_and_clips(name, frames, resolution):
    architecture = released_architecture(name)
    peak, clips = extraction_peak(architecture, frames, resolution, T4._replace(memory_bytes=1))
    assert_planned(architecture, frames, resolution, peak, clips)
