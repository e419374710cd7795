"""Callbacks that turn evaluations of checkpoints into a sweep."""
