"""How many clips go through the backbone together."""

from tapjepa.core.store.layout import Layout

BATCH_TOKENS = {"cuda": 32768, "cpu": 1280}
MAX_BATCH_CLIPS = 16


def batch_clips(layout: Layout, device_type: str) -> int:
    """Enough tokens to fill the device. It depends on nothing that could differ on resuming."""
    return min(MAX_BATCH_CLIPS, max(1, BATCH_TOKENS[device_type] // layout.unpooled_tokens))
