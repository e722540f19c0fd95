"""Choosing which file a video's clips are cut from. This runs in the decoding workers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from tapjepa.extract.video.sources.identity import content_id
from tapjepa.extract.video.sources.source import Source, first_whole
from tapjepa.extract.video.timeline import Heartbeat


class RecordedSource(NamedTuple):
    """What a store has recorded of a video's source."""

    content_id: str
    kind: str
    other_copies: Sequence[str]
    wants_replacing: bool


class ChosenSource(NamedTuple):
    """A source that is whole, and its identity."""

    source: Source
    content_id: str
    other_copies: list[str]
    is_hdr: bool = False


def choose_source(
    candidates: Sequence[Source], recorded: RecordedSource | None, is_needed: bool, beat: Heartbeat
) -> Iterator[ChosenSource]:
    """A decoding task that chooses a video's source.

    A store stays with its recorded source, wherever that file has moved. For a video whose clips
    are all stored (`is_needed` is false), the task gives a source only if the source has changed.
    If the recorded file is deleted, neither a source of another kind nor a copy that was there all
    along counts as a change.
    """
    ids: dict[Source, str] = {}

    def id_of(source: Source) -> str:
        beat()
        if source not in ids:
            ids[source] = content_id(source.path)
        return ids[source]

    def ids_of(kind: str) -> Iterator[tuple[Source, str]]:
        for source in candidates:
            with suppress(OSError):
                if source.kind == kind:
                    yield source, id_of(source)

    if recorded:
        same_kind = dict(ids_of(recorded.kind))
        same = [source for source, found in same_kind.items() if found == recorded.content_id]
        new = [s for s, found in same_kind.items() if found not in recorded.other_copies]
        if same and not (recorded.wants_replacing and is_needed):
            candidates = same if is_needed else []
        elif not is_needed:
            candidates = new
    if candidates or is_needed:
        (chosen,) = first_whole(candidates, beat, recorded.content_id if recorded else None)
        own = id_of(next(source for source in candidates if source.path == chosen.path))
        others = sorted({found for _, found in ids_of(chosen.kind)} - {own})
        yield ChosenSource(chosen, own, others, bool(chosen.measures and chosen.measures.is_hdr))
