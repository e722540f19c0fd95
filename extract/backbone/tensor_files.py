"""Tensors that are views of a file, however large it is.

torch and safetensors map a file as private and writable, for which Linux wants as much memory as
the file is long. A read-only mapping needs none, and can never change the file.
"""

import errno
import mmap
import pickle
import re
import struct
import sys
import warnings
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import orjson
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.files import READ_BYTES

ZIP_SIGNATURE = b"PK\x03\x04"
ZIP_HEADER = struct.Struct("<26xHH")
"""A member's own header, which ends with the lengths of the two fields that precede its data."""
SAFETENSORS_HEADER = struct.Struct("<Q")
SAFETENSORS_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}
MAPPING_ADVICE: dict[int | None, str] = {
    errno.ENOMEM: " Raise the limit on address space, `ulimit -v`.",
    errno.ENODEV: " Copy it to a disk whose files can be mapped.",
}
NUMPY_NAMES = (
    "numpy.dtype",
    "numpy.ndarray",
    *(
        f"numpy.{core}.multiarray.{function}"
        for core in ("core", "_core")
        for function in ("scalar", "_reconstruct")
    ),
)


class _Unread:
    """Stands in for a NumPy value, such as a saved loss, so that none of NumPy's code is run."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def map_torch_file(
    path: Path, select: Callable[[Any], dict[str, Tensor]], verify: bool = False
) -> dict[str, Tensor]:
    """The tensors that `select` picks from the content of a `torch.save` file. No code is run.

    With `verify`, the whole file is first read and compared with its own checksums.
    """
    content = _map(path)
    if bytes(content[: len(ZIP_SIGNATURE)].tolist()) != ZIP_SIGNATURE:
        raise TapJepaError(
            f"{path} is not a checkpoint as torch.save writes them. Give a .pt file, or the "
            "folder that holds config.json and the safetensors."
        )
    try:
        if verify:
            _verify_members(path)
        if members := _plain_members(path):
            shapes = select(_unpickle(path, "meta"))
            if all(_place(tensor) in members for tensor in shapes.values()):
                return {name: _view(content, tensor) for name, tensor in shapes.items()}
        # Another program has packed this archive again, so the tensors must be read out of it.
        return select(_unpickle(path, "cpu"))
    except (zipfile.BadZipFile, struct.error) as error:
        raise _incomplete(path, error) from None


def map_safetensors(path: Path) -> dict[str, Tensor]:
    """Every tensor of a safetensors file."""
    content = _map(path)
    try:
        # This checks that the header is valid, and that the file is as long as it says.
        with safe_open(path, framework="numpy"), path.open("rb") as file:
            (length,) = SAFETENSORS_HEADER.unpack(file.read(SAFETENSORS_HEADER.size))
            header, data = orjson.loads(file.read(length)), content[file.tell() :]
    except SafetensorError as error:
        raise _incomplete(path, error) from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in SAFETENSORS_TYPES:
            raise TapJepaError(
                f"{path} holds {name} as {entry['dtype']}. Give unquantised weights."
            )
        raw = data[slice(*entry["data_offsets"])]
        tensors[name] = _as_type(raw, SAFETENSORS_TYPES[entry["dtype"]]).view(entry["shape"])
    return tensors


def _map(path: Path) -> Tensor:
    """The file's bytes, mapped read-only. Writing to them would kill the process."""
    try:
        if not path.stat().st_size:
            raise _incomplete(path, "it is empty")
        with path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError as error:
        advice = MAPPING_ADVICE.get(error.errno, "")
        raise TapJepaError(f"Cannot open {path}: {error.strerror}.{advice}") from None
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given buffer is not writable")
        return torch.frombuffer(mapping, dtype=torch.uint8)


def _verify_members(path: Path) -> None:
    """Read the whole archive, since zipfile checks each member's CRC and torch never does."""
    try:
        with zipfile.ZipFile(path) as archive:
            # torch can be told to write no checksums, and then writes zeros.
            for member in (member for member in archive.infolist() if member.CRC):
                with archive.open(member) as file:
                    while file.read(READ_BYTES):
                        pass
    except (zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        # Which of these zipfile raises depends on the field of its headers that is damaged.
        raise _incomplete(path, error) from None


def _plain_members(path: Path) -> set[tuple[int, int]]:
    """The offset and size of each member of the archive that can be mapped in place."""
    places = set()
    with zipfile.ZipFile(path) as archive, path.open("rb") as file:
        for member in archive.infolist():
            is_order = member.filename.endswith("/byteorder")
            if is_order and archive.read(member) != sys.byteorder.encode():
                return set()
            if member.compress_type == zipfile.ZIP_STORED:
                file.seek(member.header_offset)
                skipped = sum(ZIP_HEADER.unpack(file.read(ZIP_HEADER.size)))
                places.add((file.tell() + skipped, member.file_size))
    return places


def _unpickle(path: Path, device: str) -> Any:
    try:
        with torch.serialization.safe_globals([(_Unread, name) for name in NUMPY_NAMES]):
            return torch.load(path, map_location=device, weights_only=True)
    except pickle.UnpicklingError as error:
        culprit = re.search(r"GLOBAL (\S+)", str(error))
        what = f"code ({culprit[1]}), which is never run" if culprit else "data that torch refuses"
        raise TapJepaError(
            f"{path} holds pickled {what}. Save the weights alone, with torch.save's defaults."
        ) from None
    except (RuntimeError, EOFError, LookupError, ValueError) as error:
        cause = str(error).split(". ")[0] or type(error).__name__
        raise TapJepaError(f"torch cannot read {path} as a checkpoint: {cause}.") from None


def _place(shape: Tensor) -> tuple[int, int]:
    """The offset and size of the storage that a tensor loaded on the meta device stands for."""
    storage = shape.untyped_storage()
    return getattr(storage, "_checkpoint_offset", -1), storage.nbytes()


def _view(content: Tensor, shape: Tensor) -> Tensor:
    offset, size = _place(shape)
    values = _as_type(content[offset : offset + size], shape.dtype)
    first = values.storage_offset() + shape.storage_offset()
    return values.as_strided(shape.shape, shape.stride(), first)


def _as_type(raw: Tensor, dtype: torch.dtype) -> Tensor:
    is_aligned = raw.storage_offset() % dtype.itemsize == 0
    return (raw if is_aligned else raw.clone()).view(dtype)


def _incomplete(path: Path, cause: object) -> TapJepaError:
    return TapJepaError(
        f"{path} is not a whole checkpoint ({cause}). Fetch it again. If it was downloaded for "
        f"you, delete {path.resolve()} and run the same command."
    )
