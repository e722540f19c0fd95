"""Errors that the user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable


class TapJepaError(Exception):
    """An error that says what is wrong, where, and what to do next."""


class StoreError(TapJepaError):
    """A work folder is incomplete, damaged, or made with other settings."""


class DamageError(StoreError):
    """A stored file is missing, or is not what was written."""


class VideoError(TapJepaError):
    """One video cannot be used. The others go on."""


def first_few(items: Iterable[object], separator: str = ", ", most: int = 5) -> str:
    """A list short enough for a message."""
    names = [str(item) for item in items]
    rest = [f"and {len(names) - most:,} more"] if len(names) > most else []
    return separator.join(names[:most] + rest)
