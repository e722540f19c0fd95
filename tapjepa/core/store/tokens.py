"""The token store: Zarr v3, one array for each split and draw, one chunk for each clip.

A clip is done exactly when its chunk exists, because a chunk gets its name only once its bytes
are on disk. So there is no index that could disagree with the data.
"""

import errno
import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numcodecs import CRC32C, Zstd

from tapjepa.core.data.annotations import Mask, Split
from tapjepa.core.data.windows import View, draw_name, has_legal_frame, make_views, split_draws
from tapjepa.core.errors import StoreError, first_few
from tapjepa.core.recipe import differences
from tapjepa.core.store.layout import Bytes, Layout
from tapjepa.core.store.work import FORMAT, Work, refuse_changes, require_format
from tapjepa.core.system.files import read_json, replacing, write_bytes
from tapjepa.core.system.locks import locked
from tapjepa.core.system.processes import cores

STORE_NAME = "tokens.zarr"
CHECKSUM_BYTES = 4
READ_BYTES = 1 << 22
"""Checksumming a piece of this size finds it still in the processor's cache."""


def array_folder(root: Path, split: Split, draw: int) -> Path:
    return root / STORE_NAME / split / draw_name(draw)


def stored_rows(work: Work, split: Split, draw: int) -> Mask:
    folder = array_folder(work.root, split, draw)
    names = {entry.name for entry in os.scandir(folder)} if folder.is_dir() else set()
    rows = range(len(work.annotations.split(split)))
    return np.array([f"c.{row}.0" in names for row in rows], bool)


def pending_views(work: Work) -> list[View]:
    """The clips that the recipe asks for and the store lacks, less those of skipped videos."""
    views = []
    for split, actions in work.annotations.splits.items():
        wanted = ~np.isin(actions.video_ids, list(work.skipped_videos))
        for draw in split_draws(split, work.recipe.cache.draws):
            legal = has_legal_frame(actions, work.recipe.cache.seed, draw)
            rows = np.flatnonzero(wanted & legal & ~stored_rows(work, split, draw))
            views += make_views(actions, split, draw, rows.tolist())
    return views


class TokenStore:
    def __init__(self, work: Work) -> None:
        self.work = work
        self.path = work.root / STORE_NAME
        attributes = read_json(self.path / "zarr.json")["attributes"]
        require_format(attributes, self.path)
        self.fingerprint: dict[str, Any] = attributes["fingerprint"]
        self.layout = Layout(**attributes["layout"])
        self._zstd = Zstd(level=1) if self.fingerprint["cache.compression"] == "zstd" else None

    @classmethod
    def create(cls, work: Work, layout: Layout, fingerprint: Mapping[str, Any]) -> Self:
        """Start a store, or extend one that was made in the same way."""
        with locked(work.lock_file("store")):
            if Work.exists(work.root):
                old = Work.open(work.root)
                old.require_same_clips(work)
                draws = max(old.recipe.cache.draws, work.recipe.cache.draws)
                work = replace(work, recipe=work.recipe.updated({"cache.draws": draws}))
            if (work.root / STORE_NAME / "zarr.json").exists():
                refuse_changes(work.root, differences(cls(work).fingerprint, fingerprint))
            for key, document in _zarr_documents(work, layout, fingerprint).items():
                if not (path := work.root / STORE_NAME / key).exists():
                    write_bytes(path, document)
            work.save()
        return cls(work)

    def chunk_path(self, view: View) -> Path:
        return array_folder(self.work.root, view.split, view.draw) / f"c.{view.row}.0"

    def stored_views(self, split: Split, draw: int) -> list[View]:
        rows = np.flatnonzero(stored_rows(self.work, split, draw)).tolist()
        return make_views(self.work.annotations.split(split), split, draw, rows)

    def require_complete(self, missing: Collection[View]) -> None:
        if missing:
            repair = "tapjepa compact" if self.fingerprint["derived_from"] else "make extract"
            videos = first_few(sorted({view.video_id for view in missing}))
            raise StoreError(
                f"{self.path} is incomplete: {len(missing):,} clips are missing or marked as "
                f"damaged, from {videos}. Run `{repair}` again."
            )

    def reading_threads(self) -> int:
        """Small clips get one, because more would only fight for the interpreter."""
        return min(16, max(2, cores())) if self.layout.dtype.itemsize >= 1 << 17 else 1

    def write(self, view: View, record: Bytes) -> None:
        path = self.chunk_path(view)
        if path.exists():
            return
        payload = self._zstd.encode(record) if self._zstd else record
        with replacing(path) as file:
            file.write(payload)  # type: ignore[arg-type]
            file.write(CRC32C.checksum(payload).to_bytes(CHECKSUM_BYTES, "little"))
        _damaged_name(path).unlink(missing_ok=True)

    def read_into(self, view: View, row: Bytes) -> None:
        """Fill one row of a buffer with a clip whose checksum and identity are right."""
        record = row[: self.layout.dtype.itemsize]
        try:
            with self.chunk_path(view).open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size - CHECKSUM_BYTES
                payload = np.empty(max(size, 0), np.uint8) if self._zstd else record
                checksum = 0
                for start in range(0, len(payload), READ_BYTES):
                    piece = payload[start : start + READ_BYTES]
                    file.readinto(piece.data)
                    checksum = CRC32C.checksum(piece, checksum)
                intact = size == len(payload) > 0 and (
                    file.read() == checksum.to_bytes(CHECKSUM_BYTES, "little")
                )
        except FileNotFoundError:
            raise StoreError(f"{self.path} lacks {view}. Run `make extract`.") from None
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            intact = False
        if intact and self._zstd:
            self._zstd.decode(payload, record)
        fields = self.layout.record(row)
        identity = (view.narration_id.encode(), view.draw)
        if not intact or (fields["narration_id"], fields["draw"]) != identity:
            raise StoreError(
                f"{view} is damaged in {self.path}. Run `tapjepa verify`, then `make extract`."
            )

    def mark_damaged(self, view: View) -> None:
        """Set a chunk aside. Its clip then counts as missing."""
        self.chunk_path(view).replace(_damaged_name(self.chunk_path(view)))


def _damaged_name(path: Path) -> Path:
    return path.with_name(f"{path.name}.damaged")


def _zarr_documents(work: Work, layout: Layout, fingerprint: Mapping[str, Any]) -> dict[str, bytes]:
    """Zarr writes its metadata to memory, because it would not make the files durable."""
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec

    documents: dict[str, Any] = {}
    attributes = {
        "format": FORMAT,
        "fingerprint": dict(fingerprint),
        "layout": asdict(layout),
        "record": layout.dtype.descr,
        "encoder_tokens": layout.encoder_tokens,
    }
    root = zarr.create_group(zarr.storage.MemoryStore(documents), attributes=attributes)
    zstd = [ZstdCodec(level=1)] if work.recipe.cache.compression == "zstd" else []
    for split, actions in work.annotations.splits.items():
        group = root.create_group(split, attributes={"narration_ids": actions.narration_ids})
        for draw in split_draws(split, work.recipe.cache.draws):
            group.create_array(
                draw_name(draw),
                shape=(len(actions), layout.dtype.itemsize),
                chunks=(1, layout.dtype.itemsize),
                dtype="uint8",
                compressors=[*zstd, Crc32cCodec()],
                # The default separator would cost a folder, and so an inode, for every clip.
                chunk_key_encoding={"name": "default", "separator": "."},
            )
    return {key: document.to_bytes() for key, document in documents.items()}
