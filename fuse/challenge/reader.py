"""Reading any tool's challenge file."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson

from tapjepa.core.arrays import Doubles, Ints
from tapjepa.core.data.labels import PAIR_BASE, FieldName, Labels, LabelSpace, pair_codes
from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.scoring.metrics import top_columns

MAX_JSON_BYTES = 1_000_000_000
MINUS_INFINITY = -1e300
"""Stands for -Infinity, which JSON lacks. The sum of two such scores is still finite."""
NO_PAIR = -1

Entries = dict[str, dict[str, Any]]


class FileScores(NamedTuple):
    """A model's scores for some actions."""

    annotated: dict[FieldName, Doubles]
    """[action, class] for each annotated field."""
    pairs: Ints | None = None
    """[action, place]: the codes of the pairs that have a score, or NO_PAIR."""
    pair_scores: Doubles | None = None

    def top_labels(self) -> Labels:
        """The five best labels of each field."""
        top = {field: top_columns(scores) for field, scores in self.annotated.items()}
        if "verb" not in top:
            return top
        top["action"] = self.best_products()
        if self.pairs is not None and self.pair_scores is not None:
            own = np.take_along_axis(self.pairs, top_columns(self.pair_scores), 1)
            has_own = self.pairs[:, 0] != NO_PAIR
            top["action"][has_own] = own[has_own]
        return top

    def best_products(self) -> Ints:
        """The five best pairs by softmax(verb) x softmax(noun), and so by the sum of the scores."""
        verbs, nouns = (top_columns(scores) for scores in self.annotated.values())
        verb_scores = np.take_along_axis(self.annotated["verb"], verbs, 1)
        noun_scores = np.take_along_axis(self.annotated["noun"], nouns, 1)
        sums = (verb_scores[:, :, None] + noun_scores[:, None, :]).reshape(len(verbs), -1)
        pairs = pair_codes(verbs[:, :, None], nouns[:, None, :]).reshape(len(verbs), -1)
        return np.take_along_axis(pairs, top_columns(sums), 1)


def read_results(path: Path) -> Entries:
    """The `results` of a JSON file, or of a zip that holds one."""
    try:
        text = _json_bytes(path).decode("utf-8-sig")
        if "-Infinity" in text:
            text = re.sub(r":\s*-Infinity", f":{MINUS_INFINITY}", text)
        document = orjson.loads(text)
    except (ValueError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise TapJepaError(
            f"{path} is not JSON in UTF-8, or a zip of it: {error}. NaN and +Infinity are refused."
        ) from None
    if not isinstance(document, dict) or not isinstance(results := document.get("results"), dict):
        raise TapJepaError(f"{path} has no `results` object.")
    return results


def _json_bytes(path: Path) -> bytes:
    too_large = TapJepaError(f"{path} holds more than the limit of {MAX_JSON_BYTES:,} bytes.")
    if path.stat().st_size > MAX_JSON_BYTES:
        raise too_large
    if not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if re.fullmatch(r"[^/]+\.json", name)]
        if len(names) != 1:
            raise TapJepaError(f"{path} needs one JSON file at its root, and has {len(names)}.")
        if archive.getinfo(names[0]).file_size > MAX_JSON_BYTES:
            raise too_large
        return archive.read(names[0])


def require_ids(
    path: Path, found: Sequence[str], needed: Sequence[str], known: Sequence[str]
) -> None:
    """Refuse a file that lacks a needed action, or that has an unknown action."""
    if missing := sorted(set(needed) - set(found)):
        raise TapJepaError(
            f"{path} lacks {len(missing):,} of {len(needed):,} actions: {first_few(missing)}. "
            "Is it for another split?"
        )
    if unknown := sorted(set(found) - set(known)):
        raise TapJepaError(f"{path} has unknown actions: {first_few(unknown)}.")


def scores_in(path: Path, results: Entries, ids: Sequence[str], space: LabelSpace) -> FileScores:
    """The scores of these actions. `require_ids` must have passed for them."""
    entries = {name: results[name] for name in ids}
    annotated = {f: _matrix(path, entries, f, len(names)) for f, names in space.names.items()}
    listed = [entry.get("action") for entry in entries.values()]
    if not space.has_pairs or all(scores is None for scores in listed):
        return FileScores(annotated)
    fewest = min(5, len(space.names["verb"]) * len(space.names["noun"]))
    most = max([fewest, *(len(scores) for scores in listed if isinstance(scores, dict))])
    pairs, pair_scores = np.full((len(ids), most), NO_PAIR), np.full((len(ids), most), -np.inf)
    codes: dict[str, int] = {}
    for row, (name, scores) in enumerate(zip(ids, listed, strict=True)):
        if scores is None:
            continue
        if not (isinstance(scores, dict) and len(scores) >= fewest and _numbers(scores.values())):
            raise TapJepaError(
                f"{path}: {name} needs at least {fewest} action scores, all numbers."
            )
        for key in scores.keys() - codes.keys():
            if not (match := re.fullmatch(r"(\d{1,4}), ?(\d{1,4})", key)):
                raise TapJepaError(f'{path}: {name} has the action key {key!r}, not "verb,noun".')
            codes[key] = int(match[1]) * PAIR_BASE + int(match[2])
        pairs[row, : len(scores)] = list(map(codes.__getitem__, scores))
        pair_scores[row, : len(scores)] = list(scores.values())
    return FileScores(annotated, pairs, pair_scores)


def _matrix(path: Path, entries: Entries, field: str, size: int) -> Doubles:
    keys = [str(label) for label in range(size)]
    # With one key, an itemgetter would give a number and not a tuple.
    rows, wanted, in_order = [], set(keys), itemgetter(*keys, keys[0])
    for name, entry in entries.items():
        scores = entry.get(field) if isinstance(entry, dict) else None
        if not isinstance(scores, dict) or scores.keys() != wanted:
            raise TapJepaError(f'{path}: {name} needs {field} scores for "0" to "{size - 1}".')
        rows.append(in_order(scores)[:size])
    if not _numbers(chain.from_iterable(rows)):
        raise TapJepaError(f"{path} has {field} scores that are not numbers.")
    return np.array(rows, np.float64)


def _numbers(values: Any) -> bool:
    return set(map(type, values)) <= {float, int}
