"""Continuous anticipation: from the scan's outputs to probabilities, alerts and their figures."""
