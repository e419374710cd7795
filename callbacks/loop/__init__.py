"""One call to `fit` or `evaluate`: measures each execution, and delivers it to the callbacks."""
