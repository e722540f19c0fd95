"""Turning one of Meta's trained EK-100 probes into an exported model."""

import hashlib
import re
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from tapjepa.core.data.annotations import Annotations
from tapjepa.core.data.epic_files import OFFICIAL_CLASSES, epic_file
from tapjepa.core.data.folder import read_annotations
from tapjepa.core.data.labels import Classes, Labels, pair_codes
from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.nn.devices import choose_device
from tapjepa.core.recipe import Recipe, parse_sets
from tapjepa.core.store import lineage
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.lineage import Facts
from tapjepa.core.system.console import say
from tapjepa.core.system.files import write_bytes
from tapjepa.extract.backbone.catalogue import (
    ENCODER_SIZES,
    PROBE_RELEASES,
    ProbeRelease,
    fetch_probe,
)
from tapjepa.extract.backbone.model import WEIGHTS_KEY, Backbone
from tapjepa.extract.backbone.precision import resolve_products
from tapjepa.extract.backbone.tensor_files import map_torch_file
from tapjepa.inference.export.card import imported_card
from tapjepa.inference.export.run import write_model
from tapjepa.inference.export.saved_model import ModelDocument, SavedModel, SavedRun
from tapjepa.probe.models.attentive import AttentiveProbe

METAS_SETTINGS = {
    "backbone.mask_token": 1,
    "backbone.rescale_positions": "none",
    "clip.frames": 32,
    "clip.fps": 8,
    "clip.gap": 1,
    "probe.replicas": 1,
    "probe.kind": "attentive",
    "probe.blocks": 4,
    "probe.heads": 16,
    "train.epochs": 1,
    "train.loss": "focal",
    # These three keep the arithmetic near to exact. Without a GPU, fp16 stands for fp32.
    "backbone.precision": "fp16",
    "cache.bits": 16,
    "train.precision": "fp32",
}
ADJUSTABLE = (
    *("backbone.", "clip.", "cache.bits", "probe.heads", "probe.blocks", "train.precision"),
    *("fusion.prior_power", "fusion.action_mix"),
)
ACTION_ORDER_SHA256 = "19d8d20f87fa8fcd"
NEVER_PREDICTED = -10_000.0
"""The logit of a noun that Meta's probes have no column for."""
ANNOTATIONS_URL = "https://github.com/epic-kitchens/epic-kitchens-100-annotations"

_QUERIES = "pooler.query_tokens"
_METAS_PREFIXES = {
    "blocks.": "pooler.blocks.",
    "query_block.queries": _QUERIES,
    "query_block.q.": "pooler.cross_attention_block.xattn.q.",
    "query_block.kv.": "pooler.cross_attention_block.xattn.kv.",
    "query_block.": "pooler.cross_attention_block.",
    "classifiers.0.": "verb_classifier.",
    "classifiers.1.": "noun_classifier.",
    "classifiers.2.": "action_classifier.",
}
"""How our tensors' names begin in Meta's files. The first that fits counts."""


def import_probe(name_or_file: str, folder: Path, out: Path, sets: Sequence[str]) -> None:
    """Write the model of a probe. `folder` has EK-100's annotations, which name its columns."""
    changes = parse_sets(sets)
    _require_adjustable(changes)
    annotations = _read_ek100(folder)
    labels = _labels_of_columns(annotations)
    classes = Classes.count(annotations.space, annotations.splits["train"].annotated)

    path = fetch_probe(name_or_file)
    tensors = map_torch_file(path, partial(_first_probe, path), verify=True)
    width = tensors[_QUERIES].shape[-1]
    recipe, backbone_facts = _backbone_for(path, width, changes)
    weights = _under_our_names(path, tensors, recipe, [len(some) for some in labels.values()])
    _reorder_classifiers(weights, labels, classes)

    document = ModelDocument(
        recipe=recipe,
        layout=Layout.of(recipe, width),
        fingerprint=lineage.token_settings(recipe) | backbone_facts,
        space=annotations.space,
        runs=[SavedRun(recipe=recipe, classes=classes, replicas=[0], epochs=[1])],
        checksums={},
    )
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".imported-", dir=out.absolute().parent) as scratch:
        probe_file = Path(scratch, "probe.safetensors")
        write_bytes(probe_file, safetensors.torch.save(weights))
        model = SavedModel(document, lambda _: probe_file, None, [])
        write_model(model, imported_card(document, path.name, _described(changes)), out)


def _require_adjustable(changes: Mapping[str, Any]) -> None:
    metas = Recipe().updated(METAS_SETTINGS)
    before, after = metas.flat(), metas.updated(changes).flat()
    if fixed := [k for k in before if before[k] != after[k] and not k.startswith(ADJUSTABLE)]:
        allowed = (f"{key}*" if key.endswith(".") else key for key in ADJUSTABLE)
        raise TapJepaError(
            f"{first_few(fixed)} cannot be set for a probe that is already trained. "
            f"These can: {', '.join(allowed)}."
        )


def _described(changes: Mapping[str, Any]) -> list[str]:
    """The card names the backbone elsewhere, and without the folders of this machine."""
    return [f"{key}={value}" for key, value in changes.items() if key != "backbone.checkpoint"]


def _read_ek100(folder: Path) -> Annotations:
    if not (folder.is_dir() and epic_file(folder, "train")):
        raise TapJepaError(
            f"{folder} has no EPIC_100_train.csv, which gives the order of the probe's classes. "
            f"Get the annotations from {ANNOTATIONS_URL}."
        )
    for field in OFFICIAL_CLASSES:
        if not epic_file(folder, f"{field}_classes"):
            say(f"{folder} has no EPIC_100_{field}_classes.csv, so {field}s get numbers as names.")
    return read_annotations(folder, ["train"])


def _labels_of_columns(annotations: Annotations) -> Labels:
    """The label of each of Meta's columns, by field."""
    train = annotations.splits["train"].annotated
    # Meta numbers actions as CPython iterates this set. That depends on the order in which it is
    # filled: by narration_id as text, as both the official file and our splits are sorted.
    pairs = list(set(zip(train["verb"].tolist(), train["noun"].tolist(), strict=True)))
    lines = "\n".join(f"{verb},{noun}" for verb, noun in pairs)
    if not hashlib.sha256(lines.encode()).hexdigest().startswith(ACTION_ORDER_SHA256):
        raise TapJepaError(
            f"{annotations.files['train'].path} gives {len(pairs):,} actions in another order than "
            "that of Meta's 3,568 columns, so they would get wrong names. Use the official file, "
            f"unedited, from {ANNOTATIONS_URL}."
        )
    return {
        "verb": np.unique(train["verb"]),
        "noun": np.unique(train["noun"]),
        "action": pair_codes(*np.array(pairs).T),
    }


def _first_probe(path: Path, content: Any) -> dict[str, Tensor]:
    probes = content.get("classifiers") if isinstance(content, Mapping) else None
    first = probes[0] if isinstance(probes, list | tuple) and probes else None
    named = first.items() if isinstance(first, Mapping) else ()
    tensors = {re.sub(r"^(module\.)+", "", str(name)): tensor for name, tensor in named}
    are_tensors = all(isinstance(tensor, Tensor) and tensor.ndim for tensor in tensors.values())
    if _QUERIES not in tensors or not are_tensors:
        raise TapJepaError(
            f"{path} is not a probe in Meta's form: it needs a list `classifiers`, whose first "
            f"entry holds only weights, among them {_QUERIES}."
        )
    return tensors


def _backbone_for(path: Path, width: int, changes: Mapping[str, Any]) -> tuple[Recipe, Facts]:
    """The recipe of a probe of this width, and the facts by which its backbone is recognised.

    Meta's own backbone is not opened, so it is downloaded only when a prediction needs it.
    """
    release = _release_of(path, width)
    recipe = Recipe().updated(
        METAS_SETTINGS
        | {"backbone.checkpoint": release.checkpoint, "clip.resolution": release.resolution}
        | dict(changes)
    )
    if recipe.backbone.checkpoint == release.checkpoint:
        backbone_width = release.width
        facts: Facts = {"backbone.heads": ENCODER_SIZES[release.width].heads}
        if release.weights_digest:
            facts[WEIGHTS_KEY] = release.weights_digest
    else:
        exact = recipe.updated({"backbone.precision": "fp32", "backbone.products": "float"})
        backbone = Backbone.open(exact.backbone, "cpu", compiled=False)
        backbone_width, facts = backbone.architecture.encoder.width, backbone.fingerprint()
        if backbone.architecture.version_2_1:
            say(
                f"{backbone.checkpoint.path} is V-JEPA 2.1. Meta's probes were trained on V-JEPA 2."
            )
    if width != backbone_width:
        known = " and ".join(f"{name} has {one.width}" for name, one in PROBE_RELEASES.items())
        raise TapJepaError(
            f"{path} is a probe of width {width}, but the tokens of {recipe.backbone.checkpoint} "
            f"have width {backbone_width}. Of Meta's probes, {known}."
        )
    precision = recipe.backbone.precision
    return recipe, facts | {
        "backbone.precision": "fp16" if precision == "auto" else precision,
        "backbone.products": resolve_products(recipe.backbone, choose_device("auto")),
    }


def _release_of(path: Path, width: int) -> ProbeRelease:
    """The release that a file is named for; or else that of its width; or else the first."""
    releases = PROBE_RELEASES.values()
    by_width = next((one for one in releases if one.width == width), next(iter(releases)))
    return PROBE_RELEASES.get(path.stem, by_width)


def _under_our_names(
    path: Path, tensors: Mapping[str, Tensor], recipe: Recipe, sizes: Sequence[int]
) -> dict[str, Tensor]:
    """Copies of the weights for an `AttentiveProbe`. Each must be there, in shape, and finite."""
    with torch.device("meta"):
        wanted = AttentiveProbe(recipe.probe, tensors[_QUERIES].shape[-1], sizes).state_dict()
    metas_names = {name: _metas_name(name) for name in wanted}
    if missing := sorted(set(metas_names.values()) - set(tensors)):
        raise TapJepaError(f"{path} lacks the tensor {first_few(missing, most=3)}.")
    if unknown := sorted(set(tensors) - set(metas_names.values())):
        raise TapJepaError(f"{path} has the unknown tensor {first_few(unknown, most=3)}.")
    weights = {}
    for name, metas_name in metas_names.items():
        tensor, shape = tensors[metas_name], list(wanted[name].shape)
        metas_shape = [1, *shape] if metas_name == _QUERIES else shape
        if list(tensor.shape) != metas_shape:
            raise TapJepaError(
                f"{path} has {metas_name} in the shape {list(tensor.shape)}, where a probe for "
                f"EK-100 has {metas_shape}."
            )
        weights[name] = torch.empty(shape).copy_(tensor.detach().reshape(shape))
        if not np.isfinite(weights[name].numpy()).all():
            raise TapJepaError(f"{path} is damaged: {metas_name} has values that are not finite.")
    return weights


def _metas_name(name: str) -> str:
    ours = next(prefix for prefix in _METAS_PREFIXES if name.startswith(prefix))
    return _METAS_PREFIXES[ours] + name.removeprefix(ours)


def _reorder_classifiers(weights: dict[str, Tensor], labels: Labels, classes: Classes) -> None:
    """Move each of Meta's columns to the place that its label has among our classes."""
    for index, (field, size) in enumerate(zip(classes.fields, classes.sizes, strict=True)):
        places = torch.from_numpy(classes.columns(field, labels[field]))
        for part, elsewhere in (("weight", 0.0), ("bias", NEVER_PREDICTED)):
            name = f"classifiers.{index}.{part}"
            ours = torch.full((size, *weights[name].shape[1:]), elsewhere)
            weights[name] = ours.index_copy_(0, places, weights[name])
