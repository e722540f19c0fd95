"""A token store for EK-100's real annotations, made from the outputs of a simulated recogniser.

The recogniser gives each action one verb and one noun, with full confidence, from its start until
1 s after its stop. The verb is that of a random training action 35% of the time, and the noun 40%.
"""

from dataclasses import replace

import numpy as np
import torch

from benchmarks.harness import Setup
from benchmarks.stores import fill_store
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.data.windows import SECOND_NS, ClipId
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.request import Request
from tapjepa.core.store.work import Work

WRONG = {"verb": 0.35, "noun": 0.4}
CODE_WIDTHS = {"verb": 48, "noun": 72}
SLOTS = 8
# Seven tokens stand for the encoder's, and one for the predictor's.
LAYOUT = Layout(frames=2 * SLOTS - 2, grid=1, width=128, bits=8, max_tokens=0, pooling="time")
SETTINGS = {
    "clip.frames": LAYOUT.frames,
    "clip.fps": LAYOUT.frames / 4,
    "cache.draws": 0,
    "history.enabled": True,
    "probe.heads": 4,
    "probe.blocks": 1,
    "probe.replicas": 2,
    "train.epochs": 8,
    "train.learning_rate": 1e-3,
    "train.weight_decay": 0.1,
}


def recogniser_work(setup: Setup, train_only: bool = False) -> Work:
    """Each token holds what the recogniser says at one of 8 instants of the clip's 4 s.

    Runs train on train alone. With `train_only` there is no validation, and they hold out 15% of
    train's videos, on which designs are chosen. Test actions have no labels, so their tokens are
    empty.
    """
    annotations = read_annotations(setup.shared("data/annotations"))
    rng, train = np.random.default_rng(0), annotations.split("train")
    codes = {f: rng.normal(size=(len(annotations.space.names[f]), CODE_WIDTHS[f])) for f in WRONG}
    videos = {}
    for actions in (train, annotations.split("validation")):
        said = []
        for field, wrong in WRONG.items():
            random = rng.choice(train.annotated[field], len(actions))
            labels = np.where(rng.random(len(actions)) < wrong, random, actions.annotated[field])
            said.append(codes[field][labels])
        for video, rows in actions.rows_by_video().items():
            outputs = np.hstack([some[rows] for some in said])
            videos[video] = actions.start_ns[rows], actions.stop_ns[rows] + SECOND_NS, outputs

    def tokens_of(clip: ClipId) -> torch.Tensor:
        tokens = np.zeros((SLOTS, LAYOUT.width), np.float32)
        tokens[:, -SLOTS:] = 4 * np.eye(SLOTS)
        if clip.video_id in videos:
            starts, stops, outputs = videos[clip.video_id]
            instants = clip.start_ns - SECOND_NS - np.arange(SLOTS)[::-1, None] * SECOND_NS // 2
            shown = (starts <= instants) & (instants < stops)
            tokens[:, :-SLOTS] = shown @ outputs / shown.sum(axis=1, keepdims=True).clip(min=1)
        return torch.from_numpy(tokens)

    recipe = Recipe().updated(SETTINGS | {"train.holdout": 0.15 if train_only else 1})
    if train_only:
        annotations = replace(annotations, splits={"train": train}, layout="plain")
    root = setup.scratch / ("recogniser-train" if train_only else "recogniser")
    return fill_store(root, Request(recipe, annotations), LAYOUT, tokens_of).work
