"""Validating checkpoints, and testing the best one."""
