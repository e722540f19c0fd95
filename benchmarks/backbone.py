"""Encoder and predictor with random weights, against transformers with SDPA."""

import functools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.harness import Row, Setup, in_turn, ratio_range
from tapjepa.core.nn import block
from tapjepa.core.nn.devices import DTYPES, has_bf16
from tapjepa.core.recipe import BackboneSettings, Recipe
from tapjepa.core.store.layout import Layout
from tapjepa.extract.backbone.architecture import Architecture, Stack
from tapjepa.extract.backbone.checkpoints import Checkpoint
from tapjepa.extract.backbone.cost import batch_clips, clip_flops
from tapjepa.extract.backbone.model import Backbone, target_slice
from tapjepa.extract.backbone.networks import Networks
from tapjepa.extract.backbone.tokenizer import Tokenizer, clips_per_second
from tapjepa.probe.training.timing import seconds_of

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

    @property
    def flops(self) -> float:
        architecture = ARCHITECTURES[self.model]
        return clip_flops(architecture, self.layout, architecture.encoder.depth)

    def __str__(self) -> str:
        return f"{self.model}, {self.frames} frames, {self.resolution} px"


PAPER = Shape("ViT-G", 32, 384)


@functools.cache
def random_checkpoint(architecture: Architecture) -> Checkpoint:
    with torch.device("meta"):
        shapes = Networks(architecture).state_dict()
    # A CPU would take a minute to draw ViT-G's weights.
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensors = {
        name: torch.empty_like(tensor, dtype=torch.float16, device=device)
        .uniform_(-0.03, 0.03)
        .cpu()
        + ("norm" in name and name.endswith("weight"))
        for name, tensor in shapes.items()
    }
    return Checkpoint(Path("random"), tensors, {})


def precision_of(setup: Setup) -> str:
    """The peer's, which on a CPU is also ours."""
    if has_bf16(setup.device):
        return "bf16"
    return "fp16" if setup.on_gpu else "fp32"


def our_timer(setup: Setup, shape: Shape) -> Callable[[], float]:
    """Gives clips/s from uint8 frames on the host to 8-bit records on the host."""
    checkpoint = random_checkpoint(ARCHITECTURES[shape.model])
    backbone = Backbone(checkpoint, BackboneSettings(), setup.device)
    tokenizer = Tokenizer(backbone, shape.layout, Recipe().window)
    return partial(clips_per_second, tokenizer, _batches(setup, shape))


def our_rate(setup: Setup, shape: Shape) -> float:
    return our_timer(setup, shape)()


def peer_pass(shape: Shape, device: torch.device, clips: int, attention: str) -> Callable[[], None]:
    """From normalised pixels on the device to tokens on the device."""
    from transformers import VJEPA2Config, VJEPA2Model

    architecture, layout = ARCHITECTURES[shape.model], shape.layout
    config = VJEPA2Config(
        crop_size=shape.resolution,
        hidden_size=architecture.encoder.width,
        num_attention_heads=architecture.encoder.heads,
        num_hidden_layers=architecture.encoder.depth,
        mlp_ratio=(architecture.encoder.hidden + 0.5) / architecture.encoder.width,
        pred_num_hidden_layers=architecture.predictor.depth,
        attn_implementation=attention,
    )
    with device:
        model, area = VJEPA2Model(config).eval().requires_grad_(False), layout.grid**2
        pixels = torch.randn(clips, shape.frames, 3, shape.resolution, shape.resolution)
        observed = torch.arange(layout.encoder_tokens).repeat(clips, 1)
        future = (torch.arange(area) + area * target_slice(shape.frames // 2, 1)).repeat(clips, 1)
    return lambda: model.predictor(model.encoder(pixels).last_hidden_state, [observed], [future])


def peer_timer(setup: Setup, shape: Shape) -> Callable[[], float]:
    """Gives clips/s in batches of our size."""
    device, precision = setup.device, precision_of(setup)
    clips, batches = batch_clips(shape.layout, device.type), _batches(setup, shape)
    one_batch = peer_pass(shape, device, clips, "sdpa")

    @torch.inference_mode()
    def run() -> None:
        with torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
            for _ in range(batches):
                one_batch()

    run()
    return lambda: clips * batches / seconds_of(run, device, repeats=1)


def peer_flops(setup: Setup, shape: Shape) -> float:
    """Counted on a real pass, since the peer reads its masks' values."""
    one_clip = peer_pass(shape, setup.device, 1, "eager")
    with FlopCounterMode(display=False) as counter:
        one_clip()
    return counter.get_total_flops()


def _batches(setup: Setup, shape: Shape) -> int:
    return 4 if setup.on_gpu else 1


def matrix_flops(setup: Setup) -> float:
    size = 8192 if setup.on_gpu else 2048
    a, b = torch.randn(2, size, size, device=setup.device).to(DTYPES[precision_of(setup)])
    return 10 * 2 * size**3 / seconds_of(lambda: [a @ b.T for _ in range(10)], setup.device, 3)


def measure(setup: Setup) -> list[Row]:
    limit, rows = matrix_flops(setup), []
    shapes = [Shape("ViT-L", 8, 96), Shape("ViT-L", 8, 256), Shape("ViT-L", 32, 256)]
    has_own_kernel = not setup.on_gpu and precision_of(setup) == "bf16"
    for shape in [*shapes[2:], PAPER] if setup.on_gpu else shapes:
        timers = {"ours": our_timer(setup, shape), "peer": peer_timer(setup, shape)}
        if has_own_kernel:
            timers["plain"] = patch.object(block, "attend", scaled_dot_product_attention)(
                timers["ours"]
            )
        rates = in_turn(timers)
        row = {
            "shape": f"{shape}, {precision_of(setup)}",
            "ours, clips/s": median(rates["ours"]),
            "peer, clips/s": median(rates["peer"]),
            "ours / peer": ratio_range(rates["ours"], rates["peer"]),
            "our TFLOP": shape.flops / 1e12,
            "peer's TFLOP": peer_flops(setup, shape) / 1e12,
            "fraction of the matrix rate": f"{median(rates['ours']) * shape.flops / limit:.0%}",
            "matrix TFLOP/s": limit / 1e12,
        }
        if has_own_kernel:
            row["with torch's attention / peer"] = ratio_range(rates["plain"], rates["peer"])
        rows.append(row)
    return rows
