"""Tables, as the dataset ships them or as a spreadsheet saves them."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path

from tapjepa.core.errors import TapJepaError, first_few

MAX_TABLE_BYTES = 200_000_000
MAX_SECONDS = 360_000
HEADER_WITHIN_ROWS = 20
HEADER_WITHIN_CHARACTERS = 100_000
SEPARATORS = ",;\t|"
ROWS_NAMED = 3
GUARDED_STARTS = ("'=", "'+", "'-", "'@")
"""In the files that we write, an apostrophe keeps such a cell from being run as a formula."""

_TIMESTAMP = re.compile(r"(\d{1,2}):([0-5]?\d):([0-5]?\d)(?:[.,](\d+))?", re.ASCII)
_NUMBER = re.compile(r"(0*\d{1,9}([.,]\d*)?|[.,]\d+)([eE][+-]?\d\d?)?", re.ASCII)


@dataclass(frozen=True)
class Table:
    """The cells of a file. `lines` has each row's number, as a spreadsheet shows it."""

    path: Path
    separator: str
    header: list[str]
    rows: list[list[str]]
    lines: list[int]

    def column[T](self, name: str, parse: Callable[[str], T]) -> list[T]:
        """Every cell of a column, or an error that names the rows that `parse` refuses."""
        index = self.header.index(name)
        cells = [row[index] if index < len(row) else "" for row in self.rows]
        values, causes = {}, {}
        # Names repeat thousands of times, so each distinct cell is parsed once.
        for cell in dict.fromkeys(cells):
            text = cell.strip()
            try:
                values[cell] = parse(text[1:] if text.startswith(GUARDED_STARTS) else text)
            except ValueError as error:
                causes[cell] = f"{name} {text[:40]!r} {error}"
        if causes:
            self.refuse({row: causes[cell] for row, cell in enumerate(cells) if cell in causes})
        return list(map(values.__getitem__, cells))

    def unique[T](self, name: str, parse: Callable[[str], T]) -> list[T]:
        """A column in which no value may repeat."""
        values = self.column(name, parse)
        first: dict[T, int] = {}
        self.refuse(
            {
                row: f"{name} {value} repeats row {self.lines[first[value]]}"
                for row, value in enumerate(values)
                if first.setdefault(value, row) != row
            }
        )
        return values

    def refuse(self, faults: Mapping[int, str], advice: str = "") -> None:
        """Raise an error if there are faults, which are given by their places in `rows`."""
        if faults:
            causes = {self.lines[row]: cause for row, cause in faults.items()}
            raise TapJepaError(f"{name_rows(self.path, causes)} {advice}".rstrip())


def name_rows(path: Path, causes: Mapping[int, str]) -> str:
    """A sentence with the first few of a file's faulty rows, by their numbers, and their count."""
    rows = (f"row {line}: {cause}" for line, cause in sorted(causes.items()))
    count = f" ({len(causes):,} rows in all)" if len(causes) > ROWS_NAMED else ""
    return f"{path}, {first_few(rows, '; ', most=ROWS_NAMED)}{count}."


def read_table(
    path: Path, required: Sequence[str], advice: str, separators: str = SEPARATORS
) -> Table:
    """A file's table, whose header is the first row that has the required columns."""
    text = read_text(path)
    missing = list(required)
    for separator in separators:
        for line, cells in first_rows(path, text, separator):
            header = list(map(column_name, cells))
            if separator == " " and set(SEPARATORS).intersection("".join(cells)):
                continue  # Spaces are then a part of the names, as in `Start time, Label`.
            absent = [name for name in required if name not in header]
            if not absent:
                rows = _rows(path, text, separator, strict=True)
                return _table(path, separator, header, [row for row in rows if row[0] > line])
            missing = min(missing, absent, key=len)
    raise TapJepaError(f"{path} has no header row with the column {', '.join(missing)}. {advice}")


def headerless_table(
    path: Path, columns: list[str], separator: str = ",", last_takes_the_rest: bool = False
) -> Table:
    """A file that has no header, and these columns. The last may take the rest of each line."""
    rows = list(_rows(path, read_text(path), separator, strict=True))
    if last_takes_the_rest:
        last = len(columns) - 1
        rows = [(line, [*cells[:last], separator.join(cells[last:])]) for line, cells in rows]
    return _table(path, separator, columns, rows)


def first_rows(path: Path, text: str, separator: str) -> list[tuple[int, list[str]]]:
    """The numbers and cells of the rows among which a header may be."""
    rows = _rows(path, text[:HEADER_WITHIN_CHARACTERS], separator, strict=False)
    return list(islice(rows, HEADER_WITHIN_ROWS))


def column_name(cell: str) -> str:
    """The form in which the names of a header are compared."""
    return re.sub(r"[\s-]+", "_", cell.strip().lower())


def read_text(path: Path) -> str:
    """The text of a UTF-8 file that is within the limit for a table."""
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise TapJepaError(f"{path} is over the limit of {MAX_TABLE_BYTES:,} bytes for a table.")
    try:
        return path.read_bytes().decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TapJepaError(f"{path}, row {line}: not UTF-8. Save it as CSV UTF-8.") from None


def _rows(path: Path, text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    if separator == " ":
        text = "\n".join(line.strip() for line in io.StringIO(text, newline=None))
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True, strict=strict
    )
    line = 0
    try:
        for line, cells in enumerate(reader, start=1):
            if "".join(cells).strip():
                yield line, cells
    except csv.Error as error:
        raise TapJepaError(f"{path}, row {line + 1}: a quote is left open ({error}).") from None


def _table(
    path: Path, separator: str, header: list[str], body: list[tuple[int, list[str]]]
) -> Table:
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise TapJepaError(f"{path} has two columns named {repeated[0]}. Remove one.")
    table = Table(path, separator, header, [cells for _, cells in body], [line for line, _ in body])
    table.refuse(
        {
            row: f"{len(cells)} cells under {len(header)} columns"
            for row, cells in enumerate(table.rows)
            if len(cells) > len(header) and "".join(cells[len(header) :]).strip()
        }
    )
    return table


def timestamp_ns(cell: str) -> int:
    """Parse hours:minutes:seconds, giving nanoseconds."""
    if not (match := _TIMESTAMP.fullmatch(cell)):
        raise ValueError("is not hours:minutes:seconds, as in 00:01:05.12")
    hours, minutes, seconds, fraction = match.groups("")
    whole = (int(hours) * 60 + int(minutes)) * 60 + int(seconds)
    return whole * 10**9 + int(fraction[:9].ljust(9, "0"))


def time_ns(cell: str) -> int:
    """Parse seconds or hours:minutes:seconds, giving nanoseconds.

    Times past `MAX_SECONDS` pass here, so that the unit can be judged from the whole column.
    """
    if _TIMESTAMP.fullmatch(cell):
        return timestamp_ns(cell)
    if not number_or_nan(cell) <= 1000 * MAX_SECONDS:
        raise ValueError(
            f"is neither seconds, from 0 to {MAX_SECONDS:,}, nor hours:minutes:seconds"
        )
    return round(Decimal(cell.replace(",", ".")) * 10**9)


def number_or_nan(cell: str) -> float:
    """Parse a number from 0, with a decimal point or comma. Anything else gives NaN."""
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.nan


def integer(cell: str) -> int:
    """Parse a whole number from 0, which a spreadsheet may have written as 3.0."""
    if not (value := number_or_nan(cell)).is_integer():
        raise ValueError("is not a whole number from 0")
    return int(value)


def positive_decimal(cell: str) -> float:
    """Parse a number above 0."""
    if not (value := number_or_nan(cell)) > 0:
        raise ValueError("is not a positive number")
    return value
