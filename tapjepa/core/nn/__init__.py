"""The torch code that the backbone and the probes share."""
