"""Progress, periods, rows, targets, settings and errors. No Keras, and no files."""
