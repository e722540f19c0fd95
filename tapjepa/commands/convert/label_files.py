"""Reading the actions of one label file: a table of actions, or a label for each frame."""

import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import groupby, pairwise
from pathlib import Path
from typing import Literal, NamedTuple, Self

from tapjepa.core.data.annotations import UNKNOWN_STOP
from tapjepa.core.data.plain_files import (
    GROUPED_DIGITS,
    column_of_times,
    require_one_split,
    visible_name,
)
from tapjepa.core.data.tables import (
    MAX_SECONDS,
    SEPARATORS,
    Table,
    column_name,
    first_rows,
    headerless_table,
    integer,
    number_or_nan,
    read_table,
    read_text,
    time_ns,
)
from tapjepa.core.data.windows import SECOND_NS, format_seconds
from tapjepa.core.errors import TapJepaError

OUR_COLUMNS = ("video", "start", "stop", "label", "verb", "noun", "participant", "frame")
ANY_SEPARATOR = SEPARATORS + " "
MAX_FPS = 100_000
LIKE_A_TIME = re.compile(r"\s*([\d.,:eE+-]*\d\s*)?")
"""Or empty, as a stop may be."""
NAME_THE_COLUMNS = (
    "If it is a table, name its columns, as in --column start=Begin --column label=Behavior, or "
    "number them from 1. With a row for each frame, name `frame` in the place of `start`."
)

Unit = Literal["s", "ms", "frames"]


@dataclass(frozen=True)
class Reading:
    """What the user says about their files."""

    columns: dict[str, str]
    """Their name or number for each of our columns that they gave."""
    unit: Unit | None
    fps: Fraction | None
    first_frame: int
    background: frozenset[str]
    """In lower case."""

    @classmethod
    def of(
        cls,
        columns: Iterable[str],
        unit: Unit | None,
        fps: str | None,
        first_frame: int,
        background: Iterable[str],
    ) -> Self:
        """The reading that the command's flags ask for."""
        rate = None if fps is None else _rate(fps)
        return cls(_columns(columns), unit, rate, first_frame, frozenset(map(_folded, background)))

    @property
    def label_columns(self) -> tuple[str, ...]:
        """Those of our columns that hold an action's classes."""
        return ("verb", "noun") if "verb" in self.columns else ("label",)

    def theirs(self, ours: str) -> str:
        """A column's name or number in the files. By default it is our own name."""
        return self.columns.get(ours, ours)

    def is_background(self, label: str) -> bool:
        """Whether a label stands for no action."""
        return _folded(label) in self.background


class _Span(NamedTuple):
    """A stretch of time, and the row that begins it."""

    row: int
    start_ns: int
    stop_ns: int


def read_label_file(path: Path, reading: Reading) -> Table:
    """A file's actions and background under our column names, with times in seconds.

    Each row keeps the number of the row that it began at, so that later errors can name it.
    """
    text = read_text(path)
    if not text.strip():
        raise TapJepaError(f"{path} is empty. Remove it, or name the other files one by one.")
    time_column = _time_column(path, text, reading)
    if time_column is None:
        return _from_list(path, text, reading)
    table, names = _open_table(path, text, reading, time_column)
    require_one_split(table)
    find_spans = _spans_of_actions if time_column == "start" else _spans_of_frames
    spans = find_spans(table, names, reading)
    rows = [span.row for span in spans]
    firsts = replace(
        table, rows=[table.rows[row] for row in rows], lines=[table.lines[row] for row in rows]
    )
    texts = {
        ours: firsts.column(names[ours], str)
        for ours in ("video", "participant", *reading.label_columns)
        if ours in names
    }
    return _our_table(path, spans, firsts.lines, texts)


def frame_ns(frame: int, fps: Fraction) -> int:
    """A frame's time, rounded down to a microsecond so that no start is later than its frame."""
    return frame * 10**6 * fps.denominator // fps.numerator * 1000


def _columns(assignments: Iterable[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for assignment in assignments:
        ours, _, theirs = map(column_name, assignment.partition("="))
        if ours not in OUR_COLUMNS or not theirs or re.fullmatch(r"0+|\d{4,}", theirs):
            raise TapJepaError(
                f"--column takes OURS=THEIRS, not {assignment!r}. OURS is one of "
                f"{', '.join(OUR_COLUMNS)}, and THEIRS is a name or a number from 1 to 999."
            )
        if columns.setdefault(ours, theirs) != theirs:
            raise TapJepaError(f"--column names two columns as {ours}.")
    if {"label", "verb", "noun"}.intersection(columns) not in (set(), {"label"}, {"verb", "noun"}):
        raise TapJepaError("With --column, give either label, or both verb and noun.")
    if "frame" in columns and {"start", "stop"}.intersection(columns):
        raise TapJepaError(
            "With --column, give start and stop for a row for each action, or frame for a row for "
            "each frame, but not both."
        )
    return columns


def _rate(text: str) -> Fraction:
    parts = text.strip().split("/", 1)
    if all(number_or_nan(part) > 0 for part in parts):
        frames, seconds, *_ = (Fraction(part.replace(",", ".")) for part in (*parts, "1"))
        if frames / seconds <= MAX_FPS:
            return frames / seconds
    raise TapJepaError(f"--fps takes a rate up to {MAX_FPS:,}, as in 25 or 30000/1001: {text!r}.")


def _folded(label: str) -> str:
    return visible_name(label).casefold()


def _required_fps(path: Path, reading: Reading) -> Fraction:
    if reading.fps is None:
        raise TapJepaError(
            f"{path} counts frames, and their rate is never guessed. Give the labels' own rate "
            "with --fps."
        )
    return reading.fps


def _time_column(path: Path, text: str, reading: Reading) -> str | None:
    """`start` for a table of actions, `frame` for a table of frames, and None for a plain list."""
    if "frame" in reading.columns:
        return "frame"
    if {"start", "stop"}.intersection(reading.columns) or reading.unit in ("s", "ms"):
        return "start"
    rows = (row for separator in ANY_SEPARATOR for row in first_rows(path, text, separator))
    headers = [set(map(column_name, cells)) for _, cells in rows if len(cells) > 1]
    for name in ("start", "frame"):
        if any({name, reading.theirs(reading.label_columns[0])} <= header for header in headers):
            return name
    return "start" if set(reading.columns) - {"label"} else None


def _open_table(
    path: Path, text: str, reading: Reading, time_column: str
) -> tuple[Table, dict[str, str]]:
    """A file's table, and the name in its header of each of our columns that it has."""
    given = {ours: reading.theirs(ours) for ours in (time_column, *reading.label_columns)}
    given |= reading.columns
    numbers = {ours: int(theirs) for ours, theirs in given.items() if theirs.isdecimal()}
    if numbers and len(numbers) < len(given):
        raise TapJepaError(
            "With --column, either name the columns of a header, or number them all. These have "
            f"no number: {', '.join(ours for ours in given if ours not in numbers)}."
        )
    if numbers:
        table = _numbered_table(path, text, numbers)
        return table, {ours: table.header[number - 1] for ours, number in numbers.items()}
    first_line = text.lstrip()[:200].splitlines()[0]
    advice = f"It begins {first_line!r}. {NAME_THE_COLUMNS}"
    table = read_table(path, list(given.values()), advice, ANY_SEPARATOR)
    usual = [("video", "video"), ("participant", "participant"), ("stop", "end"), ("stop", "stop")]
    unused = set(table.header) - set(given.values())
    return table, {ours: theirs for ours, theirs in usual if theirs in unused} | given


def _numbered_table(path: Path, text: str, numbers: dict[str, int]) -> Table:
    """A table without a header. Its separator is the one that puts times in the time columns."""
    needed = max(numbers.values())
    timed = [numbers[ours] for ours in ("start", "stop", "frame") if ours in numbers]

    def fitting_rows(separator: str) -> list[list[str]]:
        rows = (cells for _, cells in first_rows(path, text, separator) if len(cells) >= needed)
        return [row for row in rows if all(LIKE_A_TIME.fullmatch(row[n - 1]) for n in timed)]

    # A comma may also be a decimal mark, and a space a part of a name, so those two come last.
    fits = {separator: fitting_rows(separator) for separator in "\t;|, "}
    separator = max(fits, key=lambda one: len(fits[one]))
    if not fits[separator]:
        raise TapJepaError(
            f"{path} does not begin with rows of {needed} cells or more that have a time in column "
            f"{' and '.join(map(str, timed))}. Columns are counted from 1."
        )
    if separator == "," and len(fits[" "]) == len(fits[","]):
        raise TapJepaError(
            f"Either commas or spaces could separate the cells of {path}. Save it with tabs."
        )
    # An unquoted separator in a name would add a cell, so rows that are longer are refused.
    width = min(map(len, fits[separator]))
    label_takes_the_rest = separator == " " and numbers.get("label") == needed
    header = [f"column {n + 1}" for n in range(needed if label_takes_the_rest else width)]
    return headerless_table(path, header, separator, label_takes_the_rest)


def _spans_of_actions(table: Table, names: dict[str, str], reading: Reading) -> list[_Span]:
    starts = _times_ns(table, names["start"], reading, may_be_empty=False)
    if "stop" in names:
        stops = _times_ns(table, names["stop"], reading, may_be_empty=True)
    else:
        _require_no_stop_rows(table, names)
        stops = [UNKNOWN_STOP] * len(starts)
    spans = list(map(_Span, range(len(starts)), starts, stops, strict=True))
    table.refuse(
        {
            row: f"it stops at {format_seconds(stop)} s, before it starts"
            for row, start, stop in spans
            if 0 <= stop < start
        },
        "Is that column a duration?",
    )
    return spans


def _times_ns(table: Table, column: str, reading: Reading, may_be_empty: bool) -> list[int]:
    fps = _required_fps(table.path, reading) if reading.unit == "frames" else None

    def parse(cell: str) -> int:
        if may_be_empty and not cell:
            return UNKNOWN_STOP
        if fps:
            return frame_ns(_frame(cell, reading.first_frame), fps)
        if reading.unit == "ms":
            _require_plain_number(cell)
            return time_ns(cell) // 1000
        if reading.unit is None and number_or_nan(cell) >= 0:
            raise ValueError("needs --unit s, ms or frames, since a unit is never guessed")
        return time_ns(cell)

    return column_of_times(table, column, parse)


def _frame(cell: str, first_frame: int) -> int:
    """A frame's number, counted from 0."""
    if not (cell.isdecimal() and len(cell) < 20):
        _require_plain_number(cell)
        cell = str(integer(cell))
    if (frame := int(cell) - first_frame) < 0:
        raise ValueError(f"is before --first-frame {first_frame}")
    return frame


def _require_plain_number(cell: str) -> None:
    """Among frames and milliseconds, 1.300 is far likelier to be thirteen hundred than 1.3."""
    if GROUPED_DIGITS.fullmatch(cell):
        raise ValueError("may have a thousands separator, or be seconds")
    if not number_or_nan(cell) >= 0:
        raise ValueError("is not a number from 0")


def _require_no_stop_rows(table: Table, names: dict[str, str]) -> None:
    """In a log of events, an action's end has a row too, which would pass for another start."""
    for column in filter(None, set(table.header) - set(names.values())):
        values = set(table.column(column, str.casefold))
        if {"start", "stop"} <= values <= {"start", "stop", "point"}:
            raise TapJepaError(
                f"{table.path} has rows for both starts and stops, as its {column} shows. Export "
                "one row for each action: in BORIS, aggregated events."
            )


def _spans_of_frames(table: Table, names: dict[str, str], reading: Reading) -> list[_Span]:
    """Runs of rows with the same label. A row lasts until the next, which may be frames later."""
    if reading.unit not in (None, "frames"):
        raise TapJepaError(f"A column of frames cannot have --unit {reading.unit}. Give --fps.")
    fps = _required_fps(table.path, reading)
    frames = table.column(names["frame"], lambda cell: _frame(cell, reading.first_frame))
    columns = (table.column(names[ours], visible_name) for ours in reading.label_columns)
    labels = list(zip(*columns, strict=True))
    by_video: dict[str, list[int]] = defaultdict(list)
    videos = table.column(names["video"], str) if "video" in names else [""] * len(frames)
    for row, video in enumerate(videos):
        by_video[video].append(row)
    spans = []
    for rows in by_video.values():
        rows.sort(key=frames.__getitem__)
        step = _even_step(table, rows, frames)
        for _, group in groupby(rows, labels.__getitem__):
            run = list(group)
            start, stop = frames[run[0]], frames[run[-1]] + step
            spans.append(_Span(run[0], frame_ns(start, fps), frame_ns(stop, fps)))
    return spans


def _even_step(table: Table, rows: Sequence[int], frames: Sequence[int]) -> int:
    """The frames from each row of a video to the next. A gap could hide an action's start."""
    steps = [frames[row] - frames[before] for before, row in pairwise(rows)]
    usual = min(filter(None, steps), default=1)
    table.refuse(
        {
            row: f"its frame is {step} after the one before, where others are {usual} apart"
            for row, step in zip(rows[1:], steps, strict=True)
            if step != usual
        },
        "Give evenly spaced frames one row each, and name any column of videos.",
    )
    return usual


def _from_list(path: Path, text: str, reading: Reading) -> Table:
    """A file with nothing but a label on each line. Its first label is that of the time 0."""
    runs = list(_runs_of_lines(path, text))
    header_lines = _header_lines(path, runs, reading)
    fps = _required_fps(path, reading)
    spans, labels, frame = [], [], 0
    for label, count in runs[header_lines:]:
        spans.append(_Span(frame, frame_ns(frame, fps), frame_ns(frame + count, fps)))
        labels.append(label)
        frame += count
    lines = [header_lines + span.row + 1 for span in spans]
    return _our_table(path, spans, lines, {"label": labels})


def _runs_of_lines(path: Path, text: str) -> Iterator[tuple[str, int]]:
    """Each label, and how many lines in a row have it."""
    # Only the first of equal lines is parsed, which is what makes millions of lines quick.
    lines = io.StringIO(text.rstrip(" \t\r\n,;") + "\n", newline=None)
    parsed, row = [], 1
    for line, equal_lines in groupby(lines):
        count = len(list(equal_lines))
        parsed.append((visible_name(_only_cell(path, row, line)), count))
        row += count
    for label, runs in groupby(parsed, lambda run: run[0]):
        yield label, sum(count for _, count in runs)


def _only_cell(path: Path, row: int, line: str) -> str:
    cell = line.strip().rstrip(" \t,;")
    if quoted := re.fullmatch(r'"((?:[^"]|"")*)"', cell):
        return quoted[1].replace('""', '"')
    has_separator = any(separator in cell for separator in SEPARATORS)
    begins_with_two_times = re.match(r"\d[\d.:-]*\s+\d", cell)
    if has_separator or begins_with_two_times or cell.startswith('"'):
        raise TapJepaError(
            f"{path}, row {row}: {cell[:40]!r} is not one label. {NAME_THE_COLUMNS} A label that "
            "looks like several cells needs quotes."
        )
    return cell


def _header_lines(path: Path, runs: Sequence[tuple[str, int]], reading: Reading) -> int:
    """1 if a list has a header, and otherwise 0. Taken for a frame, it would shift every time."""
    (first, count), theirs = runs[0], reading.columns.get("label")
    if theirs == "1":
        return 0
    if (column_name(first), count) == (theirs or "label", 1):
        return 1
    if theirs:
        raise TapJepaError(
            f"{path} is not a list of labels under the header {theirs}. {NAME_THE_COLUMNS}"
        )
    is_unique = count == 1 and all(label != first for label, _ in runs[1:])
    if is_unique and not reading.is_background(first):
        raise TapJepaError(
            f"{path}, row 1: no other line has {first[:40]!r}, so it may not be a frame's label. "
            "If it is a header, name it with --column label=NAME. If it is a label, give --column "
            f"label=1. {NAME_THE_COLUMNS}"
        )
    return 0


def _our_table(
    path: Path, spans: Sequence[_Span], lines: list[int], texts: dict[str, list[str]]
) -> Table:
    rows = [
        [format_seconds(start), "" if stop == UNKNOWN_STOP else format_seconds(stop), *cells]
        for (_, start, stop), *cells in zip(spans, *texts.values(), strict=True)
    ]
    table = Table(path, ",", ["start", "stop", *texts], rows, lines)
    table.refuse(
        {
            row: f"{format_seconds(latest)} s is past the limit of {MAX_SECONDS:,} s"
            for row, span in enumerate(spans)
            if (latest := max(span.start_ns, span.stop_ns)) > MAX_SECONDS * SECOND_NS
        },
        "Are --unit and --fps right?",
    )
    return table
