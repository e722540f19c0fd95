"""What a whole job costs, counted from its recipe and annotations."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from tapjepa.core.data.windows import SECOND_NS, ClipId, Window
from tapjepa.core.recipe import Recipe
from tapjepa.core.sizing import sized
from tapjepa.core.store.new_run import describe_run
from tapjepa.core.store.runs import HOLDOUT, TEST, Part
from tapjepa.core.store.work import Work
from tapjepa.core.system.processes import ASSUMED_DECODING_SPEED, ASSUMED_DISK_GBPS, ASSUMED_TFLOPS
from tapjepa.extract.backbone.cost import batch_clips, clip_flops, extraction_bytes
from tapjepa.extract.plan import Plan, backbone_architecture, clip_bytes
from tapjepa.probe.models.gpu_memory import Budget
from tapjepa.probe.models.shape import ProbeShape
from tapjepa.probe.training.schedule import grid_clips_an_action

HALF_BYTES = 2
SAVED_STATE_BYTES = 12
"""For each parameter: itself, and Adam's two moments."""
CROP_AS_VIDEO_SECONDS = 0.018
"""Cropping a frame into a clip takes as long as decoding this much video."""


class Rates(NamedTuple):
    """How fast a machine with one GPU is taken to be."""

    cores: int
    memory_bytes: float
    tflops: float = ASSUMED_TFLOPS
    decoding_speed: float = ASSUMED_DECODING_SPEED
    """The seconds of video that one core decodes in a second."""
    disk_gbps: float = ASSUMED_DISK_GBPS


Stage = dict[str, float]
"""The seconds that each part of a stage would take alone. The parts run side by side."""


@dataclass(frozen=True)
class JobCost:
    """The cost of the extraction that is left, and of one run.

    The trained and scored clips are counted for one replica, over all epochs.
    """

    recipe: Recipe
    shape: ProbeShape
    """The shape of our own probe, which stands in if the recipe names a user's module."""
    extraction_flops: float
    extraction_bytes: int
    extracted_clips: int
    scan_clips: int
    """How many of the extracted clips are the scan's."""
    decoded_seconds: float
    """How much video the clips to extract cover."""
    trained_clips: int
    scored_clips: int
    distinct_clips: int
    """How many different clips the run reads."""

    @classmethod
    def of(cls, plan: Plan) -> Self:
        """Count a plan's cost, with no GPU or video. A released backbone needs no weights."""
        layout = plan.layout
        recipe = sized(plan.request.recipe, plan.request.annotations, layout.width)
        run = describe_run(
            Work(plan.root, plan.root, plan.request, []), None, plan.root, recipe, []
        )
        # Every fold costs about what the first does.
        runs = max(1, recipe.train.folds)
        passes = {HOLDOUT: recipe.train.epoch_count, TEST: len(recipe.test_epochs)}
        passes |= {Part("holdout", view): len(run.fused_epochs) for view in recipe.extra_gaps}
        if recipe.scan:
            passes |= {Part(part.rows, recipe.scan): 1 for part in (HOLDOUT, TEST)}
        scored = {part: len(run.table(part)) for part in passes}
        trained = sum(map(len, run.training_rows.values()))
        grid_ratio = grid_clips_an_action(recipe, trained, len(run.grid))
        views = min(recipe.cache.draws + recipe.cache.plain, recipe.train.epoch_count)

        architecture = backbone_architecture(recipe.backbone)
        blocks = recipe.backbone.blocks(architecture.encoder.depth)
        attentive = recipe.updated(
            {"probe.module": "", "probe.heads": 1} if recipe.probe.module else {}
        )
        return cls(
            recipe,
            ProbeShape(attentive, layout, run.classes),
            len(plan.pending) * clip_flops(architecture, layout, blocks),
            extraction_bytes(architecture, layout, blocks, batch_clips(layout, "cuda")),
            len(plan.pending),
            sum(clip.view.kind == "scan" for clip in plan.pending),
            _covered_seconds(plan.pending, recipe.window),
            trained_clips=runs * recipe.train.epoch_count * trained * (1 + grid_ratio),
            scored_clips=runs * sum(passes[part] * rows for part, rows in scored.items()),
            distinct_clips=views * trained + len(run.grid) + sum(scored.values()),
        )

    @property
    def training_flops(self) -> float:
        """The FLOPs of training all the replicas, and of their scoring."""
        shape = self.shape
        training = self.trained_clips * shape.training_flops
        scoring = self.scored_clips * shape.forward_flops(len(shape.seen))
        shared = self.trained_clips * shape.shared_flops(shape.kept_tokens)
        shared += self.scored_clips * shape.shared_flops(len(shape.seen))
        return self.recipe.probe.replicas * (training + scoring) + shared

    @property
    def read_bytes(self) -> int:
        """What training reads, if all the replicas train at once."""
        return (self.trained_clips + self.scored_clips) * clip_bytes(self.shape.stored)

    def extraction(self, rates: Rates) -> Stage:
        """The seconds of each part of extraction. One core feeds the backbone; the rest decode."""
        crops = self.extracted_clips * self.recipe.clip.frames
        video_seconds = self.decoded_seconds + crops * CROP_AS_VIDEO_SECONDS
        written = self.extracted_clips * clip_bytes(self.shape.stored)
        return {
            "the backbone": self.extraction_flops / (rates.tflops * 1e12),
            "decoding": video_seconds / (rates.decoding_speed * max(1, rates.cores - 1)),
            "writing": written / (rates.disk_gbps * 1e9),
        }

    def training(self, rates: Rates, turns: int = 1) -> Stage:
        """The seconds of each part of training.

        Clips that fit in half of the memory come from the disk only once.
        """
        distinct_bytes = self.distinct_clips * clip_bytes(self.shape.stored)
        fits = distinct_bytes <= rates.memory_bytes / 2
        from_disk = distinct_bytes if fits else turns * self.read_bytes
        return {
            "the probes": self.training_flops / (rates.tflops * 1e12),
            "reading": from_disk / (rates.disk_gbps * 1e9),
        }

    @property
    def budget(self) -> Budget:
        """The GPU memory of training."""
        return Budget(self.shape, self.shape.parameters, self.recipe.train.batch_size)

    @property
    def state_bytes(self) -> int:
        """What a run keeps on disk only in order to resume."""
        return self.recipe.probe.replicas * self.shape.parameters * SAVED_STATE_BYTES

    @property
    def kept_bytes(self) -> int:
        """The size of a finished run's scores and probes."""
        fused_epochs = self.recipe.fusion.epochs(self.recipe.train.epoch_count)
        kept = max(1, self.recipe.train.folds) * len(fused_epochs)
        numbers = self.scored_clips * sum(self.shape.classes.sizes) + kept * self.shape.parameters
        return self.recipe.probe.replicas * numbers * HALF_BYTES

    @property
    def run_bytes(self) -> int:
        """The room that a run needs."""
        return self.kept_bytes + self.state_bytes


def _covered_seconds(clips: list[ClipId], window: Window) -> float:
    """How much video some clips cover, counting overlaps once. All are taken at the usual gap."""
    starts = defaultdict(list)
    for clip in clips:
        starts[clip.video_id].append(clip.start_ns)
    added = (np.diff(sorted(some), prepend=0).clip(max=window.span_ns) for some in starts.values())
    return sum(int(ns.sum()) for ns in added) / SECOND_NS
