"""The zarr.json of each group and array. Only readers that use zarr itself need them."""

from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

lazy import zarr
lazy from zarr.codecs import Crc32cCodec, ZstdCodec

from tapjepa.core.data.annotations import SPLITS, Split
from tapjepa.core.data.windows import EVALUATION, ClipKey, View
from tapjepa.core.store.index import Place
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.system.files import write_bytes

Elsewhere = dict[str, dict[str, tuple[Split, int]]]
"""By view and id: the shelf and row of each clip that is not in its action's row of its split."""


def write_zarr_nodes(store: TokenStore) -> list[Path]:
    """Write each zarr.json that is missing or wrong, and return their paths."""
    written = []
    for key, document in _documents(store).items():
        path = store.path / key
        if not path.exists() or path.read_bytes() != document:
            write_bytes(path, document)
            written.append(path)
    return written


def _documents(store: TokenStore) -> dict[str, bytes]:
    elsewhere, arrays = _locations(store)
    # Zarr writes to memory, because it would not make the files durable.
    documents: dict[str, Any] = {}
    root = zarr.create_group(zarr.storage.MemoryStore(documents))
    zstd = [ZstdCodec(level=1)] if store.fingerprint["cache.compression"] == "zstd" else []
    for split in SPLITS:
        if not (views := sorted(view for shelf, view in arrays if shelf == split)):
            continue
        attributes: dict[str, Any] = {"narration_ids": _current_ids(store, split)}
        if elsewhere[split]:
            attributes["elsewhere"] = elsewhere[split]
        group = root.create_group(split, attributes=attributes)
        for view in views:
            group.create_array(
                view.name,
                shape=(len(store.index.shelf(split, view).ids), store.layout.dtype.itemsize),
                chunks=(1, store.layout.dtype.itemsize),
                dtype="uint8",
                compressors=[*zstd, Crc32cCodec()],
                # The default separator would cost a folder, and so an inode, for every clip.
                chunk_key_encoding={"name": "default", "separator": "."},
            )
    return {key: document.to_bytes() for key, document in documents.items() if key != "zarr.json"}


def _current_ids(store: TokenStore, split: Split) -> list[str]:
    """The id in each row of a shelf, or "" where the split no longer has that action."""
    shelf = store.index.shelf(split, EVALUATION)
    current = set(store.work.annotations.split(split).row_keys)
    return [key[0] if key in current else "" for key in shelf.row_keys]


def _locations(store: TokenStore) -> tuple[dict[Split, Elsewhere], set[tuple[Split, View]]]:
    """The clips of each split that are elsewhere; and the arrays that have or will have clips."""
    request, arrays = store.work.request, set(store.arrays())
    elsewhere: dict[Split, Elsewhere] = defaultdict(dict)
    planned: dict[ClipKey, Place] = {}
    moments = Counter(
        key[1:]
        for shelves in store.index.shelves.values()
        for shelf in shelves.values()
        for key in shelf.row_keys
    )
    for split, view in request.arrays():
        arrays.add((split, view))
        for clip in request.clips_of(split, view, {}):
            place = own = next(store.index.places(clip))
            if view.kind != "draw" and moments[clip.video_id, clip.start_ns] > 1:
                # Of the actions that share a clip, the first is the one that extracts it.
                place = store.find(clip) or planned.setdefault(clip.key, own)
            arrays.add((place.shelf, view))
            if view.kind != "scan" and (place != own or place.shelf != split):
                elsewhere[split].setdefault(view.name, {})[clip.action_id] = place.shelf, place.row
    return elsewhere, arrays
