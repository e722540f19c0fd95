"""Checking every stored clip's checksum and legality."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from enum import Enum
from functools import partial
from pathlib import Path

import numpy as np

from tapjepa.core.data.windows import SECOND_NS, ClipId, Window
from tapjepa.core.store.tokens import CHECKSUM_BYTES, TokenStore
from tapjepa.core.system.console import progress
from tapjepa.core.system.files import checksum

CLIPS_A_JOB = 64


class Finding(Enum):
    """What is the matter with a clip."""

    NOTHING = "is whole"
    DAMAGED = "is damaged"
    ILLEGAL = "does not show the window that the recipe asks for"
    STAND_INS = "has stand-in frames"
    METADATA = "has a right checksum, but not the size or the times that the metadata gives"


def examine(
    store: TokenStore, clips: Sequence[ClipId], set_aside: bool = False
) -> dict[Finding, list[ClipId]]:
    """These clips, sorted by what reading each one finds."""
    jobs = [clips[start : start + CLIPS_A_JOB] for start in range(0, len(clips), CLIPS_A_JOB)]
    found = defaultdict(list)
    with (
        ThreadPoolExecutor(store.reading_threads()) as threads,
        progress("Verifying", len(clips), "clip") as bar,
    ):
        for job, findings in zip(
            jobs, threads.map(partial(_findings, store, set_aside), jobs), strict=True
        ):
            for clip, finding in zip(job, findings, strict=True):
                found[finding].append(clip)
            bar.update(len(job))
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
