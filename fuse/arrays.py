"""The metrics, class balance and the challenge writer, for arrays from a user's own loop."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from tapjepa.core.arrays import Floats
from tapjepa.core.data.labels import PAIR_BASE, Classes, FieldName, pair_codes
from tapjepa.core.errors import TapJepaError
from tapjepa.core.scoring.metrics import class_mean, top_columns
from tapjepa.core.scoring.objectives import LEAST_PROBABILITY
from tapjepa.fuse.balance import UNTUNED_POWER, Balance, Balancer
from tapjepa.fuse.challenge import writer as challenge
from tapjepa.fuse.challenge.reader import FileScores


def metrics(scores: ArrayLike, labels: ArrayLike) -> dict[str, float]:
    """`top1`, `top5` and `mt5r` in percent, for scores [action, class] and true columns.

    A label of -2 or less is a class that has no column, as in `TokenDataset`. It counts as a miss.
    """
    matrix, true = _matrix(scores, "scores"), np.asarray(labels)
    rows, classes = matrix.shape
    if true.shape != (rows,) or true.dtype.kind not in "iu" or true.max() >= classes:
        raise TapJepaError(f"labels must be {rows} whole numbers from 0 to {classes - 1}.")
    if (true == -1).any():
        raise TapJepaError("Some labels are -1, which means hidden, so they cannot be scored.")
    is_true = top_columns(matrix) == true[:, None]
    in_five = is_true.any(axis=1)
    return {
        "top1": 100 * float(is_true[:, 0].mean()),
        "top5": 100 * float(in_five.mean()),
        "mt5r": class_mean(in_five, true),
    }


def balance(probabilities: ArrayLike, counts: ArrayLike, power: float = UNTUNED_POWER) -> Floats:
    """Scores that suit class means, from probabilities [action, class] and training counts."""
    matrix, seen = _matrix(probabilities, "probabilities"), np.asarray(counts)
    if seen.shape != matrix.shape[1:] or (seen < 0).any():
        raise TapJepaError(f"counts must be {matrix.shape[1]} numbers from 0.")
    if not 0 <= matrix.min() <= matrix.max() <= 1.001:
        raise TapJepaError("balance takes probabilities. Apply a softmax to logits first.")
    log_p = np.log(matrix.clip(min=LEAST_PROBABILITY)).astype(np.float32)
    return Balancer(Classes({"action": seen}, [])).field_scores(log_p, "action", Balance(power))


def write_challenge(
    path: str | Path,
    ids: Sequence[str],
    verb: ArrayLike,
    noun: ArrayLike,
    action: ArrayLike | None = None,
    pairs: ArrayLike | None = None,
    supervision: tuple[int, int, int] = (3, 3, 3),
) -> None:
    """Write a challenge zip from scores [action, class].

    `pairs` [class, 2] gives the verb and noun of each column of `action`. Without `action` and
    `pairs`, pairs rank by the sum of their verb's and noun's scores, which must then be logits.
    """
    fields: dict[FieldName, np.ndarray] = {
        "verb": _matrix(verb, "verb"),
        "noun": _matrix(noun, "noun"),
    }
    if any(len(scores) != len(ids) for scores in fields.values()):
        raise TapJepaError(f"verb and noun must each have {len(ids)} rows, one for each id.")
    sizes = [scores.shape[1] for scores in fields.values()]
    if action is None:
        listed = np.stack(np.divmod(np.unique(FileScores(fields).best_products()), PAIR_BASE), 1)
        fields["action"] = fields["verb"][:, listed[:, 0]] + fields["noun"][:, listed[:, 1]]
    else:
        listed, fields["action"] = np.asarray(pairs), _matrix(action, "action")
        has_shape = listed.shape == (fields["action"].shape[1], 2) and listed.dtype.kind in "iu"
        if not (has_shape and ((listed >= 0) & (listed < sizes)).all()):
            raise TapJepaError("pairs must give a real verb and noun for each column of action.")
    codes, order = np.unique(pair_codes(*listed.astype(np.int64).T), return_index=True)
    fields["action"] = fields["action"][:, order]
    if len(fields["action"]) != len(ids) or len(codes) < len(listed):
        raise TapJepaError("action must have one row for each id, and no pair twice.")
    counts = {field: np.ones(scores.shape[1], np.int64) for field, scores in fields.items()}
    scores = np.hstack(list(fields.values()), dtype=np.float32)
    levels = challenge.Supervision(*supervision)
    challenge.write_challenge(
        Path(path), list(map(str, ids)), scores, Classes.with_pairs(counts, codes), levels
    )


def _matrix(values: ArrayLike, name: str) -> np.ndarray:
    # NumPy reads no tensor that has a gradient, is in bf16 or is on a GPU.
    matrix = np.asarray(values.detach().cpu().double() if hasattr(values, "detach") else values)
    if matrix.ndim != 2 or not matrix.size or matrix.dtype.kind not in "fiu":
        raise TapJepaError(f"{name} must be numbers [action, class], not {list(matrix.shape)}.")
    if np.isnan(matrix).any():
        raise TapJepaError(f"{name} has values that are not numbers.")
    return matrix if matrix.dtype.kind == "f" else matrix.astype(np.float64)
