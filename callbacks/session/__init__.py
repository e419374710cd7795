"""One call to `fit` or `evaluate`: its hooks, and its place in the data."""
