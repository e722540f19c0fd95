"""A token store for all the real annotation rows, made from the labels of earlier actions."""

from collections import defaultdict

import numpy as np
import torch

from benchmarks.harness import Setup
from benchmarks.stores import fill_store
from tapjepa.core.data.annotation_files import read_annotations
from tapjepa.core.data.windows import SECOND_NS, View
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.work import Work

RECENT, CONTEXT = 8, 40
LAYOUT = Layout(frames=2 * RECENT, grid=1, width=128, bits=8, max_tokens=0, pooling="space")


def label_work(setup: Setup) -> Work:
    """One token for each of the last 8 actions that began at least 1 s earlier, and one for the
    mean of the last 40. Test actions have no labels, so their tokens hold no history.
    """
    annotations = read_annotations(setup.shared("data/annotations"))
    rng = np.random.default_rng(0)
    verb_codes, noun_codes = rng.normal(size=(97, 40)), rng.normal(size=(300, 72))
    rows = defaultdict(list)
    for actions in map(annotations.split, ("train", "validation")):
        for video, *row in zip(
            actions.video_ids, actions.start_ns, actions.verbs, actions.nouns, strict=True
        ):
            rows[video].append(row)
    videos = {video: np.array(sorted(history)).T for video, history in rows.items()}

    def tokens_of(view: View) -> torch.Tensor:
        history = videos.get(view.video_id, np.zeros((3, 0), int))
        known = np.searchsorted(history[0], view.start_ns - SECOND_NS, side="right")
        starts, verbs, nouns = history[:, :known][:, ::-1][:, :CONTEXT]
        codes = np.hstack([verb_codes[verbs], noun_codes[nouns]])
        ages = np.log((view.start_ns - starts[:RECENT, None]) / SECOND_NS)
        tokens = np.zeros((RECENT + 1, LAYOUT.width), np.float32)
        tokens[: len(ages), :112] = codes[:RECENT]
        tokens[: len(ages), 112:119] = np.cos(ages * np.arange(1, 8) / 2)
        tokens[RECENT, :112] = 2 * codes.sum(axis=0) / max(len(codes), 1)
        tokens[:, 119:] = 4 * np.eye(RECENT + 1)
        return torch.from_numpy(tokens)

    recipe = Recipe().with_sets(["cache.draws=1"])
    return fill_store(setup.scratch / "labels", annotations, recipe, LAYOUT, tokens_of).work
