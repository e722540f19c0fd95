"""Predictions as pictures, and drawn on their video."""
