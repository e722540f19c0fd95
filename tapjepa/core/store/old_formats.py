"""Reading what formats 1 and 2 stored.

All of it happens in memory, so a read-only folder opens too. The commands that write to a folder
then save it, one whole file at a time. Chunks, probes, scores and training states are the same in
every format, and are never rewritten.

Format 2's documents are valid today. But its stores had no index, and its runs did not record their
rows: both meant the folder's annotations, which could not change. So a folder keeps a copy of those
when it is upgraded, also for the runs of borrowers, which it cannot see.

Format 1's documents are turned into today's here. They had no checksums, but they stated most
things twice, and the two are compared.
"""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import orjson
from pydantic import BaseModel

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import UNKNOWN_STOP, Actions, Split, VideoInfo
from tapjepa.core.data.labels import Classes, FieldName
from tapjepa.core.data.windows import EVALUATION, View
from tapjepa.core.errors import StoreError
from tapjepa.core.recipe import Recipe
from tapjepa.core.store import lineage
from tapjepa.core.store.documents import FORMAT, Content
from tapjepa.core.store.header import StoreHeader
from tapjepa.core.store.index import Index
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.request import Request

FORMER_ANNOTATIONS = "annotations.format2.json"
EDITION = lineage.digest("format 1")
"""The edition of every clip that format 1 stored."""
CONSTANTS = {"clip.fps": 8.0, "clip.gap": 1.0, "cache.flip": True}
"""Values that were fixed in format 1 and are settings now. They are today's defaults."""


def is_old(document: Path) -> bool:
    """Whether there is a document, and an earlier release wrote it."""
    return document.exists() and orjson.loads(document.read_bytes()).get("format") != FORMAT


def index(header: StoreHeader, request: Request, arrays: Iterable[tuple[Split, View]]) -> Index:
    """The index of a store that predates indexes. Its rows were each split's rows, in order."""
    found, now = Index(), lineage.Facts()
    for split, actions in request.annotations.splits.items():
        found = found.with_shelf(split, EVALUATION, actions.row_keys)
        now |= lineage.action_facts(split, actions)
    lineage.judge(header.actions, {fact: now.get(fact) for fact in header.actions}).require_current(
        "The store holds tokens made otherwise",
        "Go back to the annotations that it was made with for one `tapjepa extract`. After that "
        "they may change.",
    )
    for split, view in arrays:
        if view.kind == "scan":
            found = found.with_shelf(split, view, request.table(split, view).row_keys)
    return found


class _Part(BaseModel, extra="forbid"):
    pass


class _Versioned(_Part):
    format: Literal[1]


class _Work(_Versioned):
    recipe: Recipe
    data_roots: list[str]
    skipped_videos: list[str]


class _Actions(_Part):
    narration_ids: list[str]
    video_ids: list[str]
    participant_ids: list[str]
    start_ns: list[int]
    verbs: list[int]
    nouns: list[int]


class _Annotations(_Part):
    splits: dict[Split, _Actions]
    verb_names: list[str]
    noun_names: list[str]
    tail_verbs: list[int]
    tail_nouns: list[int]
    unseen_participants: list[str]
    videos: dict[str, VideoInfo]


class _Header(_Versioned):
    fingerprint: dict[str, Any]
    layout: Layout
    record: list[Any]
    encoder_tokens: int


class _Run(_Versioned):
    recipe: Recipe
    labels: str
    left_out_videos: list[str]
    trained_on_validation: bool
    holdout_rows: list[int]
    classes: Classes


class _Model(_Versioned):
    recipe: Recipe
    layout: Layout
    fingerprint: dict[str, Any]
    classes: Classes
    verb_names: list[str]
    noun_names: list[str]
    replicas: list[int]


def _recipe(recipe: Recipe) -> Recipe:
    """The recipe with `cache.plain` off: format 1 never gave training actions the plain view."""
    return recipe.model_copy(update={"cache": recipe.cache.model_copy(update={"plain": False})})


def work(content: Content) -> Content:
    """Upgrade a work.json of format 1."""
    old = _Work.model_validate(content)
    return {**old.model_dump(exclude={"format"}), "recipe": _recipe(old.recipe)}


def annotations(content: Content, store: Path) -> Content:
    """Upgrade an annotations.json of format 1, which had no stop times."""
    old = _Annotations.model_validate(content)
    names: dict[FieldName, list[str]] = {"verb": old.verb_names, "noun": old.noun_names}
    splits = {}
    for split, actions in old.splits.items():
        labels = {} if split == "test" else {"verb": actions.verbs, "noun": actions.nouns}
        if len({len(column) for _, column in actions}) > 1:
            raise ValueError(f"the columns of {split} differ in length")
        for column, known in zip(labels.values(), names.values(), strict=False):
            if not 0 <= min(column) <= max(column) < len(known):
                raise ValueError(f"{split} has a label that is no class")
        group = store / split / "zarr.json"
        if group.exists() and _narration_ids(group) != actions.narration_ids:
            raise ValueError(f"its ids are not those in {group}")
        splits[split] = {
            "ids": actions.narration_ids,
            "video_ids": actions.video_ids,
            "participant_ids": actions.participant_ids,
            "start_ns": actions.start_ns,
            "stop_ns": [UNKNOWN_STOP] * len(actions.start_ns),
            "annotated": labels,
        }
    dataset = {
        "splits": splits,
        "space": {"names": names},
        "videos": old.videos,
        "tail_classes": {"verb": old.tail_verbs, "noun": old.tail_nouns},
        "unseen_participants": old.unseen_participants,
    }
    return {"annotations": dataset}


def _narration_ids(group: Path) -> Any:
    try:
        return orjson.loads(group.read_bytes())["attributes"]["narration_ids"]
    except ValueError, KeyError:
        return None


def store_header(content: Content, request: Request) -> Content:
    """Upgrade the attributes of a tokens.zarr of format 1, which did not record its sources."""
    old = _Header.model_validate(content)
    layout = Layout.of(request.recipe, old.layout.width)
    record = orjson.loads(orjson.dumps(layout.dtype.descr))
    if (record, layout.encoder_tokens) != (old.record, old.encoder_tokens):
        raise ValueError("its layout, its record and the recipe in work.json disagree")
    stated = {*old.fingerprint, *CONSTANTS, *lineage.FORMER_VALUES}
    if not lineage.token_settings(request.recipe).keys() <= stated:
        raise ValueError("its fingerprint lacks a setting")
    actions: lineage.Facts = {}
    for split, table in request.annotations.splits.items():
        actions |= lineage.action_facts(split, table)
    videos = {
        video: {"edition": EDITION, "origin": None, "faulty": video in request.skipped_videos}
        for video in sorted(request.annotations.video_ids)
    }
    return {
        "fingerprint": {"derived_from": None} | old.fingerprint | CONSTANTS,
        "actions": actions,
        "layout": layout,
        "record": record,
        "encoder_tokens": layout.encoder_tokens,
        "videos": videos,
    }


def run(content: Content, request: Request, name: str) -> Content:
    """Upgrade a run.json of format 1, whose probes were trained on clips of format 1."""
    old = _Run.model_validate(content)
    splits = _labelled_splits(old, request, name)
    origin = lineage.token_settings(old.recipe)
    trained_videos: set[str] = set()
    trained: dict[FieldName, list[int]] = {"verb": [], "noun": []}
    for split in splits:
        actions = request.annotations.split(split)
        origin |= lineage.action_facts(split, actions) | lineage.label_facts(split, actions)
        held = old.holdout_rows if split == "validation" else []
        actions = actions.take(np.setdiff1d(np.arange(len(actions)), held))
        trained_videos.update(actions.video_ids)
        for field, labels in trained.items():
            labels += actions.annotated[field].tolist()
    counted = Classes.count(request.annotations.space, {f: np.array(v) for f, v in trained.items()})
    has_same_counts = np.array_equal(counted.counts["action"], old.classes.counts.get("action", ()))
    if counted.pairs != old.classes.pairs or not has_same_counts:
        raise ValueError("its classes are not those of its training actions")
    origin |= lineage.clip_facts(dict.fromkeys(trained_videos - set(old.left_out_videos), EDITION))
    return {
        "recipe": _recipe(old.recipe),
        "classes": old.classes,
        "holdout_split": "validation",
        "holdout_rows": old.holdout_rows,
        "trained_on_validation": old.trained_on_validation,
        "left_out_videos": old.left_out_videos,
        "origin": origin,
        "has_ledgers": False,
    }


def _labelled_splits(old: _Run, request: Request, name: str) -> list[Split]:
    """The splits that the run knew, found from its digest of their labels."""
    digest = hashlib.sha256(" ".join(map(str, old.classes.sizes[:2])).encode())
    splits: list[Split] = []
    for split in ("train", "validation"):
        splits.append(split)
        for labels in request.annotations.split(split).annotated.values():
            digest.update(labels.tobytes())
        if digest.hexdigest()[:16] == old.labels:
            return splits
    raise StoreError(
        f"Run {name} is stale: the labels changed. Name a new run with --run, or go back to what "
        "this one was made from."
    )


def outcome(content: Content) -> Content:
    """Upgrade an outcome.json of format 1. It lacks only a checksum, so its content stays."""
    return content


def ledger(folder: Path, holdout_rows: Ints, request: Request) -> Content:
    """Make the files.json that a replica of format 1 lacked.

    A video that has a legal frame and no scores must have been skipped. If only some epochs were
    scored again after that video arrived, the other epochs' scores are left out.
    """
    parts: dict[str, tuple[Split, Actions]] = {
        "holdout": ("validation", request.annotations.split("validation").take(holdout_rows)),
        "test": ("test", request.annotations.split("test")),
    }
    names = sorted(path.name for path in folder.glob("epoch*.safetensors"))
    scored_from = {}
    for part, (split, table) in parts.items():
        files = folder.glob(f"epoch*.{part}.npy")
        by_epoch = sorted(files, key=lambda path: int(re.findall(r"\d+", path.name)[0]))
        scored = {path.name: _scored_videos(path, table) for path in by_epoch}
        if readable := [videos for videos in scored.values() if videos is not None]:
            names += [name for name, videos in scored.items() if videos == readable[-1]]
            legal = request.recipe.window.has_frame(table, EVALUATION, {})
            editions = {
                video: EDITION if video in readable[-1] else lineage.SKIPPED
                for video in sorted(set(table.take(np.flatnonzero(legal)).video_ids))
            }
            actions = lineage.action_facts(split, request.annotations.split(split))
            scored_from[part] = actions | lineage.clip_facts(editions)
    return {"checksums": dict.fromkeys(names), "scored_from": scored_from}


def _scored_videos(path: Path, table: Actions) -> set[str] | None:
    """The videos whose last action has scores in a file; or None if the file cannot be read."""
    try:
        logits = np.load(path, mmap_mode="r")
    except Exception:  # A damaged header can raise nearly anything.
        return None
    if logits.ndim != 2 or len(logits) != len(table):
        return None
    return {
        video
        for video, rows in table.rows_by_video().items()
        if not np.isnan(logits[rows[table.start_ns[rows].argmax()], 0])
    }


def model(content: Content) -> Content:
    """Upgrade an exported model.json of format 1, whose probes had no checksums."""
    old = _Model.model_validate(content)
    recipe = _recipe(old.recipe)
    epochs = recipe.fusion.epochs(recipe.train.epoch_count)
    run = {
        "recipe": recipe,
        "classes": old.classes,
        "replicas": old.replicas,
        "epochs": list(epochs),
    }
    return {
        "recipe": recipe,
        "layout": old.layout,
        "fingerprint": old.fingerprint | CONSTANTS,
        "space": {"names": {"verb": old.verb_names, "noun": old.noun_names}},
        "runs": [run],
        "checksums": None,
    }
