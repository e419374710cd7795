"""Validating the checkpoints of a run, and testing the best one."""
