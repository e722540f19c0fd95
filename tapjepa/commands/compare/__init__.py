"""`tapjepa compare`: runs side by side, in every format."""
