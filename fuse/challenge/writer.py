"""Writing the challenge's zip."""

import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson

from tapjepa.core.arrays import Floats, Ints
from tapjepa.core.data.labels import Classes, pair_codes, split_codes
from tapjepa.core.errors import TapJepaError
from tapjepa.core.scoring.metrics import top_columns
from tapjepa.core.system.files import replacing

MEMBER = "test.json"
HEADER = {"version": "0.2", "challenge": "action_anticipation"}
ACTION_KEYS = 100
LEAST_GAP_SECONDS = 1.0
BLOCK_NUMBERS = 500_000
MOST_BYTES_A_NUMBER = 32


class Supervision(NamedTuple):
    """The organisers' Supervision Levels Scale: pretraining, training labels and training data."""

    sls_pt: int
    sls_tl: int
    sls_td: int

    @classmethod
    def of(cls, trained_on_validation: bool) -> Supervision:
        """Our levels: public self-supervised pretraining, full labels, and the splits used."""
        return cls(3, 3, 4 if trained_on_validation else 3)


def untied(scores: Floats) -> Floats:
    """Break ties in scores [clip, class] by the least step, so that every reader ranks alike."""
    order = np.argsort(-scores, axis=1, kind="stable")
    bits = np.take_along_axis(scores, order, 1).view(np.int32).astype(np.int64)
    # Integers that are ordered as the floats are, and in which neighbours differ by one.
    levels = np.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    places = np.arange(scores.shape[1])
    levels = np.minimum.accumulate(levels + places, axis=1) - places
    falling = np.where(levels < 0, 0x80000000 - levels, levels).astype(np.uint32).view(np.float32)
    result = np.empty_like(scores)
    np.put_along_axis(result, order, falling, 1)
    return result


def write_challenge(
    path: Path, ids: Sequence[str], scores: Floats, classes: Classes, supervision: Supervision
) -> None:
    """Write scores [action, class] a block at a time, so that a large file takes little memory."""
    if not np.isfinite(scores).all():
        raise TapJepaError("Some scores are not finite, and the evaluator would rank those first.")
    if len(set(ids)) != len(ids) or scores.shape != (len(ids), sum(classes.sizes)):
        raise TapJepaError("A challenge file needs one row of scores for each id, and no id twice.")
    opening = orjson.dumps(HEADER | supervision._asdict())[:-1] + b',"results":{'
    numbers_a_row = sum(classes.annotated.sizes) + ACTION_KEYS
    is_huge = len(ids) * numbers_a_row * MOST_BYTES_A_NUMBER > zipfile.ZIP64_LIMIT
    size = max(1, BLOCK_NUMBERS // numbers_a_row)
    with (
        replacing(path) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open(MEMBER, "w", force_zip64=is_huge) as member,
    ):
        member.write(opening)
        for start in range(0, len(ids), size):
            entries = _entries(ids[start : start + size], scores[start : start + size], classes)
            member.write(("," * (start > 0) + ",".join(entries)).encode())
        member.write(b"}}")


def _entries(ids: Sequence[str], scores: Floats, classes: Classes) -> Iterator[str]:
    """Each action's JSON entry, with every class of each annotated field and the best pairs."""
    fields = classes.by_field(scores)
    # Nine digits tell every 32-bit float from its neighbours.
    tables = {
        field: ",".join(f'"{label}":%.8e' for label in range(len(counts)))
        for field, counts in classes.annotated.counts.items()
    }
    values = [untied(fields[field]).tolist() for field in tables]
    if classes.pairs:
        keys, best = _best_pairs(fields["action"], classes)
        tables["action"] = ",".join(['"%s":%.8e'] * best.shape[1])
        rows = zip(keys, untied(best).tolist(), strict=True)
        values.append([list(chain.from_iterable(zip(*row, strict=True))) for row in rows])
    template = "%s:{" + ",".join(f'"{field}":{{{table}}}' for field, table in tables.items()) + "}"
    for name, *row in zip(ids, *values, strict=True):
        yield template % (orjson.dumps(name).decode(), *chain.from_iterable(row))


def _best_pairs(known: Floats, classes: Classes) -> tuple[np.ndarray, Floats]:
    """The keys and scores [action, 100] of the best pairs, or of all where there are fewer."""
    pairs = _padded_pairs(classes)
    keys = np.array(
        [f"{verb},{noun}" for verb, noun in zip(*split_codes(pairs), strict=True)], object
    )
    last = np.repeat(known.min(axis=1, keepdims=True) - 1, len(pairs) - known.shape[1], axis=1)
    padded = np.hstack([known, last])
    top = top_columns(padded, ACTION_KEYS)
    return keys[top], np.take_along_axis(padded, top, 1)


def _padded_pairs(classes: Classes) -> Ints:
    """The known pairs, then other valid pairs until there are a hundred or none is left."""
    known = classes.labels["action"]
    grid = product(*map(range, classes.annotated.sizes))
    codes = pair_codes(*np.array(list(islice(grid, 2 * ACTION_KEYS))).T)
    return np.concatenate([known, np.setdiff1d(codes, known)[: max(0, ACTION_KEYS - len(known))]])
