"""Tables, as the dataset ships them or as a spreadsheet saves them."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import TypeVar

from tapjepa.core.errors import TapJepaError, first_few

MAX_TABLE_BYTES = 200_000_000
MAX_ID_BYTES = 128
MAX_SECONDS = 360_000
HEADER_WITHIN_ROWS = 20

_TIMESTAMP = re.compile(r"(\d{1,2}):([0-5]?\d):([0-5]?\d)(?:[.,](\d+))?", re.ASCII)
_NUMBER = re.compile(r"(0*\d{1,9}([.,]\d*)?|[.,]\d+)([eE][+-]?\d\d?)?", re.ASCII)
_IDENTIFIER = re.compile(r"\w[\w .+@()-]*")
_OFFICIAL_ID = re.compile(r"p\d\d(_\d+)*")

T = TypeVar("T")


@dataclass(frozen=True)
class Table:
    """The cells of a file. `lines` has each row's number, as a spreadsheet shows it."""

    path: Path
    separator: str
    header: list[str]
    rows: list[list[str]]
    lines: list[int]

    def column(self, name: str, parse: Callable[[str], T]) -> list[T]:
        """Every cell of a column, or an error that names the rows that `parse` refuses."""
        index = self.header.index(name)
        values, faults = [], []
        for line, row in zip(self.lines, self.rows, strict=True):
            cell = row[index].strip() if index < len(row) else ""
            try:
                values.append(parse(cell))
            except ValueError as error:
                faults.append(f"row {line}: {name} {cell[:40]!r} {error}")
        if faults:
            raise TapJepaError(f"{self.path}, " + first_few(faults, "; ", most=3) + ".")
        return values

    def unique(self, name: str, parse: Callable[[str], T]) -> list[T]:
        """A column in which no value may repeat."""
        values = self.column(name, parse)
        first: dict[T, int] = {}
        for row, value in enumerate(values):
            if first.setdefault(value, row) != row:
                raise self.fault(row, f"{name} {value} repeats row {self.lines[first[value]]}")
        return values

    def fault(self, row: int, cause: str) -> TapJepaError:
        """An error that names a row."""
        return TapJepaError(f"{self.path}, row {self.lines[row]}: {cause}.")


def read_table(path: Path, required: Sequence[str], advice: str) -> Table:
    """A file's table, whose header is the first row that has the required columns."""
    text = _text(path)
    missing = list(required)
    for separator in ",;\t|":
        for line, cells in islice(_rows(path, text, separator, strict=False), HEADER_WITHIN_ROWS):
            header = [re.sub(r"[\s-]+", "_", cell.strip().lower()) for cell in cells]
            absent = [name for name in required if name not in header]
            if not absent:
                rows = _rows(path, text, separator, strict=True)
                return _table(path, separator, header, [row for row in rows if row[0] > line])
            missing = min(missing, absent, key=len)
    raise TapJepaError(f"{path} has no header row with the column {', '.join(missing)}. {advice}")


def headerless_table(path: Path, columns: list[str]) -> Table:
    """A comma-separated file that has no header, and these columns."""
    return _table(path, ",", columns, list(_rows(path, _text(path), ",", strict=True)))


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise TapJepaError(f"{path} is over the limit of {MAX_TABLE_BYTES:,} bytes for a table.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise TapJepaError(f"{path}, row {line}: not UTF-8. Save it as CSV UTF-8.") from None


def _rows(path: Path, text: str, separator: str, strict: bool) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(
        io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict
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
    for row, cells in enumerate(table.rows):
        if len(cells) > len(header) and "".join(cells[len(header) :]).strip():
            raise table.fault(row, f"{len(cells)} cells under {len(header)} columns")
    return table


def timestamp_ns(cell: str) -> int:
    """The nanoseconds of hours:minutes:seconds."""
    if not (match := _TIMESTAMP.fullmatch(cell)):
        raise ValueError("is not hours:minutes:seconds, as in 00:01:05.12")
    hours, minutes, seconds, fraction = match.groups("")
    whole = (int(hours) * 60 + int(minutes)) * 60 + int(seconds)
    return whole * 10**9 + int(fraction[:9].ljust(9, "0"))


def time_ns(cell: str) -> int:
    """The nanoseconds of seconds, or of hours:minutes:seconds."""
    if _TIMESTAMP.fullmatch(cell):
        return timestamp_ns(cell)
    if not number_or_nan(cell) <= MAX_SECONDS:
        raise ValueError(
            f"is neither seconds, from 0 to {MAX_SECONDS:,}, nor hours:minutes:seconds"
        )
    return round(Decimal(cell.replace(",", ".")) * 10**9)


def number_or_nan(cell: str) -> float:
    """A number from 0, with a decimal point or comma."""
    return float(cell.replace(",", ".")) if _NUMBER.fullmatch(cell) else math.nan


def integer(cell: str) -> int:
    """A whole number from 0, which a spreadsheet may have written as 3.0."""
    if not (value := number_or_nan(cell)).is_integer():
        raise ValueError("is not a whole number from 0")
    return int(value)


def positive_decimal(cell: str) -> float:
    """A number above 0."""
    if not (value := number_or_nan(cell)) > 0:
        raise ValueError("is not a positive number")
    return value


def identifier(cell: str) -> str:
    """A name that is safe to compare with file names. EK-100's ids are put in upper case."""
    if not _IDENTIFIER.fullmatch(cell) or len(cell.encode()) > MAX_ID_BYTES:
        raise ValueError("is not an id: up to 128 bytes of letters, digits, spaces and _.+@()-")
    return cell.upper() if _OFFICIAL_ID.fullmatch(cell) else cell
