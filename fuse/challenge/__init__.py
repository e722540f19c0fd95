"""The challenge file: writing ours, and reading those of other tools."""
