"""Finding each video's file, and checking it against the file that a store has recorded."""
