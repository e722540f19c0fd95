"""Timers of the real ViT-L: ours from frames to a file, and transformers from pixels to tokens."""

from collections.abc import Callable

import numpy as np
import torch

from benchmarks.harness import Setup
from benchmarks.study_data import VIT_L
from tapjepa.core.data.windows import EVALUATION, ClipId
from tapjepa.core.nn.devices import DTYPES, has_bf16
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.layout import Layout
from tapjepa.core.system.files import write_bytes
from tapjepa.extract.backbone.catalogue import fetch
from tapjepa.extract.backbone.cost import batch_clips, clip_flops, released_architecture
from tapjepa.extract.backbone.model import Backbone, target_slice
from tapjepa.extract.backbone.tokenizer import Tokenizer
from tapjepa.extract.video.clips import Clip
from tapjepa.probe.training.timing import seconds_of

CHECKPOINT = VIT_L["backbone.checkpoint"]
ARCHITECTURE = released_architecture(CHECKPOINT)
PAPER = Recipe().updated({"backbone.checkpoint": CHECKPOINT})

Timer = Callable[[], float]
"""Gives the seconds of one clip."""


def precisions(setup: Setup) -> list[str]:
    return ["fp32"] * (not setup.on_gpu) + ["bf16"] * has_bf16(setup.device)


def tflop(recipe: Recipe) -> float:
    layout = Layout.of(recipe, ARCHITECTURE.encoder.width)
    return (
        clip_flops(ARCHITECTURE, layout, recipe.backbone.blocks(ARCHITECTURE.encoder.depth)) / 1e12
    )


def our_timer(setup: Setup, recipe: Recipe) -> Timer:
    layout, side = Layout.of(recipe, ARCHITECTURE.encoder.width), recipe.clip.resolution
    backbone = Backbone.open(recipe.backbone, setup.device)
    pixels = np.random.default_rng(0).integers(0, 256, (layout.frames, side, side, 3), np.uint8)
    clip = Clip(ClipId(EVALUATION, 0, "noise", "noise", 0), pixels, [0.0] * layout.frames, 0)
    batch = [clip] * batch_clips(layout, setup.device.type)

    def store() -> None:
        for record in Tokenizer(backbone, layout, recipe.window).records(batch):
            write_bytes(setup.scratch / "clip", record.data.tobytes())

    store() if setup.on_gpu else backbone(pixels[None, :2], [1])
    return lambda: seconds_of(store, setup.device, repeats=1) / len(batch)


def peer_timer(setup: Setup, recipe: Recipe) -> Timer:
    """With the recipe's shape, precision and blocks, in batches of our size."""
    from transformers import VJEPA2Model

    layout, side = Layout.of(recipe, ARCHITECTURE.encoder.width), recipe.clip.resolution
    device, precision = setup.device, recipe.backbone.precision
    model = VJEPA2Model.from_pretrained(fetch(CHECKPOINT), crop_size=side).to(device).eval()
    model.encoder.layer = model.encoder.layer[: recipe.backbone.blocks(len(model.encoder.layer))]
    clips, area = batch_clips(layout, device.type), layout.grid**2

    @torch.inference_mode()
    def run(frames: int = layout.frames) -> None:
        with device, torch.autocast(device.type, DTYPES[precision], enabled=precision != "fp32"):
            tokens = model.encoder(torch.zeros(clips, frames, 3, side, side)).last_hidden_state
            if layout.predictor:
                observed = torch.arange(tokens.shape[1]).repeat(clips, 1)
                future = (torch.arange(area) + area * target_slice(frames // 2, 1)).repeat(clips, 1)
                model.predictor(tokens, [observed], [future])

    run(layout.frames if setup.on_gpu else 2)
    return lambda: seconds_of(run, device, repeats=1) / clips
