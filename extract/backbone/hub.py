"""Hugging Face's model folders: which files hold the weights, and fetching them."""

from pathlib import Path
from typing import Any

lazy from huggingface_hub import (
    constants,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    try_to_load_from_cache,
)
lazy from huggingface_hub.errors import RemoteEntryNotFoundError

from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.files import read_json
from tapjepa.extract.backbone.download import require_space

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ONLY_VJEPA = "Only V-JEPA 2 and 2.1 are supported as backbones."
LONGEST_WAIT_SECONDS = 24 * 3600


def read_config(folder: Path, name: str) -> dict[str, Any]:
    """Read a folder's config.json, and refuse any model but V-JEPA. `name` is for messages."""
    if not isinstance(config := read_json(folder / CONFIG), dict):
        raise TapJepaError(f"{folder / CONFIG} is not a model's configuration.")
    kind = config.get("model_type") or config.get("architecture")
    if kind and "vjepa" not in str(kind).lower():
        raise TapJepaError(f"{name} is a {kind} model. {ONLY_VJEPA}")
    return config


def weight_files(folder: Path) -> list[Path]:
    """The folder's one safetensors file, or all the shards that its index lists."""
    if (folder / WEIGHTS).exists() or not (folder / INDEX).exists():
        return [folder / WEIGHTS]
    index = read_json(folder / INDEX)
    places = index.get("weight_map") if isinstance(index, dict) else None
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise TapJepaError(f"{folder / INDEX} needs a weight_map that names files beside it.")
    return [folder / name for name in names]


def fetch_from_hub(repository: str) -> Path:
    """The model's folder in Hugging Face's cache, with whatever it lacked downloaded."""
    try:
        return _fetch(repository)
    except TapJepaError:
        raise
    # The client's own network errors share no base class, and differ between its releases.
    except Exception as error:
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise TapJepaError(f"Cannot fetch {repository}: {cause}") from error


def _fetch(repository: str) -> Path:
    # Users behind a slow proxy may set this to years, which overflows in the client's sockets.
    constants.HF_HUB_ETAG_TIMEOUT = timeout = min(
        constants.HF_HUB_ETAG_TIMEOUT, LONGEST_WAIT_SECONDS
    )

    # A cached model needs no network, and cannot change under a run that is being resumed.
    cached = try_to_load_from_cache(repository, CONFIG)
    folder = Path(cached if isinstance(cached, str) else hf_hub_download(repository, CONFIG)).parent
    commit = folder.name
    read_config(folder, repository)

    def fetch_missing() -> None:
        names = [path.name for path in weight_files(folder) if not path.exists()]
        urls = [hf_hub_url(repository, name, revision=commit) for name in names]
        needed = sum(get_hf_file_metadata(url, timeout=timeout).size or 0 for url in urls)
        require_space(folder, needed, repository, "set HF_HOME to a folder on another disk")
        for name in names:
            hf_hub_download(repository, name, revision=commit)

    try:
        fetch_missing()
    except RemoteEntryNotFoundError:
        try:
            hf_hub_download(repository, INDEX, revision=commit)
        except RemoteEntryNotFoundError:
            raise TapJepaError(f"{repository} has neither {WEIGHTS} nor {INDEX}.") from None
        fetch_missing()
    return folder
