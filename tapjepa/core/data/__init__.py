"""Annotations, labels, and the instants that a clip shows."""
