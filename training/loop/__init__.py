"""The training loop, which can end an execution at any step."""
