"""Downloads that check the disk first, and continue where they were interrupted."""

import os
import re
import shutil
from contextlib import suppress
from http import HTTPStatus
from http.client import HTTPException, HTTPResponse
from pathlib import Path
from typing import NamedTuple, Self
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import orjson

from tapjepa.core.errors import StoreError, TapJepaError
from tapjepa.core.system.console import format_bytes, progress, say
from tapjepa.core.system.files import read_json, write_bytes

TIMEOUT_SECONDS = 60
CHUNK_BYTES = 1 << 20
SYNC_EVERY_BYTES = 1 << 28


class _Version(NamedTuple):
    """What tells one version of a remote file from another. Servers may omit either part."""

    tag: str | None
    size: int | None

    @classmethod
    def of(cls, response: HTTPResponse) -> Self:
        headers = response.headers
        tag = headers.get("ETag", "")
        # A weak tag does not promise the same bytes.
        strong_tag = tag if tag.startswith('"') else headers.get("Last-Modified")
        is_part = response.status == HTTPStatus.PARTIAL_CONTENT
        size = headers.get("Content-Range" if is_part else "Content-Length", "").split("/")[-1]
        return cls(strong_tag, int(size) if size.isdecimal() else None)


class _Partial:
    """An unfinished download, with a note of its version and of the bytes that are on disk."""

    def __init__(self, path: Path) -> None:
        self.path, self.note = path.with_suffix(".download"), path.with_suffix(".download.json")
        self.version, self.kept = _Version(None, None), 0
        with suppress(FileNotFoundError, StoreError):
            note = read_json(self.note)
            self.kept = min(note["kept"], self.path.stat().st_size)
            self.version = _Version(note["tag"], note["size"])

    def save_note(self) -> None:
        write_bytes(self.note, orjson.dumps({"kept": self.kept, **self.version._asdict()}))


def download(url: str, path: Path, elsewhere: str, by_hand: str) -> None:
    """Fetch `url` to `path`, which appears only once it is whole.

    The caller holds a lock on `path`. `elsewhere` tells the user how to choose another disk, and
    `by_hand` how to use their own copy.
    """
    partial = _Partial(path)
    while True:
        before = partial.kept
        try:
            _continue(url, partial, elsewhere)
            break
        except (OSError, HTTPException) as error:
            # A dropped connection is worth another try for as long as each try gets further.
            if not before < partial.kept < (partial.version.size or 0):
                kept = f" from {format_bytes(partial.kept)}" if partial.kept else ""
                raise TapJepaError(
                    f"Cannot download {url}: {error}. Run the same command to try again{kept}, "
                    f"or {by_hand}."
                ) from error
    partial.path.replace(path)
    partial.note.unlink()


def require_space(folder: Path, needed_bytes: int, what: str, elsewhere: str) -> None:
    """Refuse a download that would not fit in this folder."""
    if needed_bytes > (free := shutil.disk_usage(folder).free):
        raise TapJepaError(
            f"{what} needs {format_bytes(needed_bytes)} more in {folder}, and "
            f"{format_bytes(free)} is free. Make room, or {elsewhere}."
        )


def _continue(url: str, partial: _Partial, elsewhere: str) -> None:
    response, start = _request_the_rest(url, partial)
    with response:
        version = _Version.of(response)
        on_disk = partial.path.stat().st_size if partial.path.exists() else 0
        require_space(partial.path.parent, (version.size or 0) - on_disk, url, elsewhere)
        if partial.kept and not start:
            say("The file has changed, or the server cannot resume, so the download starts again.")
        partial.version, partial.kept = version, start
        partial.save_note()
        _receive(response, partial)
    if version.size not in (None, partial.kept):
        raise HTTPException("it was cut short")


def _request_the_rest(url: str, partial: _Partial) -> tuple[HTTPResponse, int]:
    """A response and its first byte, which is 0 unless the server resumes the same version."""
    tag, size = partial.version
    if tag and size and partial.kept:
        # An empty range is an error, so a download that is whole asks for its last byte again.
        start = min(partial.kept, size - 1)
        request = Request(url, headers={"Range": f"bytes={start}-", "If-Range": tag})
        try:
            response: HTTPResponse = urlopen(request, timeout=TIMEOUT_SECONDS)
        except HTTPError as error:
            if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
                raise
            error.close()
        else:
            if response.status == HTTPStatus.OK:
                return response, 0
            starts_there = re.match(rf"bytes {start}-", response.headers.get("Content-Range", ""))
            if starts_there and _Version.of(response) == partial.version:
                return response, start
            response.close()
    return urlopen(url, timeout=TIMEOUT_SECONDS), 0


def _receive(response: HTTPResponse, partial: _Partial) -> None:
    with (
        partial.path.open("ab") as file,
        progress("Downloading", partial.version.size or 0, "B", partial.kept) as bar,
    ):

        def keep() -> None:
            # After a power cut, a file can be longer than what was really written to it.
            file.flush()
            os.fsync(file.fileno())
            partial.kept = file.tell()
            partial.save_note()

        bar.unit_scale = True
        file.truncate(partial.kept)
        file.seek(partial.kept)
        try:
            while chunk := response.read1(CHUNK_BYTES):
                file.write(chunk)
                bar.update(len(chunk))
                if file.tell() - partial.kept >= SYNC_EVERY_BYTES:
                    keep()
        finally:
            keep()
