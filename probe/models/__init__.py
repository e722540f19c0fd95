"""The probes: their kinds, their shapes and memory, and how they are built and run."""
