"""Writes that survive a crash, and checksums that show damage."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import orjson
from numcodecs import CRC32C

from tapjepa.core.errors import StoreError

ABANDONED_AFTER_SECONDS = 3600
READ_BYTES = 1 << 22
"""Checksumming a piece of this size finds it still in the processor's cache."""


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the name `path` only once all its bytes are on disk."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise StoreError(
            f"Cannot write {path}: {error.strerror}. Fix that, then run the same command again."
        ) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write_bytes(path: Path, data: bytes) -> None:
    """Write a whole file, or leave the old one."""
    with replacing(path) as file:
        file.write(data)


def remove_abandoned(folder: Path, older_than_seconds: float = ABANDONED_AFTER_SECONDS) -> None:
    """Delete what killed writers left behind. A recent file may belong to a live job."""
    for partial in folder.rglob(".*.partial"):
        with suppress(FileNotFoundError):
            if time.time() - partial.stat().st_mtime >= older_than_seconds:
                partial.unlink()


def is_writable(folder: Path) -> bool:
    """Whether this process may make files in a folder."""
    return os.access(folder, os.W_OK)


def checksum(data: bytes) -> int:
    """The CRC-32C of some bytes."""
    return int(CRC32C.checksum(data))


def file_checksum(path: Path) -> int:
    """The CRC-32C of a file, which is read in pieces."""
    total = 0
    with path.open("rb", buffering=0) as file:
        piece = np.empty(min(READ_BYTES, path.stat().st_size + 1), np.uint8)
        while count := file.readinto(piece.data):
            total = CRC32C.checksum(piece[:count], total)
    return total


def read_json(path: Path) -> Any:
    """The content of another program's JSON file. Our own files are read as `Document`s."""
    try:
        return orjson.loads(path.read_bytes())
    except orjson.JSONDecodeError as error:
        raise StoreError(f"{path} is not valid JSON: {error}.") from error
