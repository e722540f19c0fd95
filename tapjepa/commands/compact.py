"""Deriving a smaller store from a larger one, without the backbone."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from tapjepa.core.data.windows import View
from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.nn.codec import decode, encode, pool
from tapjepa.core.recipe import Recipe, differences, load_recipe
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.tokens import TokenStore, pending_views
from tapjepa.core.store.work import Work, clip_settings
from tapjepa.core.system.console import progress, say
from tapjepa.core.system.files import remove_abandoned
from tapjepa.core.system.locks import locked
from tapjepa.core.system.processes import cores
from tapjepa.extract.plan import Plan

MAY_CHANGE = ("cache.max_tokens", "cache.pooling", "cache.bits", "cache.compression", "cache.draws")


def compact(work: Work, out: Path, sets: Iterable[str]) -> None:
    source = TokenStore(work)
    target = replace(work, root=out, recipe=_compact_recipe(source, out, sets))
    source.require_complete(pending_views(replace(target, root=work.root)))
    with locked(target.lock_file("compact"), f"writing {out}"):
        # Whatever clips a skipped video does have are carried over too.
        plan = Plan.of(replace(target, skipped_videos=frozenset()), source.layout.width)
        views = [view for view in plan.pending if source.chunk_path(view).exists()]
        replace(plan, pending=views).require_room()
        origin = f"{source.layout.tokens} tokens at {source.layout.bits} bits"
        fingerprint = source.fingerprint | clip_settings(target.recipe) | {"derived_from": origin}
        store = TokenStore.create(target, plan.layout, fingerprint)
        remove_abandoned(store.path)
        with (
            ThreadPoolExecutor(min(cores(), 16)) as threads,
            progress("Compacting", len(views), "clip") as bar,
        ):
            for _ in threads.map(partial(_derive, source, store), views):
                bar.update()
    say(f"Wrote {len(views):,} clips to {out}." if views else f"Nothing to do: {out} is complete.")


def _compact_recipe(source: TokenStore, out: Path, sets: Iterable[str]) -> Recipe:
    old = source.work.recipe
    if out.resolve() == source.work.root.resolve():
        raise TapJepaError("--out must be another folder than --work.")
    default = load_recipe("compact").cache
    smaller: dict[str, int] = {"cache.bits": min(default.bits, old.cache.bits)}
    if not source.layout.pooled:
        smaller["cache.max_tokens"] = default.max_tokens
    new = old.updated(smaller).with_sets(sets)
    fixed = {k: v for k, v in new.flat("backbone", "clip", "cache").items() if k not in MAY_CHANGE}
    changes = differences(old.flat(), fixed)
    if source.layout.pooled and Layout.of(new, source.layout.width).groups != source.layout.groups:
        changes.append("its tokens are already pooled")
    if new.cache.bits > old.cache.bits or new.cache.draws > old.cache.draws:
        changes.append(f"it has only {old.cache.bits} bits and {old.cache.draws} draws")
    if changes:
        raise TapJepaError(f"Cannot derive that from {source.path}: {first_few(changes, '; ')}.")
    return new


def _derive(source: TokenStore, target: TokenStore, view: View) -> None:
    buffer = source.layout.buffer(1)
    source.read_into(view, buffer[0])
    tokens = pool(decode(torch.from_numpy(buffer), source.layout), target.layout)
    end = source.layout.dtype.itemsize
    provenance = buffer[0, end - source.layout.provenance.itemsize : end]
    target.write(view, np.concatenate([encode(tokens, target.layout)[0].numpy(), provenance]))
