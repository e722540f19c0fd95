"""Letting a plain DataLoader take a batch of tokens as it is, and not copy it by stacking."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.utils.data import default_collate

# Despite its name, this is the place that `default_collate`'s documentation gives for new types.
from torch.utils.data._utils.collate import default_collate_fn_map


class BatchItem(dict[str, Any]):
    """An item whose tokens are one of the rows of a batch."""

    batch: Tensor


def items_of(batch: Tensor, others: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """An item for each clip's tokens, with its other entries."""
    items: list[dict[str, Any]] = []
    for tokens, entries in zip(batch, others, strict=True):
        item = BatchItem(entries, tokens=tokens)
        item.batch = batch
        items.append(item)
    return items


def _collate(items: list[BatchItem], **_: object) -> Any:
    batch = items[0].batch
    is_untouched = len(items) == len(batch) and all(
        isinstance(item.get("tokens"), Tensor) and item["tokens"].is_set_to(row)
        for item, row in zip(items, batch, strict=True)
    )
    if not is_untouched:
        return default_collate(list(map(dict, items)))
    others = [{key: value for key, value in item.items() if key != "tokens"} for item in items]
    return default_collate(others) | {"tokens": batch}


default_collate_fn_map[BatchItem] = _collate
