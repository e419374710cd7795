"""Searching hyperparameters from a sweep file in W&B's format, with no server."""
