"""A model as a folder of files: writing one from runs or from Meta's probes, and opening it."""
