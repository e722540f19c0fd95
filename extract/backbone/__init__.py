"""The frozen V-JEPA encoder and predictor, and their checkpoints."""
