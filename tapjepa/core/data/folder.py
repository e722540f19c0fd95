"""Reading an annotations folder of either kind."""

from collections.abc import Sequence
from pathlib import Path

from tapjepa.core.data.action_tables import find_file
from tapjepa.core.data.annotations import SPLITS, Annotations, Split
from tapjepa.core.data.epic_files import SPLIT_FILES, epic_file, read_epic_files
from tapjepa.core.data.plain_files import read_plain_files
from tapjepa.core.errors import TapJepaError


def read_annotations(folder: Path, splits: Sequence[Split] = SPLITS) -> Annotations:
    """Read a folder's EPIC_100_*.csv files, or else its plain csv files.

    The first of `splits` must be among the EPIC files, and the others may be left unread. Plain
    files are all read, because together they number the classes.
    """
    if not folder.is_dir():
        raise TapJepaError(f"The annotations folder {folder} does not exist.")
    is_epic = any(epic_file(folder, name) for name in SPLIT_FILES.values())
    if is_epic:
        annotations = read_epic_files(folder, splits)
        if splits[0] in annotations.splits:
            return annotations
        raise TapJepaError(f"{folder} has no EPIC_100_{SPLIT_FILES[splits[0]]}.csv with actions.")
    if find_file(folder, "train.csv") and "train" in (plain := read_plain_files(folder)).splits:
        return plain
    raise TapJepaError(f"{folder} has no train.csv or EPIC_100_train.csv with actions.")
