"""The tokens of every arm for a sample of actions, narrowed to a few principal components.

An arm is a recipe. Arms with the same resolution and products share one pass of the backbone.
"""

import math
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from itertools import chain
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from tapjepa.core.data.annotations import Actions
from tapjepa.core.data.windows import EVALUATION, ClipId, clip_ids
from tapjepa.core.errors import TapJepaError
from tapjepa.core.nn.codec import decode, encode
from tapjepa.core.recipe import Recipe
from tapjepa.core.store.layout import Layout
from tapjepa.core.system.console import format_bytes, progress, say
from tapjepa.extract.backbone.model import Backbone, Tokens
from tapjepa.extract.backbone.precision import describe_arithmetic
from tapjepa.extract.clips_to_store import decode_clips
from tapjepa.extract.options import Options
from tapjepa.extract.plan import Room, encoder_width
from tapjepa.extract.survey import Survey
from tapjepa.extract.video.clips import Clip
from tapjepa.extract.video.workers import Failure
from tapjepa.probe.models.simple import Whitening

COMPONENTS = 96
BASIS_CLIPS, BASIS_BYTES = 64, 3_000_000_000
"""The components are fitted on this many clips, or on as many as fit in this memory."""

Narrowed = NDArray[np.float16]
"""[action, token, component], in a temporary file that has no name."""


def narrowed_tokens(
    arms: Sequence[Recipe], actions: Actions, surveyed: Survey, options: Options
) -> tuple[list[Narrowed], list[int]]:
    """Each arm's tokens as a store would give them back; and the rows that have a clip."""
    width = encoder_width(arms[0].backbone)
    files = _temporary_files([Layout.of(arm, width) for arm in arms], len(actions))
    passes = defaultdict(list)
    for arm, file in zip(arms, files, strict=True):
        passes[arm.clip.resolution, arm.backbone.products].append((arm, file))
    for together in passes.values():
        rows = _fill(together, actions, surveyed, options)
    return files, rows


def _temporary_files(layouts: list[Layout], actions: int) -> list[Narrowed]:
    shapes = [(actions, layout.tokens, min(layout.width, COMPONENTS)) for layout in layouts]
    needed = sum(int(np.prod(shape)) for shape in shapes) * np.dtype(np.float16).itemsize
    folder = Path(tempfile.gettempdir())
    if needed > (free := Room.at(folder).bytes):
        raise TapJepaError(
            f"The pilot needs {format_bytes(needed)} of temporary files, and {folder} has "
            f"{format_bytes(free)} free. Give fewer --actions, or set TMPDIR to a larger disk."
        )
    files: list[Narrowed] = []
    for shape in shapes:
        with tempfile.TemporaryFile() as file:
            files.append(np.memmap(file, np.float16, "w+", shape=shape))
    return files


def _fill(
    arms: list[tuple[Recipe, Narrowed]], actions: Actions, surveyed: Survey, options: Options
) -> list[int]:
    """Fill some arms' files in one pass of the backbone, and return the rows that have a clip."""
    widest = arms[0][0].updated(
        {
            "backbone.depth": max(arm.backbone.depth for arm, _ in arms),
            "backbone.predictor": any(arm.backbone.predictor for arm, _ in arms),
        }
    )
    backbone = Backbone.open(widest.backbone, options.device, options.compiled)
    encoder, pixels = backbone.architecture.encoder, widest.clip.resolution
    say(f"A pass at {pixels} px, on {describe_arithmetic(widest.backbone, backbone.device)}.")
    depths = [arm.backbone.blocks(encoder.depth) for arm, _ in arms]
    layouts = [Layout.of(arm, encoder.width) for arm, _ in arms]

    def encoded(clips: list[ClipId]) -> Iterator[tuple[int, Tokens]]:
        with closing(decode_clips(widest, clips, surveyed, options)) as results:
            for result in results:
                if isinstance(result, Failure):
                    surveyed.fail(result)
                    surveyed.require_no_failures()
                elif isinstance(result, Clip):
                    frames, clip = torch.from_numpy(result.pixels), widest.clip
                    tokens = backbone.at_depths(frames, clip.gap, clip.fps, set(depths))
                    yield result.key.row, tokens
                    bar.update()

    clips = clip_ids(EVALUATION, actions, range(len(actions)))
    clip_bytes = 4 * layouts[0].unpooled_tokens * encoder.width * (len(set(depths)) + 1)
    basis_clips = max(1, min(BASIS_CLIPS, BASIS_BYTES // clip_bytes))
    step = math.ceil(len(clips) / basis_clips)
    rows = []
    with progress("Encoding", len(clips), "clip") as bar:
        first = sorted(encoded(clips[::step]), key=lambda pair: pair[0])
        if not first:
            raise TapJepaError("The sampled actions start before their videos show anything.")
        bases = {n: Whitening(encoder.width, min(encoder.width, COMPONENTS)) for n in set(depths)}
        for depth, basis in bases.items():
            basis.to(backbone.device).fit(torch.cat([t.observed[depth][0] for _, t in first]))
        rest = [clip for clip in clips if clip.row % step]
        for row, tokens in chain(first, encoded(rest)):
            rows.append(row)
            for (_, file), depth, layout in zip(arms, depths, layouts, strict=True):
                own = tokens.joined(depth)[:, : layout.unpooled_tokens]
                file[row] = bases[depth](decode(encode(own, layout), layout)[0]).half().cpu()
    return sorted(rows)
