"""Checkpoints: their format, saving, resuming, scoring and retention."""
