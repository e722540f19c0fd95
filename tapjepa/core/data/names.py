"""The ids of videos and actions: any name that a file can have, as text that is safe to print."""

import re
import shlex
import unicodedata
from collections.abc import Collection

MAX_ID_CHARACTERS = 1024
FILE_ENDING = re.compile(r"\.(mp4|m4v|mov|mkv|webm|avi|mpe?g|wmv|flv|m2?ts|ts|3gp|tar)$", re.I)
"""The endings that are no part of an id. Adding an ending would change stored ids."""

_OFFICIAL_ID = re.compile(r"p\d\d(_\d+)*")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """A text with its control characters spelt out, so that no terminal acts on them."""
    return _CONTROL_CHARACTER.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def identifier(cell: str) -> str:
    """The id that a cell gives. EK-100's ids are put in upper case."""
    if not 0 < len(cell) <= MAX_ID_CHARACTERS or "\0" in cell:
        raise ValueError(f"is not an id of 1 to {MAX_ID_CHARACTERS:,} characters")
    if not cell.isprintable():
        return printable(cell)
    return cell.upper() if _OFFICIAL_ID.fullmatch(cell) else cell


def video_identifier(cell: str) -> str:
    """The id of a video, which may be a path below a data folder."""
    if "/" in cell and not {"", ".."}.isdisjoint(cell.split("/")):
        raise ValueError("is not an id: a path starts below a --data folder, and has no .. or //")
    return identifier(cell)


def plain_video_id(cell: str) -> str:
    """The id of a video in a plain file: its name with composed accents and no ending."""
    return video_identifier(FILE_ENDING.sub("", unicodedata.normalize("NFC", cell)))


def spelling(name: str) -> str:
    """The form in which an id is compared with a file's name. A Mac decomposes accents."""
    return printable(unicodedata.normalize("NFC", name))


def id_meant(name: str, video_ids: Collection[str]) -> str:
    """The id of a video that the user names in a flag, perhaps as its file is named."""
    forms = (name, spelling(name), FILE_ENDING.sub("", spelling(name)))
    return next((form for form in forms if form in video_ids), name)


def flag_for(flag: str, video_id: str) -> str:
    """A flag with a video's id, as it can be pasted into a shell."""
    joint = "=" if video_id.startswith("-") else " "
    return f"{flag}{joint}{shlex.quote(video_id)}"
