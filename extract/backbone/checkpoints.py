"""Reading Meta's and Hugging Face's checkpoints into one set of tensors, under Meta's names."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from numcodecs import CRC32C
from torch import Tensor

from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.extract.backbone.catalogue import fetch
from tapjepa.extract.backbone.hub import CONFIG, ONLY_VJEPA, read_config, weight_files
from tapjepa.extract.backbone.tensor_files import map_safetensors, map_torch_file

_UNUSED = re.compile(
    r"(predictor_)?pos_embed|img_mod_embed|(patch_embed_img|predictor_proj_context)\..*"
)
_WRAPPERS = re.compile(r"^((module|backbone|vjepa2|_orig_mod)\.)+|(?<=\.)_orig_mod\.")
"""What data-parallel training, Meta's wrappers, a classifier and `torch.compile` add to names."""
_CLASSIFIER = ("pooler.", "classifier.")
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
    """A backbone's weights, named `encoder.*` or `predictor.*`, and its Hugging Face config.

    The tensors are read-only views of the file. Copy one before changing it.
    """

    path: Path
    tensors: dict[str, Tensor]
    config: dict[str, Any]

    def shape(self, name: str) -> torch.Size:
        """The shape of a tensor that must be there."""
        if name not in self.tensors:
            raise TapJepaError(f"{self.path} lacks the tensor {name}.")
        return self.tensors[name].shape

    def count(self, prefix: str) -> int:
        """How many numbered items, such as blocks, there are under a prefix of the names."""
        pattern = re.compile(rf"{re.escape(prefix)}\.(\d{{1,3}})\b")
        return max((int(m[1]) + 1 for m in map(pattern.match, self.tensors) if m), default=0)

    def digest(self) -> str:
        """A hash of the weights alone, whatever the file's name, format or other contents."""
        digest = hashlib.sha256()
        for name, tensor in sorted(self.tensors.items()):
            checksum = CRC32C.checksum(tensor.detach().float().contiguous().numpy().ravel())
            digest.update(f"{name} {checksum}\n".encode())
        return digest.hexdigest()[:32]


def open_checkpoint(checkpoint: str) -> Checkpoint:
    """Open a checkpoint, given its path, a released name or a Hugging Face id."""
    path = fetch(checkpoint)
    if path.is_dir():
        return _open_hub_folder(path)
    return Checkpoint(path, map_torch_file(path, partial(_meta_weights, path)), {})


def _meta_weights(path: Path, content: Any) -> dict[str, Tensor]:
    parts = content if isinstance(content, Mapping) else {}
    encoder = parts.get("target_encoder", parts.get("ema_encoder"))
    networks = {"encoder": encoder, "predictor": parts.get("predictor")}
    tensors = {}
    for network, weights in networks.items():
        if not isinstance(weights, Mapping):
            raise TapJepaError(
                f"{path} needs `predictor`, and `target_encoder` or `ema_encoder`. {ONLY_VJEPA}"
            )
        for key, tensor in weights.items():
            name = _WRAPPERS.sub("", str(key))
            if not isinstance(tensor, Tensor):
                raise TapJepaError(f"{path} has {network}.{name}, which is not a tensor.")
            if not _UNUSED.fullmatch(name):
                tensors[f"{network}.{name}"] = tensor
    return tensors


def _open_hub_folder(folder: Path) -> Checkpoint:
    config = read_config(folder, str(folder)) if (folder / CONFIG).exists() else {}
    files = weight_files(folder)
    if missing := [path.name for path in (folder / CONFIG, *files) if not path.exists()]:
        raise TapJepaError(
            f"{folder} lacks {first_few(missing)}. Give a folder that `save_pretrained` wrote "
            "with safetensors, or a .pt file itself."
        )
    tensors = {}
    for file in files:
        for key, tensor in map_safetensors(file).items():
            name = _WRAPPERS.sub("", key)
            for theirs, ours in _HUB_NAMES.items():
                name = name.replace(theirs, ours)
            if not name.startswith(_CLASSIFIER):
                tensors[name] = tensor
    if not any(name.startswith("predictor.") for name in tensors):
        raise TapJepaError(f"{folder} holds a model with no predictor. {ONLY_VJEPA}")
    for index, token in enumerate(tensors.pop("predictor.embeddings.mask_tokens", ())):
        tensors[f"predictor.mask_tokens.{index}"] = token
    for query in [name for name in tensors if ".attn.query." in name]:
        parts = [query.replace("query", part) for part in ("query", "key", "value")]
        if all(part in tensors for part in parts):
            tensors[query.replace("query", "qkv")] = torch.cat([tensors.pop(p) for p in parts])
    return Checkpoint(folder, tensors, config)
