"""Data sources, their splits and their batches."""
