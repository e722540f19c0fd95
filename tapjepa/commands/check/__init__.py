"""`tapjepa check`: a job's problems and its cost, before it starts."""
