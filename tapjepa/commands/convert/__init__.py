"""`tapjepa convert` and `convert-rulstm`: other label files as our csv files."""
