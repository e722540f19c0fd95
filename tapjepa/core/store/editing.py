"""Changing a store's metadata: starting a store, extending it, and renewing a video's clips."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from tapjepa.core.data.windows import EVALUATION, ClipId
from tapjepa.core.errors import StoreError
from tapjepa.core.recipe import Recipe
from tapjepa.core.store import lineage
from tapjepa.core.store.header import SourceFile, StoreHeader, VideoRecord
from tapjepa.core.store.index import INDEX_FILE, Index
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.lineage import Facts, Standing, judge
from tapjepa.core.store.request import Request
from tapjepa.core.store.tokens import GO_BACK, SET_ASIDE, TokenStore, has_store
from tapjepa.core.store.work import STORE_NAME, Work, lock_file
from tapjepa.core.store.zarr_nodes import write_zarr_nodes
from tapjepa.core.system.locks import locked


def existing_store(root: Path, request: Request) -> TokenStore | None:
    """The store that a request would extend, if any. A store with other settings is refused."""
    old = Work.open(root) if Work.exists(root) else Work(root, root, request, [])
    if old.borrows_tokens:
        raise StoreError(
            f"{root} borrows the tokens of {old.home}, so it can have none of its own."
        )
    if not has_store(root / STORE_NAME):
        return None
    made_from, now = lineage.token_settings(old.recipe), lineage.token_settings(request.recipe)
    judge(made_from, now).require_current(f"{root} holds tokens made otherwise", GO_BACK)
    return TokenStore(old)


def open_for_writing(
    root: Path,
    request: Request,
    data_roots: list[Path],
    layout: Layout,
    fingerprint: Facts,
    own_settings: Collection[str] = (),
) -> TokenStore:
    """Start a store, or extend an existing store that was made in the same way."""
    with locked(lock_file(root, "store")):
        videos: dict[str, VideoRecord] = {}
        index = Index()
        if old := existing_store(root, request):
            if old.fingerprint["derived_from"] and not fingerprint["derived_from"]:
                raise StoreError(
                    f"{root} was derived from another store. Run `tapjepa compact` again."
                )
            verdict = judge(old.fingerprint, fingerprint)
            verdict.require_current(f"{root} holds tokens made otherwise", GO_BACK)
            request = replace(
                request,
                recipe=with_views_of(old.work.recipe, request.recipe),
                video_ends_ns={**old.work.request.video_ends_ns, **request.video_ends_ns},
            )
            videos, index = dict(old.header.videos), old.index
        for video in request.skipped_videos & videos.keys():
            videos[video] = videos[video].model_copy(update={"faulty": True})
        work = Work(root, root, request, data_roots)
        # The index comes first, so that after a kill no row of the annotations lacks a place.
        _with_rows_for(index, request).write(work.store_path / INDEX_FILE)
        StoreHeader(
            fingerprint=fingerprint,
            layout=layout,
            record=layout.dtype.descr,
            encoder_tokens=layout.encoder_tokens,
            videos=videos,
            own_settings=tuple(sorted(own_settings)),
        ).write(work.store_path / "zarr.json")
        work.save()
        write_zarr_nodes(store := TokenStore(work))
        return store


def _with_rows_for(index: Index, request: Request) -> Index:
    for split, actions in request.annotations.splits.items():
        index = index.extended(split, EVALUATION, actions)
    for split, view in request.arrays():
        if view.kind == "scan":
            index = index.extended(split, view, request.table(split, view))
    return index


def renew_metadata(root: Path) -> list[Path]:
    """Bring a store's documents to today's format, and renew their spare copies.

    Returns the descriptions for Zarr that were not as they should be.
    """
    with locked(lock_file(root, "store")):
        store = TokenStore(Work.open(root))
        store.index.write(store.path / INDEX_FILE)
        store.header.model_copy(update={"actions": {}}).write(store.path / "zarr.json")
        store.work.save()
        return write_zarr_nodes(store)


def with_views_of(old: Recipe, new: Recipe) -> Recipe:
    """The new recipe, plus the old recipe's training views, which a store never gives up."""
    views = {
        "cache.draws": max(old.cache.draws, new.cache.draws),
        "cache.plain": old.cache.plain or new.cache.plain,
    }
    return new.updated(views)


@contextmanager
def _video_records(store: TokenStore) -> Iterator[dict[str, VideoRecord]]:
    """The store's records, to be changed in place. No other process changes them meanwhile."""
    with locked(lock_file(store.work.root, "store")):
        header = store.read_header()
        videos = dict(header.videos)
        yield videos
        store.header = header.model_copy(update={"videos": dict(sorted(videos.items()))})
        store.header.write(store.path / "zarr.json")


def update_record(store: TokenStore, video_id: str, **changes: Any) -> None:
    """Note something that decoding found out about a video."""
    record = store.header.videos[video_id]
    if record.model_copy(update=changes) != record:
        with _video_records(store) as records:
            records[video_id] = records[video_id].model_copy(update=changes)


def clear_mended_faults(store: TokenStore) -> None:
    """Clear the `faulty` mark of each video that was bad or skipped, and is now whole."""
    if not any(record.faulty for record in store.header.videos.values()):
        return
    request = store.work.request
    with _video_records(store) as records:
        lacking = {clip.video_id for clip in store.pending(request)} | request.skipped_videos
        for video, record in records.items():
            if not record.has_stand_ins and video not in lacking:
                records[video] = record.model_copy(update={"faulty": False})


def judge_sources(
    store: TokenStore,
    records: Mapping[str, VideoRecord],
    source_files: Mapping[str, SourceFile],
    redo: Collection[str] = (),
) -> dict[str, Standing]:
    """The standing of the clips of each video whose source file differs from its record.

    The clips of two files are never mixed. The old file's clips may be replaced if the user asks
    for that, or if the old file was marked as faulty. Otherwise the new file is refused.
    """
    changed = {
        video: source_file
        for video, source_file in source_files.items()
        if video not in records or _source_edition(records[video]) != source_file.edition
    }
    with_clips = {clip.video_id for clip in store.stored_clips()} if changed else set()
    standings = {}
    for video, source_file in changed.items():
        record = records.get(video)
        renewable = not record or record.faulty or video in redo or video not in with_clips
        made_from = _source_edition(record) if record else None
        if record and not record.origin and not renewable:
            # Clips from before sources were recorded are taken to come from the first source that
            # is seen.
            made_from = source_file.edition
        verdict = judge({video: made_from}, {video: source_file.edition}, renewable)
        standings[video] = verdict.standing
    return standings


def record_sources(
    store: TokenStore, source_files: Mapping[str, SourceFile], redo: Collection[str]
) -> list[str]:
    """Record what each video's clips will be cut from, and return the videos that are refused."""
    with _video_records(store) as records:
        standings = judge_sources(store, records, source_files, redo)
        _remove_videos(store, {v for v, own in standings.items() if own is Standing.OUTDATED})
        for video, standing in standings.items():
            source_file = source_files[video]
            if standing is Standing.CURRENT:
                records[video] = records[video].model_copy(update={"origin": source_file})
            elif standing is Standing.OUTDATED:
                records[video] = VideoRecord(edition=source_file.edition, origin=source_file)
    return [video for video, standing in standings.items() if standing is Standing.REFUSED]


def follow_editions(derived: TokenStore, source: TokenStore) -> None:
    """Remove a derived store's clips of the videos that have been redone in its source."""
    with _video_records(derived) as records:
        theirs = source.header.videos
        outdated = {
            video
            for video, record in records.items()
            if video in theirs
            and not judge({video: record.edition}, {video: theirs[video].edition}, True).is_current
        }
        _remove_videos(derived, outdated)
        records |= theirs


def _remove_videos(store: TokenStore, videos: Collection[str]) -> None:
    everything = store.stored_clips() + store.stored_clips(SET_ASIDE) if videos else []
    remove_clips(store, [clip for clip in everything if clip.video_id in videos])


def _source_edition(record: VideoRecord) -> str | None:
    return record.origin.edition if record.origin else None


def remove_clips(store: TokenStore, clips: Collection[ClipId]) -> None:
    """Delete clips, with any damaged copies of them."""
    for clip in clips:
        store.chunk_path(clip).unlink(missing_ok=True)
        store.set_aside_path(clip).unlink(missing_ok=True)


def retire_clips(store: TokenStore, clips: Collection[ClipId]) -> None:
    """Delete clips that are intact but may be wrong. What was made from them becomes stale."""
    with _video_records(store) as records:
        for video in {clip.video_id for clip in clips}:
            edition = lineage.digest(records[video].edition, "retired")
            records[video] = records[video].model_copy(update={"edition": edition, "faulty": True})
    remove_clips(store, clips)
