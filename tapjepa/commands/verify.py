"""Checking a work folder, and mending what can be mended without the backbone or a GPU."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from functools import partial
from pathlib import Path

import numpy as np

from tapjepa.core.data.windows import SECOND_NS, ClipId, Window
from tapjepa.core.errors import DamageError, StoreError, first_few
from tapjepa.core.store.documents import Document
from tapjepa.core.store.editing import renew_metadata, retire_clips
from tapjepa.core.store.header import StoreHeader
from tapjepa.core.store.index import INDEX_FILE, Index
from tapjepa.core.store.old_formats import FORMER_ANNOTATIONS
from tapjepa.core.store.replicas import EpochEntry, Ledger, Outcome, ReplicaFolder, StepEntry
from tapjepa.core.store.run_rows import ROWS_FILE, RowsDocument
from tapjepa.core.store.runs import Run, RunDocument, fold_folders
from tapjepa.core.store.tokens import CHECKSUM_BYTES, SET_ASIDE, TokenStore, has_store
from tapjepa.core.store.work import (
    STORE_NAME,
    AnnotationsDocument,
    LinkDocument,
    Work,
    WorkDocument,
    lock_file,
)
from tapjepa.core.system.console import progress, say
from tapjepa.core.system.files import checksum, is_writable, remove_abandoned
from tapjepa.core.system.locks import locked

CLIPS_A_BATCH = 64
MOST_NAMED = 20


class Finding(Enum):
    """What is the matter with a clip."""

    NOTHING = "is whole"
    DAMAGED = "is damaged"
    ILLEGAL = "does not show the window that the recipe asks for"
    STAND_INS = "has stand-in frames"
    METADATA = "has a right checksum, but not the size or the times that the metadata gives"


def verify(root: Path, redo_stand_ins: bool = False) -> None:
    """Check the store and every run, mend what can be mended, and raise an error for the rest.

    A borrowed store is only read.
    """
    _restore_documents(root)
    work, problems = Work.open(root), []
    try:
        _verify_store(TokenStore(work), redo_stand_ins)
    except StoreError as error:
        problems.append(str(error))
    for name in work.run_names():
        whole = work.root / "runs" / name
        for folder in fold_folders(whole) or [whole]:
            problems += [found for found in _run_problems(work, folder) if found not in problems]
    if problems:
        raise StoreError(first_few(problems, "\n", MOST_NAMED))
    if names := work.run_names():
        say(f"No file of the {len(names)} runs is damaged.")


def _restore_documents(root: Path) -> None:
    documents: list[tuple[type[Document], Path]] = [
        (LinkDocument, root / "link.json"),
        (WorkDocument, root / "work.json"),
        (AnnotationsDocument, root / "annotations.json"),
        (AnnotationsDocument, root / FORMER_ANNOTATIONS),
    ]
    if has_store(root / STORE_NAME):
        documents.append((StoreHeader, root / STORE_NAME / "zarr.json"))
        documents.append((Index, root / STORE_NAME / INDEX_FILE))
    for folder in [*root.glob("runs/*/"), *root.glob("runs/*/fold*/")]:
        documents += [(RunDocument, folder / "run.json"), (RowsDocument, folder / ROWS_FILE)]
    for folder in [*root.glob("runs/*/replica*/"), *root.glob("runs/*/fold*/replica*/")]:
        documents += [(Ledger, folder / "files.json"), (Outcome, folder / "outcome.json")]
    for kind, path in documents:
        if is_writable(path.parent if path.parent.exists() else root) and kind.restore(path):
            say(f"The metadata in {path} was damaged or missing, and is restored from its spare.")


def _verify_store(store: TokenStore, redo_stand_ins: bool) -> None:
    """Check every clip. Damaged clips are set aside, so the next extraction redoes just those."""
    work, clips = store.work, store.stored_clips()
    found = _examine(store, clips)
    if disagreeing := found[Finding.METADATA]:
        raise DamageError(
            f"{len(disagreeing):,} clips have right checksums, but not the size or the times that "
            f"{store.path / 'zarr.json'} and its index give: {first_few(disagreeing)}. So "
            "that metadata is damaged, or they were copied from another store. No clip was moved."
        )
    faults = [Finding.DAMAGED, Finding.ILLEGAL]
    if redo_stand_ins:
        faults.append(Finding.STAND_INS)
    bad = {clip: fault for fault in faults for clip in found[fault]}
    for clip, fault in list(bad.items())[:MOST_NAMED]:
        say(f"{clip} {fault.value}.")
    if not work.borrows_tokens and is_writable(work.root) and is_writable(store.path):
        remove_abandoned(store.path)
        for path in renew_metadata(work.root):
            say(f"{path} was not as zarr would write it, and is written anew.")
        _bring_back_whole_clips(store)
        retire_clips(store, [clip for clip, fault in bad.items() if fault is not Finding.DAMAGED])
        for clip in found[Finding.DAMAGED]:
            store.chunk_path(clip).replace(store.set_aside_path(clip))
    store.require_complete({*store.pending(work.request), *bad})
    say(f"All {len(clips):,} clips are whole and legal.")
    if patched := len(found[Finding.STAND_INS]):
        say(f"{patched:,} have stand-in frames. With a better copy, use --redo-stand-ins.")


def _bring_back_whole_clips(store: TokenStore) -> None:
    """Restore set-aside clips that now read well, as after a disk failed for a while."""
    aside = store.lacking(store.stored_clips(SET_ASIDE))
    if whole := _examine(store, aside, set_aside=True)[Finding.NOTHING]:
        for clip in whole:
            store.set_aside_path(clip).replace(store.chunk_path(clip))
        say(f"{len(whole):,} clips that had been set aside are whole, and are back.")


def _examine(
    store: TokenStore, clips: Sequence[ClipId], set_aside: bool = False
) -> dict[Finding, list[ClipId]]:
    """Read these clips, and group them by what is the matter with each."""
    batches = [
        clips[start : start + CLIPS_A_BATCH] for start in range(0, len(clips), CLIPS_A_BATCH)
    ]
    found = defaultdict(list)
    with (
        ThreadPoolExecutor(store.reading_threads()) as threads,
        progress("Verifying", len(clips), "clip") as bar,
    ):
        examined = threads.map(partial(_findings, store, set_aside), batches)
        for batch, findings in zip(batches, examined, strict=True):
            for clip, finding in zip(batch, findings, strict=True):
                found[finding].append(clip)
            bar.update(len(batch))
    return found


def _findings(store: TokenStore, set_aside: bool, clips: Sequence[ClipId]) -> list[Finding]:
    row, window, findings = store.layout.buffer(1)[0], store.work.recipe.window, []
    record = store.layout.record(row)
    for clip in clips:
        path = store.set_aside_path(clip) if set_aside else store.chunk_path(clip)
        if not store.read_chunk(path, row):
            findings.append(Finding.METADATA if _has_right_checksum(path) else Finding.DAMAGED)
        elif store.layout.start_in(row, clip.action_id, clip.view) is None:
            findings.append(Finding.DAMAGED)
        else:
            findings.append(_judge_times(record, clip, window))
    return findings


def _has_right_checksum(path: Path) -> bool:
    try:
        content = path.read_bytes()
    except OSError:
        return False
    payload, stored = content[:-CHECKSUM_BYTES], content[-CHECKSUM_BYTES:]
    return bool(payload) and checksum(payload) == int.from_bytes(stored, "little")


def _judge_times(record: np.void, clip: ClipId, window: Window) -> Finding:
    gap_ns, times = window.gap_before(clip.action_id, clip.view), record["frame_times"]
    expected = (clip.start_ns / SECOND_NS, gap_ns / SECOND_NS)
    if (record["start_seconds"], record["gap_seconds"]) != expected:
        return Finding.METADATA
    cutoff = (clip.start_ns - gap_ns) / SECOND_NS
    if not ((times[:-1] <= times[1:]).all() and 0 <= times[0] <= times[-1] <= cutoff):
        return Finding.ILLEGAL
    return Finding.STAND_INS if record["stand_in_frames"] else Finding.NOTHING


def _run_problems(work: Work, folder: Path) -> Iterator[str]:
    try:
        run = Run.open(work, folder)
        if RowsDocument.was_written(run.folder / ROWS_FILE):
            RowsDocument.read(run.folder / ROWS_FILE)
        _forget_lost_scores(run)
        faults = [fault for replica in run.replicas for fault in _replica_faults(replica)]
    except DamageError as error:
        yield str(error)
    except StoreError as error:
        # A stale run is whole, and is current again once its labels or clips are back.
        say(str(error))
    else:
        yield from faults
        if not faults and is_writable(run.folder):
            with locked(lock_file(work.root, "runs")):
                Run.open(work, run.folder).save()


def _forget_lost_scores(run: Run) -> None:
    """Drop damaged scores of unfused epochs from the ledger.

    Those scores cannot be made again, and no default setting needs them.
    """
    for replica in run.replicas:
        if replica.status() == "unfinished" or not is_writable(replica.path):
            continue
        early = tuple(f"epoch{epoch}." for epoch in range(1, run.fused_epochs.start))
        for name in [name for name in replica.ledger.checksums if name.startswith(early)]:
            if name.endswith(".npy") and not replica.is_intact(name):
                del replica.ledger.checksums[name]
                replica.commit()
                say(f"{replica.path / name} is lost. Its epoch is not fused, and now cannot be.")


def _replica_faults(replica: ReplicaFolder) -> Iterator[str]:
    checks: list[Callable[[], object]] = [replica.outcome]
    checks += [lambda: replica.log(StepEntry), lambda: replica.log(EpochEntry)]
    if replica.state_path.exists():
        checks.append(replica.require_intact_state)
    for check in checks:
        try:
            check()
        except DamageError as error:
            yield str(error)
    for name in replica.ledger.checksums:
        if not replica.is_intact(name):
            yield replica.damage_to(name)
