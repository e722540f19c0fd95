"""A token store's metadata: what it was made from, and the documents that make it a Zarr group."""

from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel

from tapjepa.core.store.documents import Content, Document
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.lineage import Facts
from tapjepa.core.store.request import Request
from tapjepa.core.system.files import write_bytes


class Origin(BaseModel, frozen=True, extra="forbid"):
    """The file that a video's clips are cut from."""

    content_id: str
    kind: str
    other_copies: list[str] = []
    """The content ids of files of the same name and kind that were passed over."""


class VideoRecord(BaseModel, frozen=True, extra="forbid"):
    """What a store knows of one video's clips."""

    edition: str
    """It changes exactly when clips that were right may come out otherwise."""
    origin: Origin | None
    """None where the clips are older than the record of their source."""
    faulty: bool = False
    """The source was found to be damaged or was skipped, so a new one is expected."""
    has_stand_ins: bool = False
    first_frame_ns: int = 0
    """Known only where the picture starts so late that some action has no frame."""


class StoreHeader(Document, frozen=True):
    """The attributes of the store's root group."""

    if_lost: ClassVar[str] = (
        "Without it nothing tells what made the clips. Restore it from a backup, or delete the "
        "store and extract again."
    )
    indented: ClassVar[bool] = True

    fingerprint: Facts
    """All that shapes the tokens, but for the videos and the actions."""
    actions: Facts
    layout: Layout
    record: list[Any]
    encoder_tokens: int
    """This and `record` follow from the layout. They are for readers that have only zarr."""
    videos: dict[str, VideoRecord]
    own_settings: tuple[str, ...] = ()
    """Of a derived store: the settings that it was given. The others follow its source."""

    @classmethod
    def spare_path(cls, path: Path) -> Path:
        """Beside the store, since Zarr warns of any file inside that is not its own."""
        return path.parent.with_name(f".{path.parent.name}.spare")

    @classmethod
    def wrap(cls, content: Content) -> Content:
        """A Zarr group with these attributes."""
        return {"attributes": content, "zarr_format": 3, "node_type": "group"}

    @classmethod
    def unwrap(cls, whole: Any) -> Any:
        """The attributes of a Zarr group."""
        return whole.get("attributes") if isinstance(whole, dict) else None


def write_zarr_nodes(store: Path, request: Request, layout: Layout) -> None:
    """Describe those groups and arrays of a request that the store lacks."""
    nodes = [f"{split}/{view.name}" for split, view in request.arrays()]
    if all((store / node / "zarr.json").exists() for node in [*request.annotations.splits, *nodes]):
        return
    for key, document in _zarr_nodes(request, layout).items():
        if not (store / key).exists():
            write_bytes(store / key, document)


def mend_zarr_nodes(store: Path, request: Request, layout: Layout) -> list[Path]:
    """Write anew each description that is not what it should be, and return those."""
    mended = []
    for key, document in _zarr_nodes(request, layout).items():
        if not (store / key).exists() or (store / key).read_bytes() != document:
            write_bytes(store / key, document)
            mended.append(store / key)
    return mended


def _zarr_nodes(request: Request, layout: Layout) -> dict[str, bytes]:
    """The zarr.json of each split and view. Only readers that use zarr itself need them."""
    import zarr
    from zarr.codecs import Crc32cCodec, ZstdCodec

    # Zarr writes to memory, because it would not make the files durable.
    documents: dict[str, Any] = {}
    root = zarr.create_group(zarr.storage.MemoryStore(documents))
    zstd = [ZstdCodec(level=1)] if request.recipe.cache.compression == "zstd" else []
    groups = {
        split: root.create_group(split, attributes={"narration_ids": actions.ids})
        for split, actions in request.annotations.splits.items()
    }
    for split, view in request.arrays():
        groups[split].create_array(
            view.name,
            shape=(len(request.table(split, view)), layout.dtype.itemsize),
            chunks=(1, layout.dtype.itemsize),
            dtype="uint8",
            compressors=[*zstd, Crc32cCodec()],
            # The default separator would cost a folder, and so an inode, for every clip.
            chunk_key_encoding={"name": "default", "separator": "."},
        )
    return {key: document.to_bytes() for key, document in documents.items() if key != "zarr.json"}
