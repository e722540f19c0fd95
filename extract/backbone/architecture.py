"""The sizes of a backbone, read from its weights."""

from dataclasses import dataclass
from typing import Self

from tapjepa.core.errors import TapJepaError
from tapjepa.extract.backbone.catalogue import (
    ENCODER_SIZES,
    PREDICTOR_HEADS,
    PREDICTOR_WIDTH,
    TAPS,
    Size,
)

# Planning uses these sizes, and should not wait for torch to be imported.
lazy from tapjepa.extract.backbone.checkpoints import Checkpoint


@dataclass(frozen=True)
class Stack:
    """The sizes of one network's blocks. `hidden` is the width inside the MLP."""

    width: int
    hidden: int
    depth: int
    heads: int


@dataclass(frozen=True)
class Architecture:
    """A backbone's sizes. A predictor that `joins_taps` reads four of the encoder's blocks."""

    encoder: Stack
    predictor: Stack
    version_2_1: bool
    joins_taps: bool
    mask_tokens: int
    projection_width: int

    @property
    def distilled(self) -> bool:
        """Whether the predictor was trained to predict a teacher's tokens, not its encoder's."""
        return self.version_2_1 and not self.joins_taps

    @classmethod
    def of(cls, checkpoint: Checkpoint, heads: int | None, predictor_heads: int | None) -> Self:
        """The sizes of a checkpoint's networks.

        The numbers of heads must be given if no config states them and the model is not a release.
        """
        version_2_1 = checkpoint.count("encoder.norms_block") > 0
        joins_taps = checkpoint.count("predictor.predictor_embed") > 0
        released = {PREDICTOR_WIDTH: Size(24 if joins_taps else 12, PREDICTOR_HEADS)}
        heads = heads or checkpoint.config.get("num_attention_heads")
        predictor_heads = predictor_heads or checkpoint.config.get("pred_num_attention_heads")
        depth = checkpoint.config.get("num_hidden_layers", 0)
        if version_2_1:
            found = checkpoint.count("encoder.blocks")
            depth = min((depth for depth in TAPS if depth >= found), default=0)
            if not depth:
                raise TapJepaError(f"{checkpoint.path} has {found} blocks, so no known taps.")
        return cls(
            _stack(checkpoint, "encoder.blocks", ENCODER_SIZES, depth, heads, "heads"),
            _stack(
                checkpoint,
                "predictor.predictor_blocks",
                released,
                checkpoint.config.get("pred_num_hidden_layers", 0),
                predictor_heads,
                "predictor_heads",
            ),
            version_2_1,
            joins_taps,
            checkpoint.count("predictor.mask_tokens"),
            checkpoint.shape("predictor.predictor_proj.weight")[0],
        )


def _stack(
    checkpoint: Checkpoint,
    blocks: str,
    released: dict[int, Size],
    least_depth: int,
    heads: int | None,
    setting: str,
) -> Stack:
    hidden, width = checkpoint.shape(f"{blocks}.0.mlp.fc1.weight")
    depth = max(checkpoint.count(blocks), least_depth)
    if size := released.get(width):
        heads = heads or size.heads
        # A released model that has lost its last blocks must not pass for a shallower one.
        if not least_depth and 2 * depth >= size.depth:
            depth = max(depth, size.depth)
    if not heads or width % (2 * heads):
        raise TapJepaError(
            f"Set backbone.{setting} to the number of attention heads of {checkpoint.path}. "
            f"The weights do not tell it; it must divide the width, {width}, into even parts."
        )
    return Stack(width, hidden, depth, heads)
