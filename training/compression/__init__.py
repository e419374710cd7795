"""Training a model for int8, and pruning it as it trains."""
