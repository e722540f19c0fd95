"""Stored JSON: checked against a schema, sealed with a checksum, and kept twice.

A few kilobytes describe terabytes of tokens, so each document has a spare copy, from which
`verify` restores it.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, ClassVar, Self

import orjson
from pydantic import BaseModel, ValidationError

from tapjepa.core.errors import DamageError, StoreError
from tapjepa.core.system.files import checksum, write_bytes

FORMAT = 3
SEALED_FORMATS = (2, 3)
"""Every document of format 2 is one of format 3 too, with the newer fields at their defaults."""

Content = dict[str, Any]
Upgrade = Callable[[Content], Content]
"""Turns the content of an earlier format into today's. It raises ValueError on damage."""


class Document(BaseModel, frozen=True, extra="forbid"):
    """The content of one JSON file. Subclasses give its fields."""

    if_lost: ClassVar[str] = "Restore it from a backup."
    """What to do when there is no spare copy either."""
    indented: ClassVar[bool] = False

    @classmethod
    def spare_path(cls, path: Path) -> Path | None:
        """Where the second copy is kept."""
        return path.with_name(f".{path.name}.spare")

    @classmethod
    def wrap(cls, content: Content) -> Content:
        """The whole file, for a document that is part of one in another format."""
        return content

    @classmethod
    def unwrap(cls, whole: Any) -> Any:
        """The inverse of `wrap`."""
        return whole

    @classmethod
    def was_written(cls, path: Path) -> bool:
        """Whether there is such a document, or the spare copy of a lost one."""
        spare = cls.spare_path(path)
        return path.exists() or (spare is not None and spare.exists())

    @classmethod
    def read(cls, path: Path, upgrade: Upgrade | None = None) -> Self:
        """The document in a file, which is left as it is."""
        try:
            return cls._parse(path, upgrade)
        except ValueError as error:
            advice = "`tapjepa verify` restores it." if cls._spare(path) else cls.if_lost
            raise DamageError(f"{path} is {_describe(error)}. {advice}") from None

    @classmethod
    def restore(cls, path: Path) -> bool:
        """Replace a damaged or lost file with its spare copy, and tell whether that was done."""
        spare = cls._spare(path)
        if spare is None or cls._intact(path):
            return False
        write_bytes(path, spare)
        return True

    def to_bytes(self) -> bytes:
        """The sealed file."""
        content = {"format": FORMAT, **self.model_dump(mode="json")}
        content["checksum"] = checksum(orjson.dumps(content))
        return orjson.dumps(self.wrap(content), option=orjson.OPT_INDENT_2 if self.indented else 0)

    def write(self, path: Path) -> None:
        """Bring the file and its spare copy up to date."""
        data = self.to_bytes()
        # A crash between the two writes must not leave the spare as the older copy, or as the only
        # copy.
        spare = self.spare_path(path)
        for target in (spare, path) if path.exists() else (path, spare):
            if target and not (target.exists() and target.read_bytes() == data):
                write_bytes(target, data)

    @classmethod
    def _parse(cls, path: Path, upgrade: Upgrade | None) -> Self:
        if not path.exists():
            raise _Missing
        content = cls.unwrap(orjson.loads(path.read_bytes()))
        if not isinstance(content, dict):
            raise ValueError("it is not a JSON object")
        is_unsealed_format_1 = "checksum" not in content and content.get("format", 1) == 1
        if upgrade and is_unsealed_format_1:
            return cls.model_validate(upgrade(content))
        seal = content.pop("checksum", None)
        is_intact = seal == checksum(orjson.dumps(content))
        version = content.pop("format", None)
        if is_intact and version in SEALED_FORMATS:
            return cls.model_validate(content)
        newer = f"it has format {version}, and this release reads up to {FORMAT}. Upgrade tapjepa"
        if is_intact:
            raise StoreError(f"{path} cannot be read: {newer}.")
        is_newer = isinstance(version, int) and version > FORMAT
        raise ValueError(f"or else {newer}" if is_newer else "its checksum is wrong")

    @classmethod
    def _intact(cls, path: Path) -> bool:
        try:
            cls._parse(path, None)
        except ValueError:
            return False
        return True

    @classmethod
    def _spare(cls, path: Path) -> bytes | None:
        spare = cls.spare_path(path)
        return spare.read_bytes() if spare and cls._intact(spare) else None


class _Missing(ValueError):
    pass


def _describe(error: ValueError) -> str:
    if isinstance(error, _Missing):
        return "missing"
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return f"damaged ({'.'.join(map(str, fault['loc']))}: {fault['msg']})"
    return f"damaged ({error})"
