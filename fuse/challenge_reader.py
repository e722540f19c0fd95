"""Reading any tool's challenge file, and checking ours more strictly than the evaluator does."""

import re
import zipfile
import zlib
from collections.abc import Sequence
from itertools import chain
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from tapjepa.core.data.annotations import Ints
from tapjepa.core.data.classes import pair_codes
from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.recipe import FieldName
from tapjepa.core.scoring.metrics import top_columns

MEMBER = "test.json"
HEADER = {"version": "0.2", "challenge": "action_anticipation"}
ACTION_KEYS = 100
MAX_JSON_BYTES = 1_000_000_000

Scores = NDArray[np.float64]


def require_valid(path: Path, ids: Sequence[str], verbs: int, nouns: int) -> None:
    document = _load(path)
    levels = [document.get(key) for key in ("sls_pt", "sls_tl", "sls_td")]
    if any(document.get(key) != value for key, value in HEADER.items()) or not all(
        type(level) is int and 0 <= level <= 5 for level in levels
    ):
        raise TapJepaError(f"{path} needs {HEADER} and three SLS levels from 0 to 5.")
    entries = _entries(path, document, ids)
    for name, entry in entries.items():
        if len(entry.get("action", ())) != ACTION_KEYS:
            raise TapJepaError(f"{path}: {name} needs exactly {ACTION_KEYS} action scores.")
    _top_labels(path, entries, verbs, nouns)


def read_top_labels(
    path: Path, ids: Sequence[str], verbs: int, nouns: int
) -> dict[FieldName, Ints]:
    """The five best labels of each field, for each of these actions."""
    return _top_labels(path, _entries(path, _load(path), ids), verbs, nouns)


def _load(path: Path) -> dict[str, Any]:
    try:
        document = orjson.loads(_json_bytes(path).decode("utf-8-sig"))
    except (ValueError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
        raise TapJepaError(
            f"{path} is not JSON in UTF-8, or a zip of it: {error}. NaN and Infinity are not JSON."
        ) from None
    if not isinstance(document, dict) or not isinstance(document.get("results"), dict):
        raise TapJepaError(f"{path} has no `results` object.")
    return document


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


def _entries(path: Path, document: dict[str, Any], ids: Sequence[str]) -> dict[str, dict[str, Any]]:
    results = document["results"]
    if missing := [name for name in ids if not isinstance(results.get(name), dict)]:
        raise TapJepaError(
            f"{path} lacks {len(missing):,} of {len(ids):,} actions: {first_few(missing)}. "
            "Is it for another split?"
        )
    if len(results) > len(ids):
        raise TapJepaError(f"{path} has unknown actions: {first_few(results.keys() - set(ids))}.")
    return {name: results[name] for name in ids}


def _top_labels(
    path: Path, entries: dict[str, dict[str, Any]], verbs: int, nouns: int
) -> dict[FieldName, Ints]:
    verb, noun = _matrix(path, entries, "verb", verbs), _matrix(path, entries, "noun", nouns)
    top_verbs, top_nouns = top_columns(verb), top_columns(noun)
    # With no action scores, pairs rank by softmax(verb) x softmax(noun), and so by the sum.
    best_verbs, best_nouns = (
        np.take_along_axis(verb, top_verbs, 1),
        np.take_along_axis(noun, top_nouns, 1),
    )
    sums = (best_verbs[:, :, None] + best_nouns[:, None, :]).reshape(len(verb), -1)
    pairs = pair_codes(top_verbs[:, :, None], top_nouns[:, None, :]).reshape(len(verb), -1)
    actions = np.full((len(verb), 5), -1)
    best = np.take_along_axis(pairs, top_columns(sums), 1)
    actions[:, : best.shape[1]] = best
    codes: dict[str, int] = {}
    for row, (name, entry) in enumerate(entries.items()):
        if "action" in entry:
            actions[row] = _top_actions(f"{path}: {name}", entry["action"], codes)
    return {"verb": top_verbs, "noun": top_nouns, "action": actions}


def _matrix(path: Path, entries: dict[str, dict[str, Any]], field: str, size: int) -> Scores:
    keys = [str(label) for label in range(size)]
    rows, wanted = [], set(keys)
    for name, entry in entries.items():
        scores = entry.get(field)
        if not isinstance(scores, dict) or scores.keys() != wanted:
            raise TapJepaError(f'{path}: {name} needs {field} scores for "0" to "{size - 1}".')
        rows.append(itemgetter(*keys, "0")(scores)[:size])
    if not set(map(type, chain.from_iterable(rows))) <= {float, int}:
        raise TapJepaError(f"{path} has {field} scores that are not numbers.")
    return np.array(rows, np.float64)


def _top_actions(where: str, scores: Any, codes: dict[str, int]) -> list[int]:
    if (
        not isinstance(scores, dict)
        or len(scores) < 5
        or not set(map(type, scores.values())) <= {float, int}
    ):
        raise TapJepaError(f"{where} needs at least 5 action scores, all of them numbers.")
    for key in scores:
        if key not in codes:
            if not (match := re.fullmatch(r"(\d{1,4}), ?(\d{1,4})", key)):
                raise TapJepaError(f'{where} has the action key {key!r}, which is not "verb,noun".')
            codes[key] = int(pair_codes(np.array(int(match[1])), np.array(int(match[2]))))
    return [codes[key] for key in sorted(scores, key=scores.__getitem__, reverse=True)[:5]]
