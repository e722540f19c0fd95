"""From a token store to the scores of each epoch and replica."""
