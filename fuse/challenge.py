"""Writing the challenge's zip."""

import zipfile
from collections.abc import Iterator, Sequence
from itertools import chain, islice, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson

from tapjepa.core.data.annotations import Ints
from tapjepa.core.data.classes import Classes, Floats, class_key, pair_codes
from tapjepa.core.errors import TapJepaError
from tapjepa.core.scoring.metrics import top_columns
from tapjepa.core.system.files import replacing
from tapjepa.fuse.challenge_reader import ACTION_KEYS, HEADER, MEMBER, require_valid

BLOCK_ROWS = 1024


class Supervision(NamedTuple):
    """The organisers' Supervision Levels Scale."""

    sls_pt: int
    sls_tl: int
    sls_td: int

    @classmethod
    def of(cls, trained_on_validation: bool) -> "Supervision":
        """Self-supervised pretraining on public data, full labels, and which splits were used."""
        return cls(3, 3, 4 if trained_on_validation else 3)


def untied(scores: Floats) -> Floats:
    """Scores [clip, class] in which ties fall by the least step, so every reader ranks alike."""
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
    """The file takes its name only after it has been read back and found valid."""
    if not np.isfinite(scores).all():
        raise TapJepaError("Some fused scores are not finite, so the run's scores are damaged.")
    opening = orjson.dumps(HEADER | supervision._asdict())[:-1] + b',"results":{'
    with replacing(path) as file:
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            text = opening + ",".join(_entries(ids, scores, classes)).encode() + b"}}"
            archive.writestr(MEMBER, text)
        del text
        file.flush()
        require_valid(Path(file.name), ids, *classes.sizes[:2])


def _entries(ids: Sequence[str], scores: Floats, classes: Classes) -> Iterator[str]:
    pairs = _padded_pairs(classes)
    keys = np.array([class_key("action", pair) for pair in pairs.tolist()], object)
    # Nine digits tell every 32-bit float from its neighbours.
    verbs, nouns = (",".join(f'"{i}":%.8e' for i in range(size)) for size in classes.sizes[:2])
    actions = ",".join(['"%s":%.8e'] * ACTION_KEYS)
    template = f'%s:{{"verb":{{{verbs}}},"noun":{{{nouns}}},"action":{{{actions}}}}}'
    for start in range(0, len(ids), BLOCK_ROWS):
        fields = classes.by_field(scores[start : start + BLOCK_ROWS])
        known = fields["action"]
        last = np.repeat(known.min(axis=1, keepdims=True) - 1, len(pairs) - known.shape[1], axis=1)
        padded = np.hstack([known, last])
        top = top_columns(padded, ACTION_KEYS)
        values = (fields["verb"], fields["noun"], np.take_along_axis(padded, top, 1))
        rows = zip(ids[start:], keys[top], *(untied(v).tolist() for v in values), strict=False)
        for name, pair_keys, verb, noun, action in rows:
            pair_scores = chain.from_iterable(zip(pair_keys, action, strict=True))
            yield template % (orjson.dumps(name).decode(), *verb, *noun, *pair_scores)


def _padded_pairs(classes: Classes) -> Ints:
    """The known pairs, then as many others as it takes to have a hundred."""
    known = classes.labels["action"]
    verbs, nouns = classes.sizes[:2]
    # With fewer than a hundred possible pairs, the fillers name nouns past the last.
    grid = product(range(verbs), range(max(nouns, -(-ACTION_KEYS // verbs))))
    codes = pair_codes(*np.array(list(islice(grid, 2 * ACTION_KEYS))).T)
    return np.concatenate([known, np.setdiff1d(codes, known)[: max(0, ACTION_KEYS - len(known))]])
