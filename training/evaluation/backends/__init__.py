"""Each back end's way to keep batches, and to run many test steps in one call.

The three modules have the same names:

| Name | Job |
|---|---|
| `assign(variable, array)` | Gives a variable an array that fits it, and that nobody will change |
| `kept(batch)` | Returns a batch to keep. A reader may fill the same arrays again |
| `endless(batches)` | Returns an iterator that gives kept batches again and again |
| `arrays_of(batch)` | Yields this worker's parts of a batch, each as a list of NumPy arrays |
| `TestFunction(model)` | Takes the place of `model.test_function`. Its input is (iterator, steps) |
| `forward(model, then)` | Gives a function that calls the model, and returns `then()` |
"""

import importlib
from typing import Any

from ....callbacks.compat.version import BACKEND

backend: Any = importlib.import_module(f".{BACKEND}", __name__)
