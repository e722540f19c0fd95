"""`tapjepa convert`: from people's own label files to our csv, with a summary that shows slips."""

import gc
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from tapjepa.commands.convert.label_files import Reading, read_label_file
from tapjepa.commands.formats import csv_line
from tapjepa.core.data.names import plain_video_id, printable, spelling
from tapjepa.core.data.plain_files import class_name, class_names, require_one_spelling
from tapjepa.core.data.tables import Table
from tapjepa.core.errors import TapJepaError, first_few
from tapjepa.core.system.console import format_table, say
from tapjepa.core.system.files import write_bytes

LABEL_ENDINGS = (".txt", ".csv", ".tsv")
NAMES_SHOWN, CLASSES_SHOWN, ROWS_SHOWN = 8, 20, 5

Row = dict[str, str]
"""The cells of one action, under our column names."""


@dataclass(frozen=True)
class Naming:
    """Patterns for a name: that in a row's video column, or else the file's without its ending."""

    participant_pattern: re.Pattern[str] | None
    rename: tuple[re.Pattern[str], str] | None

    @classmethod
    def of(cls, participant: str | None, rename: tuple[str, str] | None) -> Self:
        """The naming that the command's flags ask for."""
        return cls(
            None if participant is None else _pattern("--participant", participant),
            (_pattern("--rename", *rename), rename[1]) if rename else None,
        )

    def video(self, name: str) -> str:
        """What our video column has for a name. An ending stays, since it picks among files."""
        if self.rename:
            pattern, new = self.rename
            name, count = pattern.subn(new, name, count=1)
            if not count:
                raise ValueError("does not match --rename")
        plain_video_id(name)
        return spelling(name)

    def participant(self, name: str) -> str:
        """The pattern's first group in a name, or all that it matches if it has none."""
        assert self.participant_pattern
        if not (match := self.participant_pattern.search(name)):
            raise ValueError("does not match --participant")
        return class_name(match[1 if match.re.groups else 0] or "")


@contextmanager
def _no_cycle_collection() -> Iterator[None]:
    """Rows form no cycles, and Python's search for them among millions of rows is slow."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


@_no_cycle_collection()
def convert(
    sources: Sequence[Path], out: Path, reading: Reading, naming: Naming, validation: Iterable[str]
) -> str:
    """Write train.csv, and validation.csv if some participants are named. Return the summary."""
    tables, left_out = [], Counter[str]()
    named_by: dict[str, Path] = {}
    for path in _label_files(sources, out):
        table = read_label_file(path, reading)
        is_one_video = "video" not in table.header
        table, background = _without_background(table, reading)
        left_out.update(background)
        if table.rows:
            tables.append(table := _with_names(table, naming))
            video = plain_video_id(table.rows[0][table.header.index("video")])
            if is_one_video and named_by.setdefault(video, path) != path:
                raise TapJepaError(f"{named_by[video]} and {path} both label the video {video}.")
        else:
            say(f"{printable(str(path))} has no action.")
    rows = _checked_rows(tables, reading)
    splits = _divided(rows, validation)
    files = {out / f"{split}.csv": some for split, some in splits.items()}
    write_new_tables({path: _as_cells(some) for path, some in files.items()})
    written = " and ".join(f"{len(some):,} actions to {path}" for path, some in files.items())
    return f"Wrote {written}.\n\n{_summary(rows, reading, left_out)}"


def write_new_tables(tables: Mapping[Path, Iterable[Iterable[str]]]) -> None:
    """Write csv files, unless one of them exists with other content."""
    texts = {path: "".join(map(csv_line, rows)).encode() for path, rows in tables.items()}
    for path, text in texts.items():
        if path.exists() and path.read_bytes() != text:
            raise TapJepaError(f"{path} exists. Give a new --out, or delete the file.")
    for path, text in texts.items():
        write_bytes(path, text)


def _pattern(flag: str, regex: str, replacement: str = "") -> re.Pattern[str]:
    try:
        pattern = re.compile(regex)
        # This fails on a replacement that names a group which the pattern lacks.
        pattern.sub(replacement, "")
    except (re.error, IndexError) as error:
        raise TapJepaError(
            f"{flag} {regex!r} is not a usable regular expression: {error}."
        ) from None
    return pattern


def _label_files(sources: Sequence[Path], out: Path) -> list[Path]:
    """The files that are named, and the label files directly in the folders that are."""
    paths: list[Path] = []
    for source in sources:
        if source.is_file():
            paths.append(source)
            continue
        if not source.is_dir():
            raise TapJepaError(f"{source} is not a file or a folder.")
        is_out = out.is_dir() and out.samefile(source)
        ours = ("train.csv", "validation.csv") if is_out else ()
        visible = sorted(p for p in source.iterdir() if p.name[0] != "." and p.name not in ours)
        found = [p for p in visible if p.suffix.lower() in LABEL_ENDINGS and not p.is_dir()]
        if not found:
            raise TapJepaError(
                f"{source} has no file that ends in {', '.join(LABEL_ENDINGS)}. Name the files "
                "themselves, as in FOLDER/*/*.labels."
            )
        if others := sorted(printable(path.name) for path in set(visible) - set(found)):
            say(f"Not read in {source}: {first_few(others)}.")
        paths += found
    return list({path.resolve(): path for path in paths}.values())


def _without_background(table: Table, reading: Reading) -> tuple[Table, list[str]]:
    """A table's actions, and the labels of its other rows."""
    labels = table.column(reading.label_columns[0], str)
    kept = [row for row, label in enumerate(labels) if not reading.is_background(label)]
    table.refuse(
        {row: "it has no label" for row in kept if not labels[row]},
        "Delete such rows. If they stand for no action, give --background '' instead.",
    )
    rows, lines = [table.rows[row] for row in kept], [table.lines[row] for row in kept]
    return replace(table, rows=rows, lines=lines), list(filter(reading.is_background, labels))


def _with_names(table: Table, naming: Naming) -> Table:
    """A table with a column of videos, and one of participants if they are known."""
    if "video" not in table.header:
        table = _with_column(table, "video", [table.path.stem] * len(table.rows))
    if naming.participant_pattern:
        table = _with_column(table, "participant", table.column("video", naming.participant))
    return _with_column(table, "video", table.column("video", naming.video))


def _with_column(table: Table, name: str, cells: Sequence[str]) -> Table:
    place = [*table.header, name].index(name)
    header, *rows = (
        [*row[:place], cell, *row[place + 1 :]]
        for row, cell in zip([table.header, *table.rows], [name, *cells], strict=True)
    )
    return replace(table, header=header, rows=rows)


def _checked_rows(tables: Sequence[Table], reading: Reading) -> list[Row]:
    """The actions in order of video and time, after the checks that train.csv gets when read."""
    if not tables:
        raise TapJepaError("There is no action in these files.")
    for column in reading.label_columns:
        class_names(tables, column)
    require_one_spelling(tables, "video", plain_video_id)
    parsers = {"video": str, "start": str, "stop": str} | dict.fromkeys(
        reading.label_columns, class_name
    )
    if any("participant" in table.header for table in tables):
        if lacking := [table.path for table in tables if "participant" not in table.header]:
            raise TapJepaError(f"{lacking[0]} lacks the column participant, which others have.")
        require_one_spelling(tables, "participant", class_name)
        parsers["participant"] = class_name
    rows = [
        dict(zip(parsers, cells, strict=True))
        for table in tables
        for cells in zip(*map(table.column, parsers, parsers.values(), strict=True), strict=True)
    ]
    return sorted(rows, key=lambda row: (row["video"], float(row["start"]), *row.values()))


def _divided(rows: list[Row], validation: Iterable[str]) -> dict[str, list[Row]]:
    names = {name.strip() for some in validation for name in some.split(",")} - {""}
    if not names:
        return {"train": rows}
    if "participant" not in rows[0]:
        raise TapJepaError("--validation names participants. Give them with --participant.")
    known = {row["participant"] for row in rows}
    if not names < known:
        raise TapJepaError(
            f"--validation takes some, but not all, of the participants "
            f"{first_few(sorted(known), most=NAMES_SHOWN)}, not {first_few(sorted(names))}."
        )
    return {
        "train": [row for row in rows if row["participant"] not in names],
        "validation": [row for row in rows if row["participant"] in names],
    }


def _as_cells(rows: Sequence[Row]) -> list[Iterable[str]]:
    return [rows[0].keys(), *(row.values() for row in rows)]


def _summary(rows: Sequence[Row], reading: Reading, left_out: Counter[str]) -> str:
    """What a wrong unit, rate, column or pattern would show in."""
    facts = {}
    for column in ("video", "participant"):
        if names := sorted({row[column] for row in rows if column in row}):
            facts[f"{len(names):,} {column}s"] = first_few(names, most=NAMES_SHOWN)
    for column in reading.label_columns:
        counts = Counter(row[column] for row in rows)
        facts[f"{len(counts):,} {'classes' if column == 'label' else f'{column}s'}"] = _counted(
            counts
        )
    if left_out:
        facts["No action"] = _counted(left_out)
    if seconds := [float(row["stop"]) - float(row["start"]) for row in rows if row["stop"]]:
        facts["Duration"] = (
            f"typically {statistics.median(seconds):,.2f} s, "
            f"from {min(seconds):,.2f} to {max(seconds):,.2f} s"
        )
    facts["Latest start"] = f"{max(float(row['start']) for row in rows):,.2f} s"
    first = [list(cells) for cells in _as_cells(rows[:ROWS_SHOWN])]
    return f"{format_table(facts.items(), 2)}\n\n{format_table(first, len(first[0]))}"


def _counted(counts: Counter[str]) -> str:
    names = (f"{printable(name) or 'empty'} ({count:,})" for name, count in counts.most_common())
    return first_few(names, most=CLASSES_SHOWN)
