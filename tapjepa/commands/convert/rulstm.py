"""Turning RULSTM's lists into plain csv files."""

from collections import Counter, defaultdict
from fractions import Fraction
from pathlib import Path

from tapjepa.commands.convert.label_files import frame_ns
from tapjepa.commands.convert.run import write_new_tables
from tapjepa.core.data.names import identifier
from tapjepa.core.data.tables import Table, headerless_table, integer
from tapjepa.core.data.windows import format_seconds
from tapjepa.core.errors import TapJepaError

FPS = Fraction(30)
"""Of RULSTM's frames, whatever the videos' own rates."""
COLUMNS = ["id", "video", "start", "stop", "verb", "noun", "action"]

Names = dict[str, dict[int, str]]


def convert(folder: Path, out: Path, split: int) -> str:
    """Write train.csv, validation.csv and any test.csv, and return a line about them."""
    suffix = "" if (folder / "training.csv").exists() else str(split)
    sources = {
        "train": [folder / f"training{suffix}.csv"],
        "validation": [folder / f"validation{suffix}.csv"],
        "test": sorted(folder.glob("test_*seen.csv")),
    }
    for path in (folder / "actions.csv", *sources["train"], *sources["validation"]):
        if not path.is_file():
            raise TapJepaError(f"{folder} has no {path.name}. Give one of RULSTM's data folders.")
    names, tables, counts = _class_names(folder / "actions.csv"), {}, []
    for name, paths in sources.items():
        columns = COLUMNS[:4] if name == "test" else COLUMNS
        rows = [row for path in paths for row in _rows(headerless_table(path, columns), names)]
        if rows:
            header = ["id", "video", "participant", "start", "stop", *columns[4:6]]
            tables[out / f"{name}.csv"] = [header, *rows]
            counts.append(f"{len(rows):,} {name}")
    write_new_tables(tables)
    return f"Wrote {', '.join(counts)} actions to {out}."


def _rows(table: Table, names: Names) -> list[tuple[str, ...]]:
    videos = table.column("video", identifier)
    columns = [
        table.column("id", identifier),
        videos,
        [video.replace("_", "-").split("-")[0] for video in videos],
        table.column("start", _seconds),
        table.column("stop", _seconds),
    ]
    for field in ("verb", "noun") if "verb" in table.header else ():
        numbers = table.column(field, integer)
        columns.append([names[field].get(number, f"{field} {number}") for number in numbers])
    return list(zip(*columns, strict=True))


def _seconds(frame: str) -> str:
    return format_seconds(frame_ns(integer(frame), FPS))


def _class_names(path: Path) -> Names:
    """The name that each class has most often in the actions' names, such as `open_door`."""
    spellings: dict[str, dict[int, Counter[str]]] = {
        "verb": defaultdict(Counter),
        "noun": defaultdict(Counter),
    }
    table = headerless_table(path, ["id", "second", "third", "fourth"])
    for row in table.rows:
        cells = [cell.strip() for cell in row]
        if cells[0].isdecimal():
            # EK-55's rows are id, name, verb, noun. EGTEA's are id, verb_noun, name.
            name, numbers = (
                (cells[1], cells[2:]) if len(cells) == 4 else (cells[-1], cells[1].split("_"))
            )
            if name.isdecimal():
                raise TapJepaError(
                    f"{path} is laid out as for EK-100, and only RULSTM's ek55 and egtea folders "
                    "can be converted. EK-100 needs no conversion: give --annotations the official "
                    "files, from https://github.com/epic-kitchens/epic-kitchens-100-annotations."
                )
            for field, number, word in zip(spellings, numbers, name.split("_", 1), strict=False):
                if number.isdecimal():
                    spellings[field][int(number)][word.lower()] += 1
    names: Names = {}
    for field, classes in spellings.items():
        best = {number: words.most_common(1)[0][0] for number, words in classes.items()}
        uses = Counter(best.values())
        names[field] = {n: word if uses[word] == 1 else f"{word} ({n})" for n, word in best.items()}
    return names
