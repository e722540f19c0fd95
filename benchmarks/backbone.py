"""Encoder and predictor with random weights, against transformers (SDPA, bf16 autocast)."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks.harness import Row, Setup
from tapjepa.core.recipe import BackboneSettings
from tapjepa.core.store.layout import Layout
from tapjepa.extract.backbone.architecture import Architecture, Stack
from tapjepa.extract.backbone.checkpoints import Checkpoint
from tapjepa.extract.backbone.cost import clip_flops
from tapjepa.extract.backbone.model import Backbone, target_slice
from tapjepa.extract.backbone.networks import Networks
from tapjepa.extract.backbone.timing import clips_per_second
from tapjepa.extract.backbone.tokenizer import batch_clips
from tapjepa.probe.timing import seconds_of

ARCHITECTURES = {
    "ViT-L": Architecture(
        Stack(1024, 4096, 24, 16), Stack(384, 1536, 12, 12), False, False, 2, 1024
    ),
    "ViT-G": Architecture(Stack(1664, 8192, 48, 26), Stack(384, 1536, 24, 12), True, True, 2, 6656),
}


class Shape(NamedTuple):
    model: str
    frames: int
    resolution: int

    @property
    def layout(self) -> Layout:
        width = ARCHITECTURES[self.model].encoder.width
        return Layout(self.frames, self.resolution // 16, width, 8, 0, "space")

    def __str__(self) -> str:
        return f"{self.model}, {self.frames} frames, {self.resolution} px"


PAPER = Shape("ViT-G", 32, 384)


def random_checkpoint(architecture: Architecture) -> Checkpoint:
    with torch.device("meta"):
        shapes = Networks(architecture).state_dict()
    tensors = {
        name: torch.empty(tensor.shape, dtype=torch.float16).uniform_(-0.03, 0.03)
        + ("norm" in name and name.endswith("weight"))
        for name, tensor in shapes.items()
    }
    return Checkpoint(Path("random"), tensors, {})


@functools.cache
def our_rate(setup: Setup, shape: Shape, compiled: bool | None = None) -> float:
    """From uint8 frames on the host to 8-bit records on the host."""
    settings = BackboneSettings(precision="auto" if setup.on_gpu else "bf16")
    checkpoint = random_checkpoint(ARCHITECTURES[shape.model])
    backbone = Backbone(checkpoint, settings, setup.device, compiled)
    return clips_per_second(backbone, shape.layout, _repeats(setup, shape))


@functools.cache
@torch.inference_mode()
def peer_rate(setup: Setup, shape: Shape) -> float:
    """From normalised pixels on the device to tokens on the device, in batches of our size."""
    from transformers import VJEPA2Config, VJEPA2Model

    architecture, layout, device = ARCHITECTURES[shape.model], shape.layout, setup.device
    config = VJEPA2Config(
        crop_size=shape.resolution,
        hidden_size=architecture.encoder.width,
        num_attention_heads=architecture.encoder.heads,
        num_hidden_layers=architecture.encoder.depth,
        mlp_ratio=(architecture.encoder.hidden + 0.5) / architecture.encoder.width,
        pred_num_hidden_layers=architecture.predictor.depth,
        attn_implementation="sdpa",
    )
    with device:
        model = VJEPA2Model(config).eval()
        clips, area = batch_clips(layout, device), layout.grid**2
        pixels = torch.randn(clips, shape.frames, 3, shape.resolution, shape.resolution)
        observed = torch.arange(layout.encoder_tokens).repeat(clips, 1)
        future = (torch.arange(area) + area * target_slice(shape.frames // 2, 1)).repeat(clips, 1)

    def run() -> None:
        for _ in range(_repeats(setup, shape)):
            with torch.autocast(device.type, torch.bfloat16):
                model.predictor(model.encoder(pixels).last_hidden_state, [observed], [future])

    return clips * _repeats(setup, shape) / seconds_of(run, device)


def _repeats(setup: Setup, shape: Shape) -> int:
    return 8 if setup.on_gpu else 3 if shape.layout.tokens < 2000 else 1


def matrix_flops(setup: Setup) -> float:
    size = 8192 if setup.on_gpu else 4096
    a, b = torch.randn(2, size, size, device=setup.device).bfloat16()
    return 10 * 2 * size**3 / seconds_of(lambda: [a @ b.T for _ in range(10)], setup.device, 3)


def measure(setup: Setup) -> list[Row]:
    limit, rows = matrix_flops(setup), []
    shapes = [Shape("ViT-L", 8, 96), Shape("ViT-L", 8, 256), Shape("ViT-L", 32, 256)]
    for shape in [*shapes[2:], PAPER] if setup.on_gpu else shapes:
        ours, peer = our_rate(setup, shape), peer_rate(setup, shape)
        flops = clip_flops(ARCHITECTURES[shape.model], shape.frames, shape.resolution)
        rows.append(
            {
                "shape": str(shape),
                "ours, clips/s": ours,
                "peer, clips/s": peer,
                "ours / peer": round(ours / peer, 2),
                "limit, clips/s": limit / flops,
                "share of limit": f"{ours * flops / limit:.0%}",
                "matrix TFLOP/s": limit / 1e12,
            }
        )
    return rows
