"""Token stores that no backbone made."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from tapjepa.core.data.annotations import Actions, Annotations
from tapjepa.core.data.labels import LabelSpace
from tapjepa.core.data.windows import SECOND_NS, ClipId
from tapjepa.core.nn.codec import encode
from tapjepa.core.recipe import Recipe
from tapjepa.core.store import lineage
from tapjepa.core.store.editing import open_for_writing, record_sources
from tapjepa.core.store.header import SourceFile
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.request import Request
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.system.console import progress


def fill_store(
    root: Path, request: Request, layout: Layout, tokens_of: Callable[[ClipId], torch.Tensor]
) -> TokenStore:
    """A store with these tokens [N, D] for each clip. One that is there already is completed."""
    fingerprint = lineage.token_settings(request.recipe) | {"derived_from": None}
    store, window = open_for_writing(root, request, [], layout, fingerprint), request.recipe.window
    videos = request.annotations.video_ids
    record_sources(
        store, {video: SourceFile(content_id=video, kind="none") for video in videos}, ()
    )
    clips = store.pending(request)
    with progress("Writing tokens", len(clips), "clip") as bar:
        for clip in clips:
            cutoff = window.cutoff_ns(clip)
            times = [max(0, ns) / SECOND_NS for ns in window.instants_ns(cutoff)]
            gap = (clip.start_ns - cutoff) / SECOND_NS
            provenance = layout.provenance_bytes(clip, gap, times, 0, False)
            encoded = encode(tokens_of(clip)[None], layout)[0].numpy()
            store.write(clip, np.concatenate([encoded, provenance]))
            bar.update()
    return store


def random_store(root: Path, recipe: Recipe, width: int, clips: int) -> TokenStore:
    """Training actions with one view each, and the same noise in all."""
    ids, labels = [f"a{index:06}" for index in range(clips)], np.arange(clips) % 50
    times = np.full(clips, 9 * SECOND_NS)
    actions = Actions(ids, ids, ids, times, times, {"verb": labels, "noun": labels})
    names = list(map(str, range(50)))
    annotations = Annotations({"train": actions}, LabelSpace({"verb": names, "noun": names}))
    layout = Layout.of(recipe := recipe.with_sets(["cache.draws=0"]), width)
    tokens = torch.randn(layout.tokens, width)
    return fill_store(root, Request(recipe, annotations), layout, lambda _: tokens)
