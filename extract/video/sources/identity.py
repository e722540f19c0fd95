"""Identifying a source by its content, whatever its name, place and dates.

These ids are kept in stores. A change to how they are made would part every stored clip from its
source.
"""

import hashlib
from pathlib import Path

from tapjepa.extract.video.readers.images import numbered_image

WHOLE_FILE_BYTES = 16 * 2**20
FILE_SAMPLES, FILE_SAMPLE_BYTES = 64, 2**16
SAMPLED_IMAGES, IMAGE_SAMPLES, IMAGE_SAMPLE_BYTES = 128, 4, 2**13


def content_id(path: Path) -> str:
    """The id of a video, tar or image folder, in 32 hex digits.

    Only about 4 MB of a large source are read.
    """
    if path.is_dir():
        named = ((numbered_image(image.name), image) for image in path.iterdir())
        images = [image for _, image in sorted((name.number, i) for name, i in named if name)]
        parts = [f"{len(images)} images".encode()]
        for index in _spread(len(images) - 1, min(len(images), SAMPLED_IMAGES)):
            whole_up_to = IMAGE_SAMPLES * IMAGE_SAMPLE_BYTES
            parts += _sample(images[index], whole_up_to, IMAGE_SAMPLES, IMAGE_SAMPLE_BYTES)
    else:
        parts = _sample(path, WHOLE_FILE_BYTES, FILE_SAMPLES, FILE_SAMPLE_BYTES)
    return hashlib.sha256(b"".join(parts)).hexdigest()[:32]


def is_hashed_whole(path: Path) -> bool:
    """Whether an equal id proves that no byte of a source has changed."""
    return path.is_file() and path.stat().st_size <= WHOLE_FILE_BYTES


def _sample(path: Path, whole_up_to: int, samples: int, sample_bytes: int) -> list[bytes]:
    """A file's size, then all its bytes or evenly spread samples of them."""
    size = path.stat().st_size
    parts = [f"{size} bytes".encode()]
    with path.open("rb") as file:
        if size <= whole_up_to:
            return [*parts, file.read()]
        for position in _spread(size - sample_bytes, samples):
            file.seek(position)
            parts.append(file.read(sample_bytes))
    return parts


def _spread(last: int, count: int) -> list[int]:
    """`count` whole numbers from 0 to `last`, both included."""
    return [last * index // max(1, count - 1) for index in range(count)]
