"""The token store: Zarr v3, one array for each shelf and view, one chunk for each clip.

A clip is done exactly when its chunk exists, because a chunk gets its name only once its bytes
are on disk. The index says only where a chunk would be, so it cannot disagree with the data.
"""

import errno
import io
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, cached_property, partial
from pathlib import Path

import numpy as np
from numcodecs import CRC32C, Zstd

from tapjepa.core.arrays import Bytes
from tapjepa.core.data.annotations import SPLITS, Split
from tapjepa.core.data.windows import SECOND_NS, ClipId, View
from tapjepa.core.errors import DamageError, StoreError, first_few
from tapjepa.core.store import lineage, old_formats
from tapjepa.core.store.header import StoreHeader
from tapjepa.core.store.index import INDEX_FILE, Index, Place
from tapjepa.core.store.request import Request
from tapjepa.core.store.work import Work
from tapjepa.core.system.files import READ_BYTES, replacing
from tapjepa.core.system.processes import cores

CHECKSUM_BYTES = 4
SET_ASIDE = ".damaged"
"""The suffix of a chunk that `verify` found damaged."""
GO_BACK = "Go back to what it was made with, or use a new work folder."


def has_store(store_path: Path) -> bool:
    """Whether there is a store, or any clip of one."""
    return (store_path / "zarr.json").exists() or any(store_path.glob("*/*/c.*"))


class TokenStore:
    """The clips of a work folder, and the header that says what they were made from."""

    def __init__(self, work: Work) -> None:
        self.work, self.path = work, work.store_path
        self.header = self.read_header()
        self.layout, self.fingerprint = self.header.layout, self.header.fingerprint
        self._zstd = Zstd(level=1) if self.fingerprint["cache.compression"] == "zstd" else None

    def read_header(self) -> StoreHeader:
        """The header as it is on disk now. Other processes may have added to it."""
        if not has_store(self.path):
            raise StoreError(f"{self.work.home} has no tokens. Run `tapjepa extract` first.")
        request = self.work.request
        upgrade = partial(old_formats.store_header, request=request)
        header = StoreHeader.read(self.path / "zarr.json", upgrade)
        now = lineage.token_settings(request.recipe)
        lineage.judge_overlap(header.fingerprint, now).require_current(
            f"{self.path} holds tokens made otherwise", GO_BACK
        )
        return header

    @cached_property
    def index(self) -> Index:
        """Where each clip is. It is read when it is first needed."""
        if self.header.actions and not Index.was_written(self.path / INDEX_FILE):
            return old_formats.index(self.header, self.work.former_request(), list(self.arrays()))
        return Index.read(self.path / INDEX_FILE)

    @property
    def repair_command(self) -> str:
        """The command that makes the clips which this store lacks."""
        command = "`tapjepa compact`" if self.fingerprint["derived_from"] else "`tapjepa extract`"
        return f"{command} for {self.work.home}" if self.work.borrows_tokens else command

    @property
    def first_frame_ns(self) -> dict[str, int]:
        """When each video that is known to start late shows its first frame."""
        records = self.header.videos.items()
        return {video: record.first_frame_ns for video, record in records if record.first_frame_ns}

    @property
    def content_ids(self) -> dict[str, str]:
        """The identity of each video's source, where it is known."""
        records = self.header.videos.items()
        return {video: record.origin.content_id for video, record in records if record.origin}

    def editions(self, video_ids: Iterable[str]) -> dict[str, str | None]:
        """The edition of each video's clips, as `lineage.clip_facts` takes them."""
        known = {video: record.edition for video, record in self.header.videos.items()}
        known |= dict.fromkeys(self.work.request.skipped_videos, lineage.SKIPPED)
        return {video: known.get(video) for video in sorted(set(video_ids))}

    def chunk_path(self, clip: ClipId) -> Path:
        """The file in a clip's own row, to which it is written."""
        return Path(self._file(next(self.index.places(clip)), clip.view))

    def find(self, clip: ClipId) -> Place | None:
        """The row that holds a clip. It may belong to another action that shares the clip."""
        places = self.index.places(clip)
        return next((p for p in places if Path(self._file(p, clip.view)).exists()), None)

    def _file(self, place: Place, view: View) -> str:
        # A Path would take as long to make as a small clip takes to read.
        return f"{self.path}/{place.shelf}/{view.name}/c.{place.row}.0"

    def set_aside_path(self, clip: ClipId) -> Path:
        """Where a clip's file is kept once it has been found damaged."""
        return Path(f"{self.chunk_path(clip)}{SET_ASIDE}")

    def arrays(self) -> Iterator[tuple[Split, View]]:
        """Every array on disk, whether or not the recipe still asks for it."""
        for split in SPLITS:
            for folder in sorted(self.path.glob(f"{split}/*/")):
                if view := View.named(folder.name):
                    yield split, view

    def _stored_rows(self, shelf: Split, view: View, ending: str = "") -> set[int]:
        folder = self.path / shelf / view.name
        if not folder.is_dir():
            return set()
        names = "\n".join(os.listdir(folder))  # noqa: PTH208
        return set(map(int, re.findall(rf"^c\.(\d+)\.0{ending}$", names, re.MULTILINE)))

    def stored_clips(self, ending: str = "") -> list[ClipId]:
        """Every clip on disk, wanted or not; or, with SET_ASIDE, every damaged clip."""
        clips = []
        for name, view in self.arrays():
            shelf = self.index.shelf(name, view)
            clips += [
                ClipId(view, row, shelf.ids[row], shelf.video_ids[row], shelf.start_ns[row])
                for row in sorted(self._stored_rows(name, view, ending))
                if row < len(shelf.ids)
            ]
        return clips

    def lacking(self, clips: Iterable[ClipId]) -> list[ClipId]:
        """The clips, among these, that are not stored."""

        @cache
        def holder(view: View) -> Callable[[ClipId], bool]:
            stored = {shelf: self._stored_rows(shelf, view) for shelf in SPLITS}
            return self.index.rows_for(view).holder(stored)

        return [clip for clip in clips if not holder(clip.view)(clip)]

    def pending(self, request: Request) -> list[ClipId]:
        """The clips that a request wants and the store lacks."""
        return self.lacking(request.clips(self.first_frame_ns))

    def require_complete(self, missing: Collection[ClipId]) -> None:
        """Raise an error that names the missing clips, if there are any."""
        if missing:
            videos = first_few(sorted({clip.video_id for clip in missing}))
            views = first_few(sorted({clip.view.name for clip in missing}))
            raise StoreError(
                f"{self.path} is incomplete: {len(missing):,} clips are missing or marked as "
                f"damaged, from {videos}, in the views {views}. Run {self.repair_command} with "
                "the rows and settings that ask for them."
            )

    def reading_threads(self) -> int:
        """How many threads to read with. For small clips, several would only fight over the GIL."""
        return min(16, max(2, cores())) if self.layout.dtype.itemsize >= 1 << 17 else 1

    def write(self, clip: ClipId, record: Bytes) -> None:
        """Store a clip, unless another process already has."""
        path = self.chunk_path(clip)
        if path.exists():
            return
        payload = self._zstd.encode(record) if self._zstd else record
        with replacing(path) as file:
            file.write(payload)
            file.write(CRC32C.checksum(payload).to_bytes(CHECKSUM_BYTES, "little"))
        self.set_aside_path(clip).unlink(missing_ok=True)

    def read_into(self, clip: ClipId, row: Bytes) -> None:
        """Fill one row of a buffer with a clip whose checksum and identity are right."""
        for place in self.index.places(clip):
            try:
                intact = self.read_chunk(self._file(place, clip.view), row)
            except FileNotFoundError:
                continue
            start = self.layout.start_in(row, place.action_id, clip.view) if intact else None
            if start == clip.start_ns / SECOND_NS:
                return
            raise DamageError(
                f"{clip} is damaged in {self.path}. Run `tapjepa verify`, then "
                f"{self.repair_command}."
            )
        raise StoreError(f"{self.path} lacks {clip}. Run {self.repair_command}.")

    def read_chunk(self, path: str | Path, row: Bytes) -> bool:
        """Read a chunk's record into a row, and tell whether its size and checksum are right."""
        record = row[: self.layout.dtype.itemsize]
        try:
            with io.FileIO(path) as file:
                size = os.fstat(file.fileno()).st_size - CHECKSUM_BYTES
                payload = np.empty(max(size, 0), np.uint8) if self._zstd else record
                checksum = 0
                for start in range(0, len(payload), READ_BYTES):
                    piece = payload[start : start + READ_BYTES]
                    file.readinto(piece.data)
                    checksum = CRC32C.checksum(piece, checksum)
                stored_checksum = int.from_bytes(file.read(), "little")
        except OSError as error:
            if error.errno != errno.EIO:
                raise
            return False
        if not size == len(payload) > 0 or stored_checksum != checksum:
            return False
        if self._zstd:
            decoded = np.frombuffer(self._zstd.decode(payload), np.uint8)
            if len(decoded) != len(record):
                return False
            record[:] = decoded
        return True
