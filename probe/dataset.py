"""The stored tokens as a torch Dataset, for a user's own training loop."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, default_collate

# Despite its name, this is the place that `default_collate`'s documentation gives for new types.
from torch.utils.data._utils.collate import default_collate_fn_map

from tapjepa.core.arrays import Ints
from tapjepa.core.data.annotations import Actions, Split, answerable_labels
from tapjepa.core.data.holdout import copies_of, holdout_rows, holdout_split, videos_also_in_train
from tapjepa.core.data.labels import Classes, FieldName, LabelSpace
from tapjepa.core.data.windows import EVALUATION, ClipId, each_clip
from tapjepa.core.errors import StoreError, first_few
from tapjepa.core.nn.codec import decode
from tapjepa.core.sizing import sized
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import say
from tapjepa.probe.training.schedule import epoch_views

NO_LABEL = -1


class TokenDataset(Dataset[dict[str, Any]]):
    """A torch Dataset of the tokens and labels of a split's actions that have a clip.

    An item has `id`, `tokens` (float32 [N, D]) and an int for each field. That int is a place in
    `class_names[field]`, which is the same for every split. It is -1 for a hidden label, and -2 or
    less for a class that only held-out actions have. Without a validation.csv, "validation" is the
    videos that are held out of train.csv, and "train" the rest.
    """

    def __init__(self, work: str | Path, split: Split) -> None:
        self._store = store = TokenStore(Work.open(Path(work)))
        annotations, request = store.work.annotations, store.work.request
        stored_split, rows = _rows_of(store.work, split)
        self._actions = actions = annotations.split(stored_split)
        self._recipe = sized(request.recipe, annotations, store.layout.width)
        self._is_training = split == "train"

        views = [EVALUATION]
        if self._is_training:
            views = request.recipe.draws + (views if request.recipe.cache.plain else [])
        usable = {view: request.usable(actions, view, store.first_frame_ns) for view in views}
        # Items must be the same in every epoch. An action that lacks an epoch's view takes another
        # view.
        self._rows = rows[np.logical_or.reduce(list(usable.values()))[rows]]
        self._usable = usable
        for view, mask in usable.items():
            wanted = each_clip(view, actions, rows[mask[rows]].tolist())
            store.require_complete(store.lacking(wanted))
        # In shared memory, so that a DataLoader's persistent workers see it change.
        self._view_number = torch.zeros((), dtype=torch.int64).share_memory_()
        self.set_epoch(0)

        trained = annotations.split("train").take(_rows_of(store.work, "train")[1])
        if split == "validation":
            _note_trained_videos(store, trained, actions.take(rows))
        known, all_names = answerable_labels(annotations, trained), annotations.space.names
        self.space = LabelSpace({f: [names[n] for n in known[f]] for f, names in all_names.items()})
        self.classes = Classes.count(
            self.space, {f: _columns(known[f], labels) for f, labels in trained.annotated.items()}
        )
        self.fields = self.space.fields
        self.ids = [actions.ids[row] for row in self._rows.tolist()]
        self.labels = {field: np.full(len(self), NO_LABEL) for field in self.fields} | {
            field: _columns(known[field], labels[self._rows])
            for field, labels in actions.labels.items()
        }
        self.token_width, self.encoder_tokens = store.layout.width, store.layout.encoder_tokens
        self.sizes = self.classes.sizes

    @property
    def class_names(self) -> dict[FieldName, list[str]]:
        """The name of each class of each field."""
        labels = self.classes.labels.items()
        return {field: [self.space.name(field, n) for n in some.tolist()] for field, some in labels}

    @property
    def class_counts(self) -> dict[FieldName, np.ndarray]:
        """How often each class occurs in train."""
        return self.classes.counts

    def set_epoch(self, epoch: int) -> None:
        """Use the view that `train-probes` uses in an epoch, from 0. Only train's view changes."""
        if self._is_training:
            view = epoch_views(self._recipe, epoch + 1)[-1]
            self._view_number.fill_(list(self._usable).index(view))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return dict(self._read([index])[0])

    def __getitems__(self, indices: list[int]) -> list[dict[str, Any]]:
        """A whole batch, as a DataLoader asks for it. A subclass's `__getitem__` is respected."""
        if type(self).__getitem__ is not TokenDataset.__getitem__:
            return [self[index] for index in indices]
        return self._read(indices)

    def _read(self, indices: list[int]) -> list[dict[str, Any]]:
        layout, entries = self._store.layout, []
        buffer = layout.buffer(1)
        # NumPy asks for huge pages, which are far quicker to fill than torch's.
        batch = torch.from_numpy(np.empty((len(indices), layout.tokens, layout.width), np.float32))
        for index, tokens in zip(indices, batch, strict=True):
            clip = self._clip(int(self._rows[index]))
            self._store.read_into(clip, buffer[0])
            decode(torch.from_numpy(buffer), layout, out=tokens[None])
            labels = {str(field): int(some[index]) for field, some in self.labels.items()}
            entries.append({"id": clip.action_id} | labels)
        return _batch_items(batch, entries)

    def _clip(self, row: int) -> ClipId:
        views = list(self._usable)
        view = next(v for v in (views[int(self._view_number)], *views) if self._usable[v][row])
        (clip,) = each_clip(view, self._actions, [row])
        return clip


def _columns(known: Ints, labels: Ints) -> Ints:
    """Each label's place among the known classes.

    Unknown classes get -2, -3 and so on, because MT5R must tell them apart.
    """
    unknown = np.setdiff1d(labels, known)
    below_hidden = NO_LABEL - 1 - np.searchsorted(unknown, labels)
    return np.where(np.isin(labels, unknown), below_hidden, np.searchsorted(known, labels))


def _note_trained_videos(store: TokenStore, trained: Actions, validation: Actions) -> None:
    annotations = store.work.annotations
    if shared := sorted(videos_also_in_train(annotations, "validation")):
        say(f"These videos of validation have other actions in train: {first_few(shared)}.")
    if copies := copies_of(set(trained.video_ids), validation.video_ids, store.content_ids):
        say(f"These videos of validation are copies of training videos: {first_few(copies)}.")


def _rows_of(work: Work, split: Split) -> tuple[Split, np.ndarray]:
    """The stored split that a name means, and its rows."""
    annotations = work.annotations
    if split in ("train", "validation") and holdout_split(annotations) == "train":
        held = holdout_rows(annotations, work.recipe.train.holdout)
        others = np.setdiff1d(np.arange(len(annotations.split("train"))), held)
        return "train", others if split == "train" else held
    if split not in annotations.splits:
        raise StoreError(
            f"{work.root} has no split {split!r}, only {', '.join(annotations.splits)}."
        )
    return split, np.arange(len(annotations.splits[split]))


class _BatchItem(dict[str, Any]):
    """An item whose tokens are a row of `batch`, so that collating need not copy them."""

    batch: Tensor


def _batch_items(batch: Tensor, others: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """An item for each clip's tokens, with its other entries."""
    items: list[dict[str, Any]] = []
    for tokens, entries in zip(batch, others, strict=True):
        item = _BatchItem(entries, tokens=tokens)
        item.batch = batch
        items.append(item)
    return items


def _collate(items: list[_BatchItem], **_: object) -> Any:
    """Collate items. If their tokens are still the rows of their batch, reuse that batch."""
    batch = items[0].batch
    is_untouched = len(items) == len(batch) and all(
        isinstance(item.get("tokens"), Tensor) and item["tokens"].is_set_to(row)
        for item, row in zip(items, batch, strict=True)
    )
    if not is_untouched:
        return default_collate(list(map(dict, items)))
    others = [{key: value for key, value in item.items() if key != "tokens"} for item in items]
    return default_collate(others) | {"tokens": batch}


default_collate_fn_map[_BatchItem] = _collate
