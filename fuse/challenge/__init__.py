"""The challenge file: writing our own, and reading other tools'."""
