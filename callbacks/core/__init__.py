"""Progress, periods, windows, targets and the run directory. Nothing here imports Keras."""
