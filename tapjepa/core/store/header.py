"""A token store's header: what its clips were made from."""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from tapjepa.core.store.documents import Content, Document
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.lineage import Facts, digest


class SourceFile(BaseModel, frozen=True, extra="forbid"):
    """The file that a video's clips are cut from."""

    content_id: str
    kind: str
    other_copies: list[str] = []
    """The content ids of files of the same name and kind that were passed over."""
    tone_mapped: bool = False
    """Whether the file is HDR and was tone mapped. Before format 3, highlights were clipped."""

    @property
    def edition(self) -> str:
        """The edition of the clips that are cut from this file."""
        return (
            digest(self.content_id, "tone mapped") if self.tone_mapped else digest(self.content_id)
        )


class VideoRecord(BaseModel, frozen=True, extra="forbid"):
    """What a store knows of one video's clips."""

    edition: str
    """An id that changes when the clips are made from other footage, or may have been."""
    origin: SourceFile | None
    """The source file, under the key that stored headers have. None if the clips predate it."""
    faulty: bool = False
    """Whether the source was damaged or skipped, so that a replacement is expected."""
    has_stand_ins: bool = False
    first_frame_ns: int = 0
    """When the picture starts, if that is so late that some action has no frame; or else 0."""


class GroupDocument(Document, frozen=True):
    """A document that is stored as the attributes of a Zarr group."""

    @classmethod
    def wrap(cls, content: Content) -> Content:
        """A Zarr group with these attributes."""
        return {"attributes": content, "zarr_format": 3, "node_type": "group"}

    @classmethod
    def unwrap(cls, whole: Any) -> Any:
        """The attributes of a Zarr group."""
        return whole.get("attributes") if isinstance(whole, dict) else None


class StoreHeader(GroupDocument, frozen=True):
    """The attributes of the store's root group."""

    if_lost: ClassVar[str] = (
        "Without it nothing tells what made the clips. Restore it from a backup, or delete the "
        "store and extract again."
    )
    indented: ClassVar[bool] = True

    fingerprint: Facts
    """All that shapes the tokens, but for the videos and the actions."""
    actions: Facts = Field(default_factory=dict)
    """Only in a store that is older than its index: the digests of the rows that it has."""
    layout: Layout
    record: list[Any]
    encoder_tokens: int
    """Like `record`, this follows from the layout. Both are for readers that have only zarr."""
    videos: dict[str, VideoRecord]
    own_settings: tuple[str, ...] = ()
    """For a derived store, the settings that it was given. The rest follow its source store."""

    @classmethod
    def spare_path(cls, path: Path) -> Path:
        """A place beside the store, since Zarr warns of any file inside that is not its own."""
        return path.parent.with_name(f".{path.parent.name}.spare")
