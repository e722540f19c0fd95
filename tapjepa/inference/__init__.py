"""Putting a trained model to use: exporting it, and predicting on any video."""
