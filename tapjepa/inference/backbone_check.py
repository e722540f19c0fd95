"""Checking a checkpoint on one's own video: how near its predictor comes to the real future."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from tapjepa.core.data.windows import SECOND_NS
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import Recipe, Rescale
from tapjepa.core.store.layout import SLICE_FRAMES
from tapjepa.core.system.console import format_table, progress
from tapjepa.extract.backbone.model import Backbone, target_slice
from tapjepa.extract.footage import Footage, start_ns
from tapjepa.extract.video.clips import Cutter
from tapjepa.inference.times import clips_needed

REPEAT = "repeat the last slice"


def check_backbone(video: Path, at: Sequence[float], recipe: Recipe, device: str) -> str:
    """A table of `predictor_errors`."""
    errors = predictor_errors(video, at, recipe, device)
    rows = [[rescale, name, f"{error:.3f}"] for (rescale, name), error in errors.items()]
    table = format_table([["positions", "prediction", "error"], *rows], text_columns=2)
    return f"Mean absolute error against the layer-normed tokens of the real future\n{table}"


def predictor_errors(
    video: Path, at: Sequence[float], recipe: Recipe, device: str
) -> dict[tuple[str, str], float]:
    """The mean error for each position setting and each way to predict.

    The tokens of the real future come from encoding a longer clip.
    """
    footage, window = Footage(video), recipe.window
    frames, gap, fps = window.frames, recipe.clip.gap, recipe.clip.fps
    longer = replace(
        window, frames=SLICE_FRAMES * (target_slice(frames // SLICE_FRAMES, gap, fps) + 1)
    )
    ahead_ns = longer.span_ns - window.span_ns
    latest = footage.end_seconds + gap - ahead_ns / SECOND_NS
    if latest < gap:
        raise TapJepaError(f"{video} is too short to show both a clip and its future.")
    spread = np.linspace(min(frames / fps + gap, latest), latest, 5)[1:-1]
    times = at or np.unique(spread.round(3) - 1e-3).tolist()
    starts = sorted(start_ns(seconds, window) + ahead_ns for seconds in times)
    wanted = list(clips_needed(enumerate(starts), longer, None, 0))

    # The predictor aims at the last block's tokens.
    whole = {"backbone.depth": 1, "backbone.predictor": True}
    backbone = Backbone.open(recipe.updated(whole).backbone, device, compiled=False)
    if backbone.architecture.distilled:
        raise TapJepaError(
            "This check does not apply to a distilled model: its predictor aims at its teacher's "
            "tokens, which its own encoder does not give."
        )
    settings = get_args(Rescale) if backbone.architecture.version_2_1 else ("none",)
    tokens, errors = _distinct_mask_tokens(backbone), defaultdict(list)
    with progress("Predicting", len(starts) * len(settings), "clip") as bar:
        for clip in footage.clips(Cutter(longer, recipe.clip.resolution, may_flip=False), wanted):
            for rescale in settings:
                for token, name in tokens.items():
                    varied = backbone.with_settings(mask_token=token, rescale_positions=rescale)
                    observed, predicted = varied(clip.pixels[None, :frames], [gap], fps)
                    if token == 0:
                        count = predicted.shape[1]
                        future = _normed(varied(clip.pixels[None], [0], fps)[0][:, -count:])
                        repeated = _normed(observed[:, -count:])
                        errors[rescale, REPEAT].append(F.l1_loss(repeated, future).item())
                    errors[rescale, name].append(F.l1_loss(predicted, future).item())
                bar.update()
    return {key: float(np.mean(values)) for key, values in errors.items()}


def _distinct_mask_tokens(backbone: Backbone) -> dict[int, str]:
    """The index and name of each distinct mask token. The untrained ones are all zero."""
    equal = defaultdict(list)
    for index, token in enumerate(backbone.networks.predictor.mask_tokens):
        equal[tuple(token.flatten().tolist())].append(index)
    return {same[0]: f"mask token {','.join(map(str, same))}" for same in equal.values()}


def _normed(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:])
