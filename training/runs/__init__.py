"""Finding, comparing, asking and pruning runs. Nothing here imports a framework."""
