"""Token stores that no backbone made."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from tapjepa.core.data.annotations import Actions, Annotations
from tapjepa.core.data.windows import SECOND_NS, View, gap_ns, instants_ns
from tapjepa.core.nn.codec import encode
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.tokens import TokenStore, pending_views
from tapjepa.core.store.work import Work, clip_settings
from tapjepa.core.system.console import progress


def fill_store(
    root: Path,
    annotations: Annotations,
    recipe: Recipe,
    layout: Layout,
    tokens_of: Callable[[View], torch.Tensor],
) -> TokenStore:
    work = Work(root, recipe, annotations, [], frozenset())
    store = TokenStore.create(work, layout, clip_settings(recipe) | {"derived_from": None})
    views = pending_views(work)
    with progress("Writing tokens", len(views), "clip") as bar:
        for view in views:
            gap = gap_ns(recipe.cache.seed, view.narration_id, view.draw)
            times = [
                max(0, ns) / SECOND_NS for ns in instants_ns(view.start_ns - gap, layout.frames)
            ]
            provenance = layout.provenance_bytes(view, gap / SECOND_NS, times, 0, False)
            encoded = encode(tokens_of(view)[None], layout)[0].numpy()
            store.write(view, np.concatenate([encoded, provenance]))
            bar.update()
    return store


def random_store(root: Path, recipe: Recipe, width: int, clips: int) -> TokenStore:
    ids, labels = [f"a{index:06}" for index in range(clips)], np.arange(clips) % 50
    actions = Actions(ids, ids, ids, np.full(clips, 9 * SECOND_NS), labels, labels)
    names = list(map(str, range(50)))
    annotations = Annotations({"train": actions}, names, names, [], [], [], {})
    layout = Layout.of(recipe := recipe.with_sets(["cache.draws=1"]), width)
    tokens = torch.randn(layout.tokens, width)
    return fill_store(root, annotations, recipe, layout, lambda _: tokens)
