"""Reading Meta's and Hugging Face's checkpoints into one set of tensors, under Meta's names."""

import hashlib
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from numcodecs import CRC32C
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from tapjepa.core.errors import TapJepaError
from tapjepa.core.system.files import read_json
from tapjepa.extract.backbone.catalogue import fetch

_UNUSED = re.compile(
    r"(predictor_)?pos_embed|img_mod_embed|(patch_embed_img|predictor_proj_context)\..*"
)
_HUB_NAMES = {
    "encoder.embeddings.patch_embeddings.": "encoder.patch_embed.",
    "encoder.layer.": "encoder.blocks.",
    "encoder.layernorm.": "encoder.norm.",
    "predictor.embeddings.predictor_embeddings.": "predictor.predictor_embed.",
    "predictor.layer.": "predictor.predictor_blocks.",
    "predictor.layernorm.": "predictor.predictor_norm.",
    "predictor.proj.": "predictor.predictor_proj.",
    ".attention.": ".attn.",
}


@dataclass(frozen=True)
class Checkpoint:
    """Tensors are mapped, not read, and named `encoder.*` or `predictor.*`."""

    path: Path
    tensors: dict[str, Tensor]
    config: dict[str, Any]

    def shape(self, name: str) -> torch.Size:
        if name not in self.tensors:
            raise TapJepaError(f"{self.path} lacks the tensor {name}.")
        return self.tensors[name].shape

    def count(self, prefix: str) -> int:
        """How many numbered items, such as blocks, the names under `prefix` imply."""
        pattern = re.compile(rf"{re.escape(prefix)}\.(\d{{1,3}})\b")
        return max((int(m[1]) + 1 for m in map(pattern.match, self.tensors) if m), default=0)

    def digest(self) -> str:
        """Depends on the weights alone, not on the file's name, format or other contents."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            checksum = CRC32C.checksum(tensor.detach().float().contiguous().numpy().ravel())
            digest.update(f"{name} {checksum}\n".encode())
        return digest.hexdigest()[:32]


def open_checkpoint(checkpoint: str) -> Checkpoint:
    path = fetch(checkpoint)
    try:
        return _open_hub_folder(path) if path.is_dir() else _open_meta_file(path)
    except pickle.UnpicklingError as error:
        raise TapJepaError(f"{path} holds pickled code, which is never run.") from error
    except (RuntimeError, SafetensorError, OSError) as error:
        cause = str(error).split(". ")[0]
        raise TapJepaError(f"{path} is not a whole checkpoint ({cause}). Fetch it again.") from None


def _open_meta_file(path: Path) -> Checkpoint:
    content = torch.load(path, map_location="cpu", mmap=True, weights_only=True)
    keys = content if isinstance(content, Mapping) else {}
    encoder = "target_encoder" if "target_encoder" in keys else "ema_encoder"
    if encoder not in keys or "predictor" not in keys:
        raise TapJepaError(f"{path} needs `predictor`, and `target_encoder` or `ema_encoder`.")
    tensors = {}
    for network, key in (("encoder", encoder), ("predictor", "predictor")):
        for name, tensor in content[key].items():
            name = name.removeprefix("module.").removeprefix("backbone.")
            if not _UNUSED.fullmatch(name):
                tensors[f"{network}.{name}"] = tensor
    return Checkpoint(path, tensors, {})


def _open_hub_folder(folder: Path) -> Checkpoint:
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for theirs, ours in _HUB_NAMES.items():
            name = name.replace(theirs, ours)
        tensors[name] = tensor
    for index, token in enumerate(tensors.pop("predictor.embeddings.mask_tokens", ())):
        tensors[f"predictor.mask_tokens.{index}"] = token
    for query in [name for name in tensors if ".attn.query." in name]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in tensors for part in parts):
            tensors[query.replace("query", "qkv")] = torch.cat([tensors.pop(p) for p in parts])
    return Checkpoint(folder, tensors, read_json(folder / "config.json"))
