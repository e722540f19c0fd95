"""Checking every stored clip's checksum and legality."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

from tapjepa.core.data.windows import SECOND_NS, View, gap_ns, split_draws
from tapjepa.core.errors import StoreError
from tapjepa.core.store.tokens import TokenStore, pending_views
from tapjepa.core.store.work import Work
from tapjepa.core.system.console import progress, say
from tapjepa.core.system.files import remove_abandoned

CLIPS_A_JOB = 64
MOST_NAMED = 20
STAND_INS = "has stand-in frames"


def verify(work: Work, redo_stand_ins: bool = False) -> None:
    """Damaged clips are set aside, so that the next extraction redoes just those."""
    store = TokenStore(work)
    remove_abandoned(store.path)
    views = [
        view
        for split in work.annotations.splits
        for draw in split_draws(split, work.recipe.cache.draws)
        for view in store.stored_views(split, draw)
    ]
    jobs = [views[start : start + CLIPS_A_JOB] for start in range(0, len(views), CLIPS_A_JOB)]
    damaged, patched = [], 0
    with (
        ThreadPoolExecutor(store.reading_threads()) as threads,
        progress("Verifying", len(views), "clip") as bar,
    ):
        for job, faults in zip(jobs, threads.map(partial(_faults, store), jobs), strict=True):
            for view, fault in faults.items():
                if fault == STAND_INS and not redo_stand_ins:
                    patched += 1
                    continue
                store.mark_damaged(view)
                damaged.append(view)
                if len(damaged) <= MOST_NAMED:
                    say(f"{view} {fault}.")
            bar.update(len(job))
    store.require_complete({*pending_views(work), *damaged})
    say(f"All {len(views):,} clips are whole and legal.")
    if patched:
        say(f"{patched:,} have stand-in frames. With a better copy, use --redo-stand-ins.")


def _faults(store: TokenStore, views: list[View]) -> dict[View, str]:
    row, faults = store.layout.buffer(1)[0], {}
    record = store.layout.record(row)
    for view in views:
        try:
            store.read_into(view, row)
        except StoreError:
            faults[view] = "is damaged"
            continue
        if not _is_legal(record, view, store.work.recipe.cache.seed):
            faults[view] = "does not show the window that the recipe asks for"
        elif record["stand_in_frames"]:
            faults[view] = STAND_INS
    return faults


def _is_legal(record: np.void, view: View, seed: int) -> bool:
    gap, times = gap_ns(seed, view.narration_id, view.draw), record["frame_times"]
    return bool(
        record["start_seconds"] == view.start_ns / SECOND_NS
        and record["gap_seconds"] == gap / SECOND_NS
        and (times[:-1] <= times[1:]).all()
        and 0 <= times[0] <= times[-1] <= (view.start_ns - gap) / SECOND_NS
    )
