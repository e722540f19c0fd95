"""Deriving a smaller store from a larger one, without the backbone."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tapjepa.core.data.windows import ClipId
from tapjepa.core.errors import TapJepaError
from tapjepa.core.nn.codec import decode, encode
from tapjepa.core.recipe import Recipe, parse_sets
from tapjepa.core.recipe_files import load_recipe
from tapjepa.core.store import lineage
from tapjepa.core.store.editing import follow_editions, open_for_writing
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.lineage import judge
from tapjepa.core.store.tokens import TokenStore, has_store
from tapjepa.core.store.work import STORE_NAME, Work, lock_file
from tapjepa.core.system.console import progress, say
from tapjepa.core.system.files import remove_abandoned
from tapjepa.core.system.locks import locked
from tapjepa.core.system.processes import cores
from tapjepa.extract.plan import Plan

DERIVABLE = (
    "cache.max_tokens",
    "cache.pooling",
    "cache.bits",
    "cache.compression",
    "backbone.predictor",
)
MAX_THREADS = 16


def compact(root: Path, out: Path, sets: Iterable[str]) -> None:
    """Derive a store in `out` from the store in `root`, or bring a derived store up to date."""
    source = TokenStore(Work.open(root))
    if out.resolve() in (source.work.root.resolve(), source.work.home.resolve()):
        raise TapJepaError("--out must be another folder than --work.")
    own = _own_settings(source, out) | parse_sets(sets)
    request = replace(source.work.request, recipe=_compact_recipe(source, own))
    source.require_complete(source.pending(request))
    with locked(lock_file(out, "compact"), f"writing {out}"):
        plan = Plan.of(out, request, source.layout.width)
        plan.require_room()
        kept = {key: value for key, value in source.fingerprint.items() if key not in DERIVABLE}
        derived_from = f"{source.layout.tokens} tokens at {source.layout.bits} bits"
        fingerprint = kept | lineage.token_settings(request.recipe) | {"derived_from": derived_from}
        roots = source.work.data_roots
        store = open_for_writing(out, request, roots, plan.layout, fingerprint, own)
        follow_editions(store, source)
        remove_abandoned(store.path)
        clips = store.pending(request)
        with (
            ThreadPoolExecutor(min(cores(), MAX_THREADS)) as threads,
            progress("Compacting", len(clips), "clip") as bar,
        ):
            for _ in threads.map(partial(_derive, source, store), clips):
                bar.update()
    say(f"Wrote {len(clips):,} clips to {out}." if clips else f"Nothing to do: {out} is complete.")


def _own_settings(source: TokenStore, out: Path) -> dict[str, object]:
    """The settings in which the derived store differs from its source.

    A new store takes the `compact` recipe's, and an existing store keeps what it was given.
    """
    if Work.exists(out):
        work = Work.open(out)
        given = TokenStore(work).header.own_settings if has_store(out / STORE_NAME) else ()
        return {k: v for k, v in work.recipe.flat().items() if k in (*DERIVABLE, *given)}
    default = load_recipe("compact").cache
    smaller: dict[str, object] = {"cache.bits": min(default.bits, source.work.recipe.cache.bits)}
    return smaller if source.layout.pooled else smaller | {"cache.max_tokens": default.max_tokens}


def _compact_recipe(source: TokenStore, own: dict[str, object]) -> Recipe:
    """The source's recipe with these settings, if a store of it can be derived."""
    old = source.work.recipe
    new = old.updated(own)
    problem = f"Cannot derive that from {source.path}"
    before, after = (
        {k: v for k, v in lineage.extraction_settings(recipe).items() if k not in DERIVABLE}
        for recipe in (old, new)
    )
    advice = "Give that setting to `tapjepa extract`, with a new --work."
    judge(before, after).require_current(problem, advice)
    if new.backbone.predictor and not old.backbone.predictor:
        raise TapJepaError(f"{problem}: it has none of the predictor's tokens. {advice}")
    if source.layout.pooled and Layout.of(new, source.layout.width).groups != source.layout.groups:
        raise TapJepaError(f"{problem}: its tokens are already pooled.")
    if new.cache.bits > old.cache.bits:
        raise TapJepaError(f"{problem}: it has only cache.bits={old.cache.bits}.")
    return new


def _derive(source: TokenStore, target: TokenStore, clip: ClipId) -> None:
    buffer = source.layout.buffer(1)
    source.read_into(clip, buffer[0])
    tokens = decode(torch.from_numpy(buffer), source.layout)[:, : target.layout.unpooled_tokens]
    # The record may name another action that shares this clip.
    source.layout.record(buffer[0])["narration_id"] = clip.action_id.encode()
    end = source.layout.dtype.itemsize
    provenance = buffer[0, end - source.layout.provenance.itemsize : end]
    target.write(clip, np.concatenate([encode(tokens, target.layout)[0].numpy(), provenance]))
