"""Callbacks for validating checkpoints: each one's epoch, and the results against a target."""
