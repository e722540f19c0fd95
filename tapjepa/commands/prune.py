"""Deleting the clips that no row wants and no run needs."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tapjepa.core.data.windows import ClipId, ClipKey
from tapjepa.core.errors import DamageError, StoreError, first_few
from tapjepa.core.store.editing import remove_clips
from tapjepa.core.store.runs import HOLDOUT, Part, Run, open_folds
from tapjepa.core.store.tokens import SET_ASIDE, TokenStore
from tapjepa.core.store.work import Work, lock_file
from tapjepa.core.system.console import format_bytes, say
from tapjepa.core.system.locks import locked
from tapjepa.extract.plan import clip_bytes
from tapjepa.probe.training.schedule import epoch_views


class _Surplus(NamedTuple):
    """The clips that may go, and what is to be said of the runs."""

    store: TokenStore
    clips: list[ClipId]
    notes: list[str]


def prune(root: Path, confirm: Callable[[str], bool]) -> None:
    """Say what would be deleted, and delete it if `confirm` agrees."""
    store, offered, notes = _surplus(root)
    for note in notes:
        say(note)
    if not offered:
        say("There is no clip to prune.")
        return
    videos = first_few(sorted({clip.video_id for clip in offered}))
    views = first_few(sorted({clip.view.name for clip in offered}))
    size = format_bytes(len(offered) * clip_bytes(store.layout))
    say(
        f"Pruning deletes {len(offered):,} clips ({size}) of {videos}, in the views {views}. Work "
        "folders that borrow this store cannot be seen from here, and their runs may need them."
    )
    if not confirm("Delete them?"):
        say("Nothing was deleted.")
        return
    # An extraction or a run may have begun while the question was open.
    with locked(lock_file(root, "runs")), locked(lock_file(root, "store")):
        store, clips, _ = _surplus(root)
        agreed = set(offered).intersection(clips)
        remove_clips(store, agreed)
    say(f"Deleted {len(agreed):,} clips.")


def _surplus(root: Path) -> _Surplus:
    work = Work.open(root)
    store = TokenStore(work)
    # A video is skipped only for now.
    wanted = {clip.key for clip in replace(work.request, skipped_videos=frozenset()).clips({})}
    stored = dict.fromkeys(store.stored_clips() + store.stored_clips(SET_ASIDE))
    unwanted = [clip for clip in stored if clip.key not in wanted]
    keys, spared, notes = {clip.key for clip in unwanted}, set(), []
    for name in work.run_names() if unwanted else ():
        try:
            folds = open_folds(work, work.root / "runs" / name)
            needed = keys & set().union(*(_needed_by(run, store) for run in folds))
        except DamageError:
            raise
        except StoreError:
            notes.append(f"Run {name} is stale, so no clip is kept for it.")
            continue
        if needed:
            notes.append(f"Run {name} still needs {len(needed):,} clips that no row wants.")
            spared |= needed
    return _Surplus(store, [clip for clip in unwanted if clip.key not in spared], notes)


def _needed_by(run: Run, store: TokenStore) -> set[ClipKey]:
    """The clips that a run needs.

    A run may score again at any time. It needs its training clips only until it is finished.
    """
    gaps = run.recipe.extra_gaps if HOLDOUT in run.parts else []
    parts = [*run.parts, *(Part(HOLDOUT.rows, view) for view in gaps)]
    clips = [clip for part in parts for clip in run.clips_of(part, store)]
    if run.replicas_that_are("unfinished"):
        for view in set(epoch_views(run.recipe, run.recipe.train.epoch_count)):
            clips += run.training_clips(view, store)
        clips += run.grid_clips(store)
    return {clip.key for clip in clips}
