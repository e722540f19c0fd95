"""Comparing kinds of token on a sample of actions, before any store is made."""
