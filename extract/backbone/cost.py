"""What extraction costs, from a backbone's sizes alone. Nothing here imports torch."""

from tapjepa.core.store.layout import PATCH_PIXELS, SLICE_FRAMES, Layout
from tapjepa.extract.backbone.architecture import Architecture, Stack
from tapjepa.extract.backbone.catalogue import (
    ENCODER_SIZES,
    PREDICTOR_HEADS,
    PREDICTOR_WIDTH,
    released,
)

PATCH_VALUES = 3 * SLICE_FRAMES * PATCH_PIXELS**2
TEACHER_WIDTH = 1664
"""The distilled models predict ViT-G's tokens."""
ALLOCATOR_MARGIN, CONTEXT_BYTES = 1.1, 500_000_000
"""Allowances for the gaps between tensors, and for CUDA's own kernels and workspaces."""
BATCH_TOKENS = {"cuda": 32768, "cpu": 1280}
MAX_BATCH_CLIPS = 16


def released_architecture(checkpoint: str) -> Architecture | None:
    """The sizes of a released name or a `facebook/vjepa2-*` id; None for any other checkpoint."""
    if (release := released(checkpoint)) is None:
        return None
    width, size = release.width, ENCODER_SIZES[release.width]
    joins_taps = release.kind == "2.1"
    return Architecture(
        encoder=Stack(width, release.hidden, size.depth, size.heads),
        predictor=Stack(
            PREDICTOR_WIDTH, 4 * PREDICTOR_WIDTH, 24 if joins_taps else 12, PREDICTOR_HEADS
        ),
        version_2_1=release.kind != "2",
        joins_taps=joins_taps,
        mask_tokens=10 if release.kind == "2" else 8,
        projection_width={"2": width, "2.1": 4 * width, "distilled": TEACHER_WIDTH}[release.kind],
    )


def batch_clips(layout: Layout, device_type: str) -> int:
    """How many clips go into a batch: enough to keep the device busy.

    The number depends on nothing that could differ when an extraction is resumed.
    """
    return min(MAX_BATCH_CLIPS, max(1, BATCH_TOKENS[device_type] // layout.unpooled_tokens))


def clip_flops(architecture: Architecture, layout: Layout, blocks: int) -> float:
    """The FLOPs of one clip's matrix products, counting two for each multiplication.

    The encoder's tokens are taken after `blocks` blocks. With a predictor, the later blocks run
    too.
    """
    encoder, predictor = architecture.encoder, architecture.predictor
    observed, predicted = layout.observed_tokens, layout.predicted_tokens
    blocks_run = encoder.depth if predicted else blocks
    multiplications = observed * PATCH_VALUES * encoder.width
    multiplications += blocks_run * _block_multiplications(encoder, observed, observed)
    if predicted:
        both = observed + predicted
        multiplications += (
            observed * _predictor_input_weights(architecture)
            + (predictor.depth - 1) * _block_multiplications(predictor, both, both)
            + _block_multiplications(predictor, both, predicted)
            + predicted * predictor.width * encoder.width
        )
    return 2.0 * multiplications


def extraction_bytes(
    architecture: Architecture, layout: Layout, blocks: int, batch_clips: int
) -> int:
    """The GPU memory that extraction in fp16 needs, with room to redo an overflow in fp32."""
    encoder, predictor = architecture.encoder, architecture.predictor
    embeddings = PATCH_VALUES * encoder.width
    weights = blocks * _block_weights(encoder)
    if layout.predictor:
        embeddings += _predictor_input_weights(architecture)
        weights = (
            encoder.depth * _block_weights(encoder)
            + predictor.depth * _block_weights(predictor)
            + predictor.width * architecture.projection_width
        )
    tokens = layout.unpooled_tokens
    batch = batch_clips * tokens * _token_bytes(architecture, product_bytes=2)
    redo_weights = embeddings + _block_weights(encoder)
    redo = 4 * redo_weights + tokens * _token_bytes(architecture, product_bytes=4)
    return int(ALLOCATOR_MARGIN * (2 * (embeddings + weights) + max(batch, redo))) + CONTEXT_BYTES


def _predictor_input_weights(architecture: Architecture) -> int:
    """The weights through which each observed token enters the predictor."""
    width = architecture.encoder.width
    joining = 4 * width**2 if architecture.joins_taps else 0
    return joining + width * architecture.predictor.width


def _block_weights(stack: Stack) -> int:
    return stack.width * (4 * stack.width + 2 * stack.hidden)


def _block_multiplications(stack: Stack, tokens: int, queries: int) -> int:
    qkv = 3 * stack.width**2
    attention = 2 * tokens * stack.width
    return tokens * qkv + queries * (attention + _block_weights(stack) - qkv)


def _token_bytes(architecture: Architecture, product_bytes: int) -> int:
    """The memory that each token takes at the peak of an uncompiled pass."""
    width, hidden = architecture.encoder.width, architecture.encoder.hidden
    stream = 4 * width
    pixels, taps = 4 * PATCH_VALUES, 3 * stream if architecture.joins_taps else 0
    # The block's input, its norm and qkv; then q and k in fp32, turned, and cast back.
    attention = 2 * stream + 3 * product_bytes * width + 4 * stream + 2 * product_bytes * width
    # The block's input, attention's update, their sum and its norm; then GELU's input and output.
    mlp = 3 * stream + product_bytes * (width + 2 * hidden)
    # The last tap, the four taps concatenated, their copy in the product's precision, and the
    # product.
    joining = 5 * stream + 5 * product_bytes * width if architecture.joins_taps else 0
    return pixels + taps + max(attention, mlp, joining)
