"""Decoding a video from its start as a player would: its length, clock, damage and picture."""
