"""From the scores of each epoch and replica to the challenge file. No torch."""
