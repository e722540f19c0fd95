"""Checking a work folder, and mending what can be mended without the backbone or a GPU."""

from collections.abc import Callable, Iterator
from pathlib import Path

from tapjepa.commands.verify_clips import Finding, examine
from tapjepa.core.errors import DamageError, StoreError, first_few
from tapjepa.core.store.documents import Document
from tapjepa.core.store.editing import renew_metadata, retire_clips
from tapjepa.core.store.header import StoreHeader
from tapjepa.core.store.index import INDEX_FILE, Index
from tapjepa.core.store.old_formats import FORMER_ANNOTATIONS
from tapjepa.core.store.replicas import EpochEntry, Ledger, Outcome, ReplicaFolder, StepEntry
from tapjepa.core.store.run_rows import ROWS_FILE, RowsDocument
from tapjepa.core.store.runs import Run, RunDocument, fold_folders
from tapjepa.core.store.tokens import SET_ASIDE, TokenStore, has_store
from tapjepa.core.store.work import (
    STORE_NAME,
    AnnotationsDocument,
    LinkDocument,
    Work,
    WorkDocument,
    lock_file,
)
from tapjepa.core.system.console import say
from tapjepa.core.system.files import is_writable, remove_abandoned
from tapjepa.core.system.locks import locked

MOST_NAMED = 20


def verify(root: Path, redo_stand_ins: bool = False) -> None:
    """Raise an error that names whatever is still wrong. A borrowed store is only read."""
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
    """Damaged clips are set aside, so that the next extraction redoes just those."""
    work, clips = store.work, store.stored_clips()
    found = examine(store, clips)
    if disagreeing := found[Finding.METADATA]:
        raise DamageError(
            f"{len(disagreeing):,} clips have right checksums, but not the size or the times that "
            f"{store.path / 'zarr.json'} and its index give: {first_few(disagreeing)}. So "
            "that metadata is damaged, or they were copied from another store. No clip was moved."
        )
    faults = [Finding.DAMAGED, Finding.ILLEGAL] + [Finding.STAND_INS] * redo_stand_ins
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
    """A disk that failed for a while may have got good clips set aside."""
    aside = store.lacking(store.stored_clips(SET_ASIDE))
    if whole := examine(store, aside, set_aside=True)[Finding.NOTHING]:
        for clip in whole:
            store.set_aside_path(clip).replace(store.chunk_path(clip))
        say(f"{len(whole):,} clips that had been set aside are whole, and are back.")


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
    """Scores of an epoch that is not fused cannot be made again, and no default needs them."""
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
