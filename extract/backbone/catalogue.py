"""The released checkpoints, and how to fetch them."""

import re
import zipfile
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.console import say
from tapjepa.core.system.locks import locked

META_URL = "https://dl.fbaipublicfiles.com/vjepa2"
RELEASED_WIDTHS = {
    "vjepa2_1_vitG_384": 1664,
    "vjepa2_1_vitg_384": 1408,
    "vjepa2_1_vitl_dist_vitG_384": 1024,
    "vjepa2_1_vitb_dist_vitG_384": 768,
    "vitl": 1024,
    "vith": 1280,
    "vitg": 1408,
    "vitg-384": 1408,
}


class Size(NamedTuple):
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


def released_width(checkpoint: str) -> int | None:
    """The encoder's width, where the name alone tells it, so that planning needs no download."""
    if Path(checkpoint).exists():
        return None
    if match := re.match(r"facebook/vjepa2-(vit[lhg])-", checkpoint):
        return RELEASED_WIDTHS[match[1]]
    return RELEASED_WIDTHS.get(checkpoint.removesuffix(".pt"))


def fetch(checkpoint: str) -> Path:
    """The local file or folder of a path, a released name or a Hugging Face id."""
    if checkpoint and Path(checkpoint).exists():
        return Path(checkpoint)
    if (name := checkpoint.removesuffix(".pt")) in RELEASED_WIDTHS:
        return _fetch_from_meta(name)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", checkpoint) and name == checkpoint:
        return _fetch_from_hub(checkpoint)
    raise TapJepaError(
        f"No checkpoint {checkpoint}. Give a .pt file, a folder, a Hugging Face id or one of "
        f"{', '.join(RELEASED_WIDTHS)}."
    )


def _fetch_from_meta(name: str) -> Path:
    import torch.hub

    # The width keeps vitG and vitg apart on disks that ignore case.
    path = Path(torch.hub.get_dir()) / "tapjepa" / f"{name}-{RELEASED_WIDTHS[name]}.pt"
    if path.exists():
        return path
    url, partial = f"{META_URL}/{name}.pt", path.with_suffix(".download")
    with locked(path.with_suffix(".lock"), f"downloading {name}"):
        if not path.exists():
            say(f"Downloading {url} to {path}")
            advice = "Try again, or fetch it yourself and set backbone.checkpoint to the file."
            try:
                torch.hub.download_url_to_file(url, str(partial))
            except (OSError, HTTPException) as error:
                raise TapJepaError(f"Cannot download {url}: {error}. {advice}") from error
            if not zipfile.is_zipfile(partial):
                partial.unlink()
                raise TapJepaError(f"The download of {url} was cut short. {advice}")
            partial.replace(path)
    return path


def _fetch_from_hub(repository: str) -> Path:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for name in ("config.json", "model.safetensors"):
        # A cached file needs no network, and cannot change under a run that is being resumed.
        path = try_to_load_from_cache(repository, name)
        if not isinstance(path, str):
            try:
                path = hf_hub_download(repository, name)
            except (OSError, ValueError) as error:
                cause = str(error).splitlines()[0]
                raise TapJepaError(f"Cannot fetch {name} of {repository}: {cause}") from error
    return Path(str(path)).parent
