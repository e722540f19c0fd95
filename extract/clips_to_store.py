"""Decoding clips in worker processes, running the backbone on them, and storing their tokens."""

from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from functools import partial

from tapjepa.core.data.windows import ClipId
from tapjepa.core.errors import first_few
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.editing import (
    update_record,
)
from tapjepa.core.store.tokens import TokenStore
from tapjepa.core.system.console import progress, say
from tapjepa.core.system.processes import Rank
from tapjepa.extract.options import Options
from tapjepa.extract.shares import passes
from tapjepa.extract.survey import Survey
from tapjepa.extract.video.clips import Clip, Cutter, NoFrame
from tapjepa.extract.video.workers import Failure, Task, run_tasks
lazy from tapjepa.extract.backbone.tokenizer import Tokenizer

WRITERS = 4
QUEUED_WRITES = 4 * WRITERS


def fill_store(
    store: TokenStore,
    tokenizer: Tokenizer,
    clips: list[ClipId],
    surveyed: Survey,
    options: Options,
) -> None:
    """Decode, encode and store these clips. Videos that fail are added to the survey."""
    if not clips:
        say(f"Nothing to do: this process has no clip to add to {store.path}.")
        return
    recipe, backbone = store.work.recipe, tokenizer.backbone
    stand_ins: Counter[str] = Counter()
    written = overflows = 0
    writes: deque[Future[None]] = deque()
    with (
        closing(decode_clips(recipe, clips, surveyed, options)) as decoded,
        ThreadPoolExecutor(WRITERS) as writers,
        progress("Extracting", len(clips), "clip", show=Rank.on_machine().number == 0) as bar,
    ):
        for clip, data, overflowed in tokenizer.records(_noting_faults(decoded, store, surveyed)):
            writes.append(writers.submit(store.write, clip.key, data))
            if len(writes) > QUEUED_WRITES:
                writes.popleft().result()
            if clip.stand_in_frames:
                stand_ins[clip.key.video_id] += 1
            written, overflows = written + 1, overflows + overflowed
            bar.update()
        for write in writes:
            write.result()
    say(f"Extracted {written:,} clips into {store.path}.")
    if overflows:
        say(f"{overflows:,} clips overflowed in fp16 and were redone in {backbone.redo_precision}.")
    if stand_ins:
        counts = first_few(f"{video} ({count} clips)" for video, count in sorted(stand_ins.items()))
        say(f"Earlier frames stand in for undecodable ones in {counts}.")


def _noting_faults(
    results: Iterable[Clip[ClipId] | NoFrame[ClipId] | Failure], store: TokenStore, surveyed: Survey
) -> Iterator[Clip[ClipId]]:
    """Pass on the clips among the results, and note every fault in its video's record."""
    for result in results:
        if isinstance(result, Failure):
            surveyed.fail(result)
            update_record(store, result.video_id, faulty=True)
        elif isinstance(result, NoFrame):
            update_record(store, result.key.video_id, first_frame_ns=result.first_frame_ns)
        else:
            if result.stand_in_frames:
                update_record(store, result.key.video_id, faulty=True, has_stand_ins=True)
            yield result


def decode_clips(
    recipe: Recipe, clips: list[ClipId], surveyed: Survey, options: Options
) -> Generator[Clip[ClipId] | NoFrame[ClipId] | Failure]:
    """The pixels of these clips in any order, and the failures of their videos."""
    cutter = Cutter(recipe.window, recipe.clip.resolution, recipe.cache.flip, options.use_decord)
    tasks = []
    for part in passes(clips, options.worker_count):
        source = surveyed.choices[part[0].video_id].source
        tasks.append(Task(source.video_id, partial(cutter.cut, source, part)))
    yield from run_tasks(tasks, options.worker_count, options.timeout_seconds)
