"""The extraction run: check, then decode, encode and store every clip that is missing."""

import os
from collections import Counter, deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import Any

from tapjepa.core.data.windows import View
from tapjepa.core.errors import VideoError, first_few
from tapjepa.core.store.layout import Layout
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.store.work import Work, clip_settings
from tapjepa.core.system.console import progress, say
from tapjepa.core.system.files import remove_abandoned
from tapjepa.core.system.locks import locked
from tapjepa.core.system.processes import DECODE_TIMEOUT_SECONDS, Rank, cores, memory_bytes
from tapjepa.extract.orders import Clip, cut_clips
from tapjepa.extract.plan import Plan, encoder_width
from tapjepa.extract.shares import passes, share
from tapjepa.extract.survey import Survey, report, require_no_failures, survey
from tapjepa.extract.video.workers import Failure, Task, run_tasks

WORKER_BYTES = 2_000_000_000
WRITERS = 4
METHOD = {"window": 1, "augmentation": 1}
"""Raise one of these with any change to the code that would give a draw other frames or pixels."""


@dataclass(frozen=True)
class Options:
    """How to extract. None of it changes which frames a clip shows."""

    device: str = "auto"
    workers: int | None = None
    compiled: bool | None = None
    use_decord: bool = True
    timeout_seconds: float = DECODE_TIMEOUT_SECONDS
    shard: Rank = Rank()  # noqa: RUF009

    @property
    def worker_count(self) -> int:
        return self.workers or max(1, min(cores() - 1, memory_bytes() // WORKER_BYTES - 1, 32))


def extract(work: Work, options: Options) -> None:
    """Do all the work that can be done; then raise an error if any video was bad."""
    rank, shard = Rank.in_job(), options.shard
    lock = work.lock_file("extract-{}of{}-{}of{}".format(*shard, *rank))
    width = encoder_width(work.recipe.backbone)
    with _leaving_together(), locked(lock, "extracting these clips"):
        plan = Plan.of(work, width)
        if rank.number == 0 and plan.pending:
            say(plan.summary())
        plan.require_room()
        views = share(work, plan.pending, shard, rank)
        videos = {view.video_id for view in views}
        found = survey(work, videos, options.worker_count, options.timeout_seconds)
        if found.sources or not views:
            usable = [view for view in views if view.video_id in found.sources]
            _fill_store(work, plan.layout, usable, found, options)
        require_no_failures(found.failures)


def decode_clips(
    work: Work, views: list[View], found: Survey, options: Options
) -> Generator[Clip, None, None]:
    """The clips of these views, in any order. Videos that fail are added to the survey."""
    tasks = []
    for part in passes(views, options.worker_count):
        source = found.sources[part[0].video_id]
        cut = partial(cut_clips, source, part, work.recipe, options.use_decord)
        tasks.append(Task(source.video_id, cut))
    for result in run_tasks(tasks, options.worker_count, options.timeout_seconds):
        if isinstance(result, Failure):
            report(result, found.failures)
        else:
            yield result


def _fill_store(
    work: Work, layout: Layout, views: list[View], found: Survey, options: Options
) -> None:
    # torch takes seconds to import, and no refusal above should wait for that.
    from tapjepa.extract.backbone.model import Backbone
    from tapjepa.extract.backbone.tokenizer import tokenize

    backbone = Backbone.open(work.recipe.backbone, options.device, options.compiled)
    fingerprint: dict[str, Any] = clip_settings(work.recipe) | backbone.fingerprint() | METHOD
    store = TokenStore.create(work, layout, fingerprint | {"derived_from": None})
    remove_abandoned(store.path)
    if not views:
        say(f"Nothing to do: this process's clips are already in {store.path}.")
        return

    stand_ins: Counter[str] = Counter()
    written = redone = 0
    writes: deque[Future[None]] = deque()
    label = f"Extracting ({backbone.precision} on {backbone.device})"
    with (
        closing(decode_clips(work, views, found, options)) as clips,
        ThreadPoolExecutor(WRITERS) as writers,
        progress(label, len(views), "clip", show=Rank.on_machine().number == 0) as bar,
    ):
        for clip, data, redone_in_bf16 in tokenize(clips, backbone, layout):
            writes.append(writers.submit(store.write, clip.view, data))
            if len(writes) > 4 * WRITERS:
                writes.popleft().result()
            if clip.stand_in_frames:
                stand_ins[clip.view.video_id] += 1
            written, redone = written + 1, redone + redone_in_bf16
            bar.update()
        for write in writes:
            write.result()
    say(f"Extracted {written:,} clips into {store.path}.")
    if redone:
        say(f"{redone:,} clips overflowed in fp16 and were redone in bf16.")
    if stand_ins:
        counts = first_few(f"{video} ({count} clips)" for video, count in sorted(stand_ins.items()))
        say(f"Earlier frames stand in for undecodable ones in {counts}.")


@contextmanager
def _leaving_together() -> Iterator[None]:
    """torchrun kills every process when one fails, so one with a bad video waits for the rest."""
    if "TORCHELASTIC_RUN_ID" not in os.environ or Rank.in_job().total == 1:
        yield
        return
    from torch.distributed.rendezvous import rendezvous

    store, number, total = next(rendezvous("env://", timeout=timedelta(days=30)))
    prefix = f"extracted/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    failure = None
    try:
        yield
    except VideoError as error:
        failure = error
    store.set(f"{prefix}/{number}", "")
    store.wait([f"{prefix}/{other}" for other in range(total)])
    if failure:
        raise failure
