"""Making a run of another model's scores, so that it can be compared and fused like any run."""

import zipfile
from pathlib import Path
from typing import Literal

import numpy as np

from tapjepa.core.arrays import Doubles, Floats, Ints
from tapjepa.core.data.annotations import answerable_labels, dataset_classes
from tapjepa.core.data.holdout import holdout_split
from tapjepa.core.data.labels import Classes, FieldName, LabelSpace, pair_codes, split_codes
from tapjepa.core.data.windows import EVALUATION
from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.recipe import FusionSettings
from tapjepa.core.store.new_run import describe_run
from tapjepa.core.store.runs import HOLDOUT, TEST, AddedRun, Part, Run, fold_folders
from tapjepa.core.store.tokens import TokenStore, has_store
from tapjepa.core.store.work import Work, lock_file
from tapjepa.core.system.console import say
from tapjepa.core.system.locks import locked
from tapjepa.fuse.blocks import in_blocks
from tapjepa.fuse.challenge.reader import (
    MAX_JSON_BYTES,
    MINUS_INFINITY,
    NO_PAIR,
    FileScores,
    read_results,
    require_ids,
    scores_in,
)
from tapjepa.fuse.spacing import kept_apart

Kind = Literal["logits", "probabilities"]


def add_run(
    work: Work, name: str, validation: Path, test: Path | None, kind: Kind, balanced: bool = False
) -> Run:
    """Make a run from another model's files of validation and test scores.

    The model is taken to have been trained on train alone. `balanced` says that its scores are
    already ranked for MT5R, and must not be balanced again.
    """
    folder, annotations = work.run_folder(name), work.annotations
    settings = {"probe.replicas": 1, "train.epochs": 1, "train.loss": "cross_entropy"}
    settings |= {"train.learning_rate": 1, "train.weight_decay": 0, "history.enabled": False}
    ordinary = {"continuous.enabled": False, "train.folds": 0, "train.holdout_participants": []}
    if holdout_split(annotations) == "validation":
        settings["train.holdout"] = 1
    fusion = FusionSettings(balance="off" if balanced else "auto")
    recipe = work.recipe.model_copy(update={"fusion": fusion}).updated(settings | ordinary)
    store = TokenStore(work) if has_store(work.store_path) else None
    run = describe_run(work, store, folder, recipe, [])
    files = {HOLDOUT: validation} | ({TEST: test} if test else {})
    read = {part: _read(path, run, part, kind) for part, path in files.items()}

    _note_misleading_names(annotations.space)
    classes = run.classes
    for _, scores in read.values() if classes.pairs else ():
        # Pairs that train lacks get a column only if they could be among an action's five best.
        best = scores.top_labels()["action"].ravel()
        verbs, nouns = split_codes(best)
        is_real = (best != NO_PAIR) & (verbs < classes.sizes[0]) & (nouns < classes.sizes[1])
        classes = classes.including(best[is_real])
    changes = {"classes": classes, "imported": True, "left_out_videos": []}
    stored = run.stored.model_copy(update=changes)
    run = AddedRun(work, store, folder, stored, run.recorded, run.annotations)
    with locked(lock_file(work.root, "runs")):
        if fold_folders(folder) or (Run.exists(folder) and not _is_unfinished_import(work, folder)):
            raise TapJepaError(f"{folder} exists. Give another name, or delete it first.")
        run.save()
        replica = run.replica(0)
        for part, (rows, scores) in read.items():
            logits = np.full((len(run.table(part)), sum(classes.sizes)), np.nan, np.float32)
            logits[rows] = _logits(scores, classes)
            replica.write_scores(1, str(part), logits, run.origin_of(part))
        replica.commit()
        replica.end(1, diverged=False)
    return run


def _note_misleading_names(space: LabelSpace) -> None:
    for field, names in space.names.items():
        others = [name for label, name in enumerate(names) if name != str(label)]
        if others and all(map(str.isdecimal, names)):
            say(
                f"Scores go by class number, not by name: the {field} named {others[0]} is read "
                f"from number {names.index(others[0])}."
            )


def _is_unfinished_import(work: Work, folder: Path) -> bool:
    old = Run.open(work, folder)
    return isinstance(old, AddedRun) and old.replica(0).status() == "unfinished"


def _read(path: Path, run: Run, part: Part, kind: Kind) -> tuple[list[int], FileScores]:
    """The rows that a file covers, and their scores as logits.

    The file may leave out the actions that have no clip, since `TokenDataset` does.
    """
    actions, work = run.table(part), run.work
    if not len(actions):
        raise TapJepaError(f"{work.root} has no {run.split_of(part)} actions for {path}.")
    late = run.store.first_frame_ns if run.store else {}
    needed = actions.take(np.flatnonzero(work.request.usable(actions, EVALUATION, late))).ids
    if path.suffix.lower() == ".npz":
        ids, scores = _read_arrays(path, run)
        require_ids(path, ids, needed, actions.ids)
    else:
        ids = list(results := read_results(path))
        require_ids(path, ids, needed, actions.ids)
        scores = scores_in(path, results, ids, work.annotations.space)
    if kind == "probabilities":
        annotated = {field: _log(path, some) for field, some in scores.annotated.items()}
        scores = scores._replace(annotated=annotated)
        if scores.pair_scores is not None:
            scores = scores._replace(pair_scores=_log(path, scores.pair_scores))
    elif all(map(_are_probabilities, scores.annotated.values())):
        raise TapJepaError(
            f"The scores in {path} sum to 1, as logits do not. Try --scores probabilities."
        )
    _require_a_possible_class(path, ids, scores)
    places = {name: row for row, name in enumerate(actions.ids)}
    return [places[name] for name in ids], scores


def _require_a_possible_class(path: Path, ids: list[str], scores: FileScores) -> None:
    is_blank = {f: some.max(axis=1) <= MINUS_INFINITY for f, some in scores.annotated.items()}
    if scores.pairs is not None and scores.pair_scores is not None:
        lists_pairs = scores.pairs[:, 0] != NO_PAIR
        is_blank["action"] = lists_pairs & (scores.pair_scores.max(axis=1) <= MINUS_INFINITY)
    for field, rows in is_blank.items():
        if blank := [ids[row] for row in np.flatnonzero(rows)]:
            raise TapJepaError(
                f"{path} rules out every {field} for {first_few(blank)}: the probabilities are "
                "all 0, or the logits all -Infinity. Score those actions, or leave out any that "
                "has no clip."
            )


def _are_probabilities(scores: Doubles) -> bool:
    is_fraction = (scores > 0) & (scores < 1)
    return bool(
        is_fraction.any() and scores.min() >= 0 and np.allclose(scores.sum(1), 1, atol=0.01)
    )


def _log(path: Path, probabilities: Doubles) -> Doubles:
    given = probabilities[probabilities != -np.inf]
    if given.size and not 0 <= given.min() <= given.max() <= 1.001:
        raise TapJepaError(
            f"{path} has scores from {given.min():g} to {given.max():g}, so they are not "
            "probabilities. Try --scores logits."
        )
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(probabilities.clip(min=0)))


def _read_arrays(path: Path, run: Run) -> tuple[list[str], FileScores]:
    """Read a file of `numpy.savez`, with `ids` and an array [action, class] for each field."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_JSON_BYTES:
                raise TapJepaError(f"{path} holds more than {MAX_JSON_BYTES:,} bytes.")
        with np.load(path, allow_pickle=False) as file:
            arrays = dict(file)
    except (ValueError, zipfile.BadZipFile, EOFError) as error:
        raise TapJepaError(
            f"{path} is not a file of plain arrays from numpy.savez: {error}"
        ) from None
    annotations = run.work.annotations
    if lacking := [key for key in ("ids", *annotations.space.names) if key not in arrays]:
        raise TapJepaError(f"{path} lacks the array {', '.join(lacking)}.")
    ids = arrays["ids"].astype(str).ravel().tolist()
    if len(set(ids)) < len(ids):
        raise TapJepaError(f"{path} has an id twice.")

    def matrix(key: str, classes: int) -> Doubles:
        array = arrays[key]
        if array.shape != (len(ids), classes) or array.dtype.kind not in "fiu":
            raise TapJepaError(
                f"{path}: {key} must be numbers {[len(ids), classes]}, not {list(array.shape)}."
            )
        if not (array < np.inf).all():
            raise TapJepaError(f"{path}: {key} has scores that are NaN or +Infinity.")
        return np.asarray(array, np.float64)

    def has_columns(key: str, labels: Ints) -> bool:
        return bool(arrays[key].shape[1:] == labels.shape)

    answerable = answerable_labels(annotations, run.trained)
    columns: dict[FieldName, Ints] = {}
    annotated: dict[FieldName, Doubles] = {}
    for field, names in annotations.space.names.items():
        every = np.arange(len(names))
        columns[field] = every if has_columns(field, every) else answerable[field]
        annotated[field] = np.full((len(ids), len(names)), -np.inf)
        annotated[field][:, columns[field]] = matrix(field, len(columns[field]))
    if not (annotations.space.has_pairs and "action" in arrays):
        return ids, FileScores(annotated)
    codes = answerable["action"]
    labelled = dataset_classes(annotations, run.trained).labels["action"]
    if "pairs" in arrays:
        codes = _listed_pairs(path, arrays["pairs"], columns["verb"], columns["noun"])
        scores = matrix("action", len(codes))
    elif len(labelled) > len(codes) and has_columns("action", labelled):
        # Columns for every labelled pair tell a model which pairs are held out, so only the columns
        # of train's pairs are read.
        say(f"Ignoring {len(labelled) - len(codes):,} pairs of {path} that train does not have.")
        scores = matrix("action", len(labelled))[:, np.isin(labelled, codes)]
    else:
        scores = matrix("action", len(codes))
    return ids, FileScores(annotated, np.broadcast_to(codes, scores.shape), scores)


def _listed_pairs(path: Path, pairs: np.ndarray, verbs: Ints, nouns: Ints) -> Ints:
    """The codes of pairs [class, 2], which give columns of the file's verb and noun scores."""
    has_shape = pairs.shape[1:] == (2,) and pairs.dtype.kind in "iu"
    if not (has_shape and ((pairs >= 0) & (pairs < [len(verbs), len(nouns)])).all()):
        raise TapJepaError(
            f"{path}: pairs must be whole numbers [action class, 2], each a column of verb and "
            "a column of noun."
        )
    return pair_codes(verbs[pairs[:, 0]], nouns[pairs[:, 1]])


def _logits(scores: FileScores, classes: Classes) -> Floats:
    """The logits [action, class]. An unscored pair gets its verb's plus its noun's."""
    fields = [_finite(some) for some in scores.annotated.values()]
    if classes.pairs:
        verbs, nouns = split_codes(classes.labels["action"])
        fields.append(pairs := fields[0][:, verbs] + fields[1][:, nouns])
        if scores.pairs is not None and scores.pair_scores is not None:
            for row in np.flatnonzero(scores.pairs[:, 0] != NO_PAIR):
                columns = classes.columns("action", scores.pairs[row])
                if len(own := _finite(scores.pair_scores[row][columns >= 0])):
                    own = kept_apart(own)
                    # The pairs that a file leaves out rank below all that it lists.
                    pairs[row] = (pairs[row] - pairs[row].max()) + (own.min() - 0.1)
                    pairs[row, columns[columns >= 0]] = own
    logits = np.empty((len(fields[0]), sum(classes.sizes)), np.float32)

    def convert(block: slice) -> None:
        logits[block] = np.hstack([kept_apart(field[block]) for field in fields])

    in_blocks(convert, *logits.shape)
    return logits


def _finite(logits: Doubles) -> Doubles:
    return logits.clip(MINUS_INFINITY, -MINUS_INFINITY)
