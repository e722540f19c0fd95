"""Finding each video's file, and checking that it is the one that a store knows."""
