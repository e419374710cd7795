"""Python runs this as it starts, in each process that a test starts. conftest.py imports it too."""

import gc

# Imports and tracing make so many objects that the usual threshold costs a third of the time.
gc.set_threshold(100_000)
