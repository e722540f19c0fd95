"""A rendered kitchen, and the whole pipeline run on it."""
