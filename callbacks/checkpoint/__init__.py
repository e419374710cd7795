"""Checkpoints: when to save one, and what its file holds."""
