"""One run from a config: start or resume it, build its model and callbacks, train, finish."""
