"""Fitting the few numbers of fusion on held-out videos."""
