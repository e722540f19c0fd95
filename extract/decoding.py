"""Decoding the clips of many videos in worker processes."""

from collections.abc import Generator
from functools import partial

from tapjepa.core.data.windows import ClipId
from tapjepa.core.recipe import Recipe
from tapjepa.extract.options import Options
from tapjepa.extract.orders import Cutter
from tapjepa.extract.shares import passes
from tapjepa.extract.survey import Survey
from tapjepa.extract.video.clips import Clip, NoFrame
from tapjepa.extract.video.workers import Failure, Task, run_tasks


def decode_clips(
    recipe: Recipe, clips: list[ClipId], found: Survey, options: Options
) -> Generator[Clip[ClipId] | NoFrame[ClipId] | Failure, None, None]:
    """The pixels of these clips in any order, and the failures of their videos."""
    cutter = Cutter(recipe.window, recipe.clip.resolution, recipe.cache.flip, options.use_decord)
    tasks = []
    for part in passes(clips, options.worker_count):
        source = found.choices[part[0].video_id].source
        tasks.append(Task(source.video_id, partial(cutter.cut, source, part)))
    yield from run_tasks(tasks, options.worker_count, options.timeout_seconds)
