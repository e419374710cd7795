"""Changing a model that is already built."""
