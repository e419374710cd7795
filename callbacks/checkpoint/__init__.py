"""The checkpoint format: writing a checkpoint, choosing one, and restoring it."""
