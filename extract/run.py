"""The extraction run: check, then decode, encode and store every clip that is missing."""

from dataclasses import replace
from pathlib import Path

from tapjepa.core.data.edits import describe_edits
from tapjepa.core.data.windows import ClipId
from tapjepa.core.errors import TapJepaError, VideoError, first_few
from tapjepa.core.store import lineage
from tapjepa.core.store.editing import (
    clear_mended_faults,
    open_for_writing,
    record_sources,
    remove_clips,
    retire_clips,
)
from tapjepa.core.store.request import Request
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import lock_file
from tapjepa.core.system.console import say
from tapjepa.core.system.files import remove_abandoned
from tapjepa.core.system.job_messages import job_messages
from tapjepa.core.system.locks import locked
from tapjepa.core.system.processes import Rank
from tapjepa.extract.clips_to_store import fill_store
from tapjepa.extract.options import Options
from tapjepa.extract.plan import Plan, encoder_width
from tapjepa.extract.row_checks import check_rows
from tapjepa.extract.shares import share, share_of_each_video
from tapjepa.extract.survey import Survey, survey, with_video_ends
from tapjepa.extract.video.sources.identity import is_hashed_whole
from tapjepa.extract.video.sources.source import find_sources

# The lazy imports need torch, which takes seconds. A refusal of the settings does not wait for it.
lazy from tapjepa.core.nn.devices import choose_device
lazy from tapjepa.extract.backbone.model import Backbone
lazy from tapjepa.extract.backbone.precision import describe_arithmetic
lazy from tapjepa.extract.backbone.tokenizer import Tokenizer

METHOD = {"window": 1, "augmentation": 1}
"""Versions of the clip-making code. Raise one with any change to a draw's frames or pixels."""


def extract(root: Path, request: Request, data_roots: list[Path], options: Options) -> None:
    """Do all the work that can be done; then raise an error if any video was bad."""
    if unknown := options.redo - (request.annotations.video_ids - request.skipped_videos):
        raise TapJepaError(f"Cannot redo {first_few(sorted(unknown))}: it is skipped or unknown.")
    request = with_video_ends(root, request, data_roots, options)
    rank, failure = Rank.in_job(), None
    lock = lock_file(root, "extract-{}of{}-{}of{}".format(*options.shard, *rank))
    with job_messages("extract") as messages:
        try:
            with locked(lock, "extracting these clips"):
                store = _extract_share(root, request, data_roots, options)
        except VideoError as error:
            failure = error
        # torchrun kills every process when one fails, so a process with a bad video waits for the
        # rest.
        messages.wait_for_all("done")
    if failure:
        raise failure
    if options.present_only and rank.number == 0:
        say(_what_remains(TokenStore(store.work), request))


def _extract_share(
    root: Path, request: Request, data_roots: list[Path], options: Options
) -> TokenStore:
    """Extract this process's share of the clips."""
    settings, is_first = request.recipe.backbone, Rank.in_job().number == 0
    plan = Plan.of(root, request, encoder_width(settings))

    device = choose_device(options.device)
    say(f"Extracting on {describe_arithmetic(settings, device)}.")
    candidates = find_sources(data_roots, request.annotations.video_ids, request.annotations)
    if options.present_only:
        plan = replace(plan, pending=[clip for clip in plan.pending if candidates[clip.video_id]])
    if is_first and plan.store:
        edits = describe_edits(plan.store.work.annotations, request.annotations)
        if edits:
            say(f"The annotations have changed: {edits}.")
    if is_first and plan.pending:
        say(plan.summary())
    plan.require_room()

    mine = _my_clips(request, options)
    videos = {clip.video_id for clip in mine}
    needed = {clip.video_id for clip in set(plan.pending).intersection(mine)} | options.redo
    records = plan.store.header.videos if plan.store else {}
    surveyed = survey(
        {video: candidates[video] for video in sorted(videos)}, needed, records, options
    )
    late = check_rows(request, candidates, surveyed, records, options)
    if late.message:
        say(late.message)
    if needed & videos and not surveyed.choices:
        surveyed.require_no_failures()

    backbone = Backbone.open(settings, device, options.compiled)
    fingerprint = lineage.token_settings(request.recipe) | backbone.fingerprint() | METHOD
    fingerprint["derived_from"] = None
    store = open_for_writing(root, request, data_roots, plan.layout, fingerprint)
    remove_abandoned(store.path)
    _settle_sources(store, surveyed, mine, options)
    usable = [clip for clip in mine if clip.video_id in surveyed.choices]
    pending = {c.key for c in store.pending(request) if late.spare(c, request.recipe.window)}
    tokenizer = Tokenizer(backbone, store.layout, request.recipe.window)
    fill_store(
        store, tokenizer, [clip for clip in usable if clip.key in pending], surveyed, options
    )
    clear_mended_faults(store)
    late.require_none()
    surveyed.require_no_failures()
    return store


def _my_clips(request: Request, options: Options) -> list[ClipId]:
    """This process's share of its job's shard, including the clips that are stored already."""
    everything = replace(request, skipped_videos=frozenset()).clips({})
    divide = share_of_each_video if options.present_only else share
    mine = divide(share(everything, options.shard), Rank.in_job())
    return [clip for clip in mine if clip.video_id not in request.skipped_videos]


def _settle_sources(
    store: TokenStore, surveyed: Survey, mine: list[ClipId], options: Options
) -> None:
    """Record the sources, drop those that the store refuses, and clear what is to be redone."""
    for video in record_sources(store, surveyed.source_files, options.redo):
        surveyed.refuse(video)
    if not (redone := options.redo & surveyed.choices.keys()):
        return
    # Stored clips that no row or view asks for are in no process's share, so every process clears
    # them.
    others = {clip.key for clip in store.work.request.clips({})} - {clip.key for clip in mine}
    old = [c for c in store.stored_clips() if c.video_id in redone and c.key not in others]
    # A large source is identified by samples, and a repair may lie between them. Clips that predate
    # the record of their source may have been cut from another file.
    unproved = {
        video
        for video, source_file in surveyed.source_files.items()
        if store.header.videos[video].edition != source_file.edition
        or not is_hashed_whole(surveyed.choices[video].source.path)
    }
    retire_clips(store, [clip for clip in old if clip.video_id in unproved])
    remove_clips(store, old)


def _what_remains(store: TokenStore, request: Request) -> str:
    videos = request.annotations.video_ids - request.skipped_videos
    if remaining := sorted({clip.video_id for clip in store.pending(request)}):
        return (
            f"{len(remaining):,} of {len(videos):,} videos remain: {first_few(remaining)}. The "
            "others are done, and may be deleted. `tapjepa status --json` lists both."
        )
    return f"0 of {len(videos):,} videos remain. All are done, and may be deleted."
