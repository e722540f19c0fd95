"""Checking a checkpoint on one's own video: how near its predictor comes to the real future."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from tapjepa.core.data.windows import EVALUATION_GAP_NS, FPS, SECOND_NS
from tapjepa.core.errors import TapJepaError
from tapjepa.core.recipe import Recipe, Rescale
from tapjepa.core.store.layout import SLICE_FRAMES
from tapjepa.core.system.console import progress
from tapjepa.extract.backbone.model import Backbone, target_slice
from tapjepa.extract.footage import clips_before, duration_seconds, source_at, start_ns

GAP_SECONDS = EVALUATION_GAP_NS / SECOND_NS
REPEAT = "repeat the last slice"


def foresight_table(video: Path, at: Sequence[float], recipe: Recipe, device: str) -> str:
    errors = predictor_errors(video, at, recipe, device)
    lines = ["Mean absolute error against the layer-normed tokens of the real future"]
    lines += [f"{'positions':<11}{'prediction':<36}error"]
    lines += [f"{rescale:<11}{name:<36}{error:.3f}" for (rescale, name), error in errors.items()]
    return "\n".join(lines)


def predictor_errors(
    video: Path, at: Sequence[float], recipe: Recipe, device: str
) -> dict[tuple[str, str], float]:
    """For each position setting and way to predict. The future's tokens come from a longer clip."""
    source, frames = source_at(video), recipe.clip.frames
    longer = SLICE_FRAMES * (target_slice(frames // SLICE_FRAMES, GAP_SECONDS) + 1)
    ahead_ns = (longer - frames) * SECOND_NS // FPS
    latest = duration_seconds(source) + GAP_SECONDS - ahead_ns / SECOND_NS
    if latest < GAP_SECONDS:
        raise TapJepaError(f"{video} is too short to show both a clip and its future.")
    spread = np.linspace(min(frames / FPS + GAP_SECONDS, latest), latest, 5)[1:-1]
    starts = [start_ns(seconds) + ahead_ns for seconds in at or np.unique(spread.round(3) - 1e-3)]

    backbone = Backbone.open(recipe.backbone, device, compiled=False)
    if backbone.architecture.distilled:
        raise TapJepaError(
            "This check does not apply to a distilled model: its predictor aims at its teacher's "
            "tokens, which its own encoder does not give."
        )
    settings = get_args(Rescale) if backbone.architecture.version_2_1 else ("none",)
    tokens = _distinct_mask_tokens(backbone)
    long_recipe = recipe.model_copy(
        update={"clip": recipe.clip.model_copy(update={"frames": longer})}
    )
    errors = defaultdict(list)
    with progress("Predicting", len(starts) * len(settings), "clip") as bar:
        for clip in clips_before(source, starts, long_recipe):
            for rescale in settings:
                for token, name in tokens.items():
                    update = {"mask_token": token, "rescale_positions": rescale}
                    backbone.settings = recipe.backbone.model_copy(update=update)
                    observed, predicted = backbone(clip.pixels[None, :frames], [GAP_SECONDS])
                    if token == 0:
                        count = predicted.shape[1]
                        future = _normed(backbone(clip.pixels[None], [0])[0][:, -count:])
                        repeated = _normed(observed[:, -count:])
                        errors[rescale, REPEAT].append(F.l1_loss(repeated, future).item())
                    errors[rescale, name].append(F.l1_loss(predicted, future).item())
                bar.update()
    return {key: float(np.mean(values)) for key, values in errors.items()}


def _distinct_mask_tokens(backbone: Backbone) -> dict[int, str]:
    """Untrained mask tokens are all zero, so one of them stands for the rest."""
    equal = defaultdict(list)
    for index, token in enumerate(backbone.networks.predictor.mask_tokens):
        equal[tuple(token.flatten().tolist())].append(index)
    return {same[0]: f"mask token {','.join(map(str, same))}" for same in equal.values()}


def _normed(tokens: Tensor) -> Tensor:
    return F.layer_norm(tokens, tokens.shape[-1:])
