"""What a whole job costs, counted from its recipe and annotations."""

from dataclasses import dataclass
from typing import Self

from tapjepa.core.recipe import Recipe
from tapjepa.core.store.runs import HOLDOUT, TEST, Part, describe_run
from tapjepa.core.store.work import Work
from tapjepa.extract.backbone.batches import batch_clips
from tapjepa.extract.backbone.cost import clip_flops, extraction_bytes
from tapjepa.extract.plan import Plan, backbone_architecture
from tapjepa.probe.cost import ProbeShape
from tapjepa.probe.memory import Budget

HALF_BYTES = 2
SAVED_STATE_BYTES = 12
"""For each parameter: itself, and Adam's two moments."""


@dataclass(frozen=True)
class JobCost:
    """The extraction that is left, and one run. Clips are one replica's, over all epochs."""

    recipe: Recipe
    shape: ProbeShape
    """Of the attentive probe, also where the recipe names another."""
    extraction_flops: float
    extraction_bytes: int
    trained_clips: int
    scored_clips: int

    @classmethod
    def of(cls, plan: Plan) -> Self:
        """It needs no GPU or video, and no weights if they are released ones."""
        recipe, clip = plan.request.recipe, plan.request.recipe.clip
        run = describe_run(
            Work(plan.root, plan.root, plan.request, []), None, plan.root, recipe, []
        )
        passes = dict.fromkeys([HOLDOUT, TEST], recipe.train.epochs)
        passes |= {Part("holdout", view): len(run.fused_epochs) for view in recipe.extra_gaps}
        if recipe.scan:
            passes |= {Part(part.rows, recipe.scan): 1 for part in (HOLDOUT, TEST)}
        architecture = backbone_architecture(recipe.backbone)
        attentive = recipe.updated(
            {"probe.module": "", "probe.heads": 1} if recipe.probe.module else {}
        )
        return cls(
            recipe,
            ProbeShape(attentive, plan.layout, run.classes),
            len(plan.pending) * clip_flops(architecture, clip.frames, clip.resolution),
            extraction_bytes(
                architecture, clip.frames, clip.resolution, batch_clips(plan.layout, "cuda")
            ),
            recipe.train.epochs * sum(map(len, run.training_rows.values())),
            sum(count * len(run.rows_of(part)) for part, count in passes.items()),
        )

    @property
    def training_flops(self) -> float:
        """Of all the replicas, with their scoring."""
        shape = self.shape
        training = self.trained_clips * shape.training_flops
        scoring = self.scored_clips * shape.forward_flops(len(shape.seen))
        return self.recipe.probe.replicas * (training + scoring)

    @property
    def budget(self) -> Budget:
        """The GPU memory of training."""
        return Budget(self.shape, self.shape.parameters, self.recipe.train.batch_clips)

    @property
    def state_bytes(self) -> int:
        """What a run keeps on disk only in order to resume."""
        return self.recipe.probe.replicas * self.shape.parameters * SAVED_STATE_BYTES

    @property
    def run_bytes(self) -> int:
        """A run's scores, probes and state."""
        kept = len(self.recipe.fusion.epochs(self.recipe.train.epochs))
        numbers = self.scored_clips * sum(self.shape.classes.sizes) + kept * self.shape.parameters
        return self.recipe.probe.replicas * numbers * HALF_BYTES + self.state_bytes
