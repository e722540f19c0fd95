"""The released checkpoints and probes, and how to fetch them."""

import re
import zipfile
from pathlib import Path
from typing import Literal, NamedTuple

lazy import torch.hub

from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.console import say
from tapjepa.core.system.locks import locked
from tapjepa.extract.backbone.download import download
from tapjepa.extract.backbone.hub import fetch_from_hub

META_URL = "https://dl.fbaipublicfiles.com/vjepa2"


class Release(NamedTuple):
    """A released model: its encoder's width and MLP's width, and its version of V-JEPA."""

    width: int
    hidden: int
    kind: Literal["2", "2.1", "distilled"]


RELEASES = {
    "vjepa2_1_vitG_384": Release(1664, 8192, "2.1"),
    "vjepa2_1_vitg_384": Release(1408, 6144, "2.1"),
    "vjepa2_1_vitl_dist_vitG_384": Release(1024, 4096, "distilled"),
    "vjepa2_1_vitb_dist_vitG_384": Release(768, 3072, "distilled"),
    "vitl": Release(1024, 4096, "2"),
    "vith": Release(1280, 5120, "2"),
    "vitg": Release(1408, 6144, "2"),
    "vitg-384": Release(1408, 6144, "2"),
}


class ProbeRelease(NamedTuple):
    """One of Meta's EK-100 probes: its backbone, and the pixels that it was trained on."""

    checkpoint: str
    width: int
    resolution: int
    weights_digest: str | None
    """`Checkpoint.digest` of the backbone, where we have had its weights."""


PROBE_RELEASES = {
    "ek100-vitl-256": ProbeRelease(
        "facebook/vjepa2-vitl-fpc64-256", 1024, 256, "c7112b6ecf002f6071d4d4a1dee7f5eb"
    ),
    "ek100-vitg-384": ProbeRelease("vitg-384", 1408, 384, None),
}


class Size(NamedTuple):
    """The numbers of blocks and of attention heads that go with a released width."""

    depth: int
    heads: int


ENCODER_SIZES = {
    768: Size(12, 12),
    1024: Size(24, 16),
    1280: Size(32, 16),
    1408: Size(40, 22),
    1664: Size(48, 26),
}
PREDICTOR_WIDTH, PREDICTOR_HEADS = 384, 12
TAPS = {12: (2, 5, 8, 11), 24: (5, 11, 17, 23), 40: (9, 19, 29, 39), 48: (11, 23, 37, 47)}


def released(checkpoint: str) -> Release | None:
    """The model that a name or an id stands for, so that planning needs no download."""
    if Path(checkpoint).exists():
        return None
    if match := re.match(r"facebook/vjepa2-(vit[lhg])-", checkpoint):
        return RELEASES[match[1]]
    return RELEASES.get(checkpoint.removesuffix(".pt"))


def fetch(checkpoint: str) -> Path:
    """The local file or folder of a path, a released name or a Hugging Face id."""
    if checkpoint and Path(checkpoint).exists():
        return Path(checkpoint)
    if (name := checkpoint.removesuffix(".pt")) in RELEASES:
        # The width keeps vitG and vitg apart on disks that ignore case.
        file_name = f"{name}-{RELEASES[name].width}.pt"
        by_hand = "fetch it yourself and set backbone.checkpoint to the file"
        return _fetch_from_meta(f"{META_URL}/{name}.pt", file_name, by_hand)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", checkpoint) and name == checkpoint:
        return fetch_from_hub(checkpoint)
    raise TapJepaError(
        f"No checkpoint {checkpoint}. Give a .pt file, a folder, a Hugging Face id or one of "
        f"{', '.join(RELEASES)}."
    )


def fetch_probe(name_or_file: str) -> Path:
    """The local file of a path, or of the name of one of Meta's probes."""
    if Path(name_or_file).is_file():
        return Path(name_or_file)
    if (name := name_or_file.removesuffix(".pt")) in PROBE_RELEASES:
        by_hand = "fetch it yourself and give the file in the place of its name"
        return _fetch_from_meta(f"{META_URL}/evals/{name}.pt", f"{name}.pt", by_hand)
    raise TapJepaError(
        f"No probe {name_or_file}. Give a .pt file or one of {', '.join(PROBE_RELEASES)}."
    )


def _fetch_from_meta(url: str, file_name: str, by_hand: str) -> Path:
    path = Path(torch.hub.get_dir()) / "tapjepa" / file_name
    if path.exists():
        return path
    with locked(path.with_suffix(".lock"), f"downloading {path.stem}"):
        if not path.exists():
            say(f"Downloading {url} to {path}")
            unchecked = path.with_suffix(".unchecked")
            if not unchecked.exists():
                download(url, unchecked, "set TORCH_HOME to a folder on another disk", by_hand)
            if not zipfile.is_zipfile(unchecked):
                unchecked.unlink()
                raise TapJepaError(
                    f"{url} was cut short, or a proxy sent something else. Try again, or {by_hand}."
                )
            unchecked.replace(path)
    return path
