"""Python runs this as it starts, in each process that a test starts. See tests/conftest.py."""

import gc

gc.set_threshold(100_000)
