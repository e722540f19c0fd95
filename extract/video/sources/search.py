"""Finding the files and folders that a video's id names.

An id is only ever compared with names that a folder lists. No id becomes a path, so no id can lead
out of the roots.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from tapjepa.core.data.names import FILE_ENDING, spelling
from tapjepa.core.errors import TapJepaError
from tapjepa.extract.video.readers.images import numbered_image

Kind = Literal["video", "folder", "tar"]
PREFERENCE: tuple[Kind, ...] = ("video", "folder", "tar")
VIDEO_SUFFIXES = (
    *(".mp4", ".mov", ".m4v", ".3gp", ".3g2", ".mkv", ".webm", ".avi", ".divx", ".wmv", ".asf"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".vob", ".flv", ".f4v"),
)
UNREAD_SUFFIXES = (
    *(".ogv", ".mxf", ".dv", ".rm", ".rmvb", ".nut", ".y4m", ".gif", ".ivf", ".wtv", ".mjpeg"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".m2v", ".m3u", ".m3u8", ".mpd", ".ffconcat"),
)
"""Unsupported kinds of video. The search finds them, so that they are not called missing."""
FLOW_FOLDERS = ("flow", "flow_frames")
SEARCH_DEPTH = 6
IMAGES_THAT_END_A_LISTING = 200


class NameFit(NamedTuple):
    """How a source's name falls short of the name in the annotations."""

    is_outranked: bool = False
    """Another source has the named ending or path, and wins unless a store recorded this one."""
    has_other_ending: bool = False
    has_other_case: bool = False

    def doubts(self, path: Path) -> Iterator[str]:
        """What to tell the user if this source is read."""
        if self.is_outranked:
            yield "the annotations name another file, which `--redo` would read"
        elif self.has_other_ending:
            yield "no whole file has the ending that the annotations give"
        if self.has_other_case:
            yield f"{path} has the name only in another letter case"


EXACT = NameFit()


class Match(NamedTuple):
    """A file or folder that a video's id may name."""

    path: Path
    kind: Kind
    fit: NameFit


class Search:
    """A search for a dataset's videos, frame folders and tars below some root folders."""

    def __init__(self, roots: Sequence[Path], video_ids: Collection[str]) -> None:
        self._roots = roots
        self._ids = {"/".join(_parts(video)) for video in video_ids}
        self._listing = cache(_listing)
        self._walked: dict[str, dict[Path, Kind]] = defaultdict(dict)
        visited: set[Path] = set()
        depths = {len(_parts(video)) for video in video_ids}
        for root in roots:
            if not root.is_dir():
                raise TapJepaError(f"The data folder {root} does not exist.")
            for path, kind in _walk(root, SEARCH_DEPTH, visited):
                for depth in depths:
                    for key in _loose_forms(_tails(path, kind, depth)):
                        self._walked[key][path] = kind
        self._below_roots = {video: self._follow(video) for video in video_ids if "/" in video}
        self._named_by_path = {path for paths in self._below_roots.values() for path in paths}

    def matches(self, video_id: str, endings: Sequence[str]) -> list[Match]:
        """The sources that an id names, best first.

        `endings` are its endings in the annotations.
        """
        parts, from_root = _parts(video_id), self._below_roots.get(video_id, {})
        name = "/".join(parts)
        ending_so = {} if video_id.startswith("./") else self._walked.get(name.casefold(), {})
        found = from_root | ending_so
        spelt = {
            path: set(map(spelling, _tails(path, kind, len(parts)))) for path, kind in found.items()
        }
        in_other_case = {path for path in found if name not in spelt[path]}
        # No id takes a file that another id names more exactly, by its letter case or by its path.
        taken = {path for path in in_other_case if not self._ids.isdisjoint(spelt[path])}
        taken |= (found.keys() & self._named_by_path) - from_root.keys()
        paths = [path for path in found if path not in taken]

        best_placed = [path for path in paths if path in from_root] or paths
        named = _with_endings(best_placed, endings)
        named_kinds = {found[path] for path in named}
        matches = []
        for path in paths:
            has_other_ending = bool(endings) and path not in named
            yields_to_named = has_other_ending and found[path] in named_kinds
            is_outranked = yields_to_named or path not in best_placed
            fit = NameFit(is_outranked, has_other_ending, path in in_other_case)
            matches.append(Match(path, found[path], fit))
        return sorted(matches, key=_rank)

    def _follow(self, video_id: str) -> dict[Path, Kind]:
        """What a path from a root names, also in folders that the walk leaves out."""
        paths = list(self._roots)
        for part in map(str.casefold, _parts(video_id)):
            paths = [path for folder in paths for path in self._listing(folder).get(part, [])]
        kinds = {path: _kind_of_folder(path) if path.is_dir() else _kind_of(path) for path in paths}
        return {path: kind for path, kind in kinds.items() if kind}


def _with_endings(paths: Sequence[Path], endings: Sequence[str]) -> list[Path]:
    """The files that have these endings, or else have them in another letter case."""
    named = []
    for ending in endings:
        alike = [path for path in paths if path.suffix.lower() == ending.lower()]
        named += [path for path in alike if path.suffix == ending] or alike
    return named


def _rank(match: Match) -> tuple[bool, bool, bool, int, bool]:
    path, kind, fit = match
    is_unread = kind == "video" and path.suffix.lower() in UNREAD_SUFFIXES
    order = PREFERENCE.index(kind)
    return fit.is_outranked, is_unread, fit.has_other_ending, order, fit.has_other_case


def _names(path: Path, is_folder: bool) -> set[str]:
    """A name with and without its ending. A folder of frames may have its video's ending."""
    name = path.absolute().name
    return {name, FILE_ENDING.sub("", name) if is_folder else path.stem}


def _parts(video_id: str) -> list[str]:
    *folders, name = spelling(video_id).split("/")
    return [folder for folder in folders if folder != "."] + [name]


def _tails(path: Path, kind: Kind, depth: int) -> set[str]:
    """The last `depth` names of a path, joined as in an id."""
    folders = path.absolute().parts[-depth:-1]
    return {"/".join([*folders, name]) for name in _names(path, kind == "folder")}


def _loose_forms(names: Collection[str]) -> set[str]:
    """Names in any letter case, and also without the spaces that a table drops around a cell."""
    forms = (form for name in names for form in (name, name.lstrip(), name.rstrip(), name.strip()))
    return {spelling(form).casefold() for form in forms}


def _listing(folder: Path) -> dict[str, list[Path]]:
    """The folders, videos and tars in a folder, by their loose names."""
    entries = defaultdict(list)
    for path in _entries(folder)[0] if folder.is_dir() else []:
        for key in _loose_forms(_names(path, path.is_dir())):
            entries[key].append(path)
    return entries


def _entries(folder: Path) -> tuple[list[Path], bool]:
    """The folders, videos and tars in a folder, and whether it has numbered images."""
    if not os.access(folder, os.R_OK | os.X_OK):
        return [], False
    paths, images = [], 0
    with os.scandir(folder) as listing:
        for entry in listing:
            if numbered_image(entry.name):
                images += 1
            elif entry.is_dir() or _kind_of(Path(entry.name)):
                paths.append(Path(entry.path))
            if images >= IMAGES_THAT_END_A_LISTING and not paths:
                break
    return sorted(paths), images > 0


def _walk(folder: Path, depth: int, visited: set[Path]) -> Iterator[tuple[Path, Kind]]:
    if folder.resolve() in visited:
        return
    visited.add(folder.resolve())
    paths, has_images = _entries(folder)
    if has_images:
        yield folder, "folder"
    for path in paths:
        if path.is_dir():
            unwanted = path.name.lower() in FLOW_FOLDERS or path.name.endswith(".zarr")
            if depth and not unwanted and not path.name.startswith("."):
                yield from _walk(path, depth - 1, visited)
        elif kind := _kind_of(path):
            yield path, kind


def _kind_of_folder(folder: Path) -> Kind | None:
    return "folder" if _entries(folder)[1] else None


def _kind_of(file: Path) -> Kind | None:
    if file.suffix.lower() in VIDEO_SUFFIXES + UNREAD_SUFFIXES:
        return "video"
    return "tar" if file.suffix.lower() == ".tar" else None
