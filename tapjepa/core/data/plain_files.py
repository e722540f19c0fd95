"""Reading one's own data: train.csv, validation.csv and test.csv, with names and seconds."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from tapjepa.core.data.action_tables import checked_and_sorted, find_file, split_file, video_info
from tapjepa.core.data.annotations import (
    SPLITS,
    UNKNOWN_STOP,
    Actions,
    Annotations,
    Split,
    SplitFile,
)
from tapjepa.core.data.labels import MAX_CLASSES, FieldName, LabelSpace
from tapjepa.core.data.names import FILE_ENDING, identifier, plain_video_id
from tapjepa.core.data.tables import Table, name_rows, read_table, time_ns
from tapjepa.core.data.windows import SECOND_NS, format_seconds
from tapjepa.core.errors import TapJepaError

ADVICE = "The columns are video, start, and either label or verb and noun."
MAX_NAME_CHARACTERS = 200
OTHER_VALIDATION_NAMES = ("val.csv", "valid.csv", "dev.csv")
SPREADSHEET_ERRORS = ("#N/A", "#VALUE!", "#REF!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!")
WHOLE_NUMBER = re.compile(r"^0*(\d+)(?:\.0+)?$")
GROUPED_DIGITS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")


def read_plain_files(folder: Path) -> Annotations:
    """The annotations of every split that has a file."""
    tables: dict[Split, Table] = {}
    for split in SPLITS:
        path = find_file(folder, f"{split}.csv")
        if path and (table := read_table(path, ["video", "start"], ADVICE)).rows:
            require_one_split(tables.setdefault(split, table))
    if not tables:
        raise TapJepaError(f"{folder} has no train.csv with actions.")
    for name in () if "validation" in tables else OTHER_VALIDATION_NAMES:
        if path := find_file(folder, name):
            raise TapJepaError(f"{path} would not be read. Name it validation.csv, or move it.")
    columns = _label_columns(next(iter(tables.values())))
    labelled = [t for split, t in tables.items() if split != "test" or _has_labels(t, columns)]
    space = LabelSpace({field: class_names(labelled, name) for field, name in columns.items()})
    require_one_spelling(list(tables.values()), "video", plain_video_id)

    videos, endings = {}, _endings(tables.values())
    if path := find_file(folder, "videos.csv"):
        listed = read_table(path, ["video", "duration", "fps"], "It lists the videos' lengths.")
        videos = video_info(listed, "video", plain_video_id)
        endings = _endings([listed]) | endings
    found: dict[Split, Actions] = {}
    files: dict[Split, SplitFile] = {}
    taken: Counter[str] = Counter()
    for split, table in tables.items():
        labels = _labels(table, columns, space) if table in labelled else {}
        actions = _actions(table, labels, taken)
        found[split] = checked_and_sorted(table, actions, videos, found)
        has_clock_times = any(":" in cell for cell in table.column("start", str))
        files[split] = split_file(table, actions, has_clock_times)
    if "test" in found and found["test"].annotated and "train" in found:
        _require_unseen(files["test"], found["test"], found["train"])
    return Annotations(found, space, videos, layout="plain", endings=endings, files=files)


def require_one_split(table: Table) -> None:
    """Refuse a table whose own column says that it holds several splits."""
    for column in {"split", "subset"}.intersection(table.header):
        values = {value.casefold() for value in table.column(column, str)}
        if len(values) > 1 and any(value.startswith(("val", "dev", "test")) for value in values):
            raise TapJepaError(
                f"{table.path} has several splits in its column {column}, and all would be taken "
                "as one. Save them as train.csv, validation.csv and test.csv."
            )


def _require_unseen(file: SplitFile, test: Actions, train: Actions) -> None:
    trained = set(zip(train.video_ids, train.start_ns.tolist(), strict=True))
    causes = {
        file.lines[name]: f"the action at {format_seconds(ns)} s in {video} is also in train.csv"
        for name, video, ns in zip(test.ids, test.video_ids, test.start_ns.tolist(), strict=True)
        if (video, ns) in trained
    }
    if causes:
        raise TapJepaError(name_rows(file.path, causes))


def _label_columns(table: Table) -> dict[FieldName, str]:
    has_label, has_pair = "label" in table.header, {"verb", "noun"} <= set(table.header)
    if has_label == has_pair:
        problem = "both label and verb and noun" if has_label else "no labels"
        raise TapJepaError(f"{table.path} has {problem}. {ADVICE}")
    return {"action": "label"} if has_label else {"verb": "verb", "noun": "noun"}


def _has_labels(table: Table, columns: Mapping[FieldName, str]) -> bool:
    return any(name in table.header and any(table.column(name, str)) for name in columns.values())


def visible_name(cell: str) -> str:
    """A name with its spacing and accents normalised, so that invisible differences vanish."""
    return " ".join(unicodedata.normalize("NFC", cell).split())


def class_name(cell: str) -> str:
    """The name of the class or the participant in a cell."""
    name = visible_name(cell)
    if not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise ValueError(f"is not a name of 1 to {MAX_NAME_CHARACTERS} characters")
    if any(unicodedata.category(character) == "Cc" for character in name):
        raise ValueError("has a control character")
    if name in SPREADSHEET_ERRORS:
        raise ValueError("is a spreadsheet's error, not a name")
    return name


def _numbers_by_value(name: str) -> tuple[float, str]:
    return (int(name) if name.isdecimal() else math.inf), name


def class_names(tables: Sequence[Table], column: str) -> list[str]:
    """A column's classes, sorted within each table, so that a later table renumbers none."""
    names: list[str] = []
    for table in tables:
        if column not in table.header:
            raise TapJepaError(f"{table.path} lacks the column {column}, which train.csv has.")
        names += sorted(set(table.column(column, class_name)) - set(names), key=_numbers_by_value)
    if len(names) > MAX_CLASSES:
        raise TapJepaError(
            f"{tables[0].path} has {len(names):,} classes of {column}; the limit is "
            f"{MAX_CLASSES:,}."
        )
    require_one_spelling(tables, column, class_name)
    return names


def require_one_spelling(tables: Sequence[Table], column: str, parse: Callable[[str], str]) -> None:
    """Refuse names in a column that differ only in spelling.

    `Open` or `open.` beside `open` is far more often a slip than a second class.
    """
    spellings: dict[str, str] = {}
    for table in tables:
        faults = {}
        for row, name in enumerate(table.column(column, parse)):
            letters = unicodedata.normalize("NFKC", name).casefold().rstrip(".,;")
            letters = WHOLE_NUMBER.sub(r"\1", letters)
            if (first := spellings.setdefault(letters, name)) != name:
                faults[row] = (
                    f"{column} {name!r} differs from {first!r} only by case, letter width, "
                    "zeros or a closing mark"
                )
        table.refuse(faults, "Use one spelling.")


def _labels(
    table: Table, columns: Mapping[FieldName, str], space: LabelSpace
) -> dict[FieldName, list[int]]:
    labels = {}
    for field, column in columns.items():
        numbers = {name: label for label, name in enumerate(space.names[field])}
        labels[field] = [numbers[name] for name in table.column(column, class_name)]
    return labels


def _endings(tables: Iterable[Table]) -> dict[str, list[str]]:
    endings = defaultdict(set)
    for table in tables:
        for cell in set(table.column("video", str)):
            if ending := FILE_ENDING.search(cell):
                endings[plain_video_id(cell)].add(ending[0])
    return {video: sorted(some) for video, some in sorted(endings.items())}


def _actions(table: Table, labels: dict[FieldName, list[int]], taken: Counter[str]) -> Actions:
    videos, starts = table.column("video", plain_video_id), column_of_times(table, "start", time_ns)
    stops = [UNKNOWN_STOP] * len(videos)
    if column := next((name for name in ("stop", "end") if name in table.header), None):
        stops = column_of_times(table, column, lambda cell: time_ns(cell) if cell else UNKNOWN_STOP)
    table.refuse(
        {
            row: f"it stops at {stop / SECOND_NS} s, before it starts"
            for row, (start, stop) in enumerate(zip(starts, stops, strict=True))
            if 0 <= stop < start
        }
    )
    participants = videos
    if "participant" in table.header:
        participants = table.column("participant", class_name)
    if "id" in table.header:
        ids = table.unique("id", identifier)
    else:
        ids = _made_up_ids(list(zip(videos, starts, *labels.values(), stops, strict=True)), taken)
    annotated = {field: np.array(numbers) for field, numbers in labels.items()}
    return Actions(ids, videos, participants, np.array(starts), np.array(stops), annotated)


def column_of_times(table: Table, column: str, parse: Callable[[str], int]) -> list[int]:
    """A column's times in nanoseconds.

    A spreadsheet may write a thousand as 1,000 or 1.000, and either could also mean one. Such cells
    are refused unless the other cells show the decimal mark.
    """
    cells = table.column(column, str)
    clear = [cell for cell in cells if not GROUPED_DIGITS.fullmatch(cell)]
    decimal_marks = {mark for mark in ".," if any(mark in cell for cell in clear)}
    if not decimal_marks and table.separator != ";":
        decimal_marks = {"."}
    table.refuse(
        {
            row: f"{column} {cell!r} may have a thousands separator"
            for row, cell in enumerate(cells)
            if (match := GROUPED_DIGITS.fullmatch(cell)) and clear and match[1] not in decimal_marks
        },
        "Save times without one, or with the same decimal mark throughout.",
    )
    return table.column(column, parse)


def _made_up_ids(rows: list[tuple[str, int, *tuple[int, ...]]], taken: Counter[str]) -> list[str]:
    """Ids of the video and the start, with a count for repeats. Row order changes no id."""
    ids = [""] * len(rows)
    for row in sorted(range(len(rows)), key=rows.__getitem__):
        video, start_ns, *_ = rows[row]
        name = f"{video}@{format_seconds(start_ns)}"
        taken[name] += 1
        ids[row] = name if taken[name] == 1 else f"{name}({taken[name]})"
    return ids
