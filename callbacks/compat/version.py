"""Which Keras and which back end are in use, and small differences between Keras 2.6 and 3."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import keras as _installed

IS_KERAS_2: bool = _installed.__version__.startswith("2.")

keras: Any
if IS_KERAS_2:
    # The bare `keras` 2.6 package lacks parts of the API.
    import tensorflow as _tf

    keras = _tf.keras
    BACKEND: str = "tensorflow"
else:
    keras = _installed
    BACKEND = keras.backend.backend()

KERAS_VERSION: str = _installed.__version__
# Whether `fit` wraps a model in PyTorch's DDP where there are several processes.
WRAPS_IN_DDP = hasattr(keras.Model, "_initialize_ddp")
WEIGHTS_SUFFIX = ".h5" if IS_KERAS_2 else ".weights.h5"


def steps_per_execution(model: Any) -> int:
    """Return the most steps that one of the model's executions runs."""
    if IS_KERAS_2:
        variable = getattr(model, "_steps_per_execution", None)
        return int(variable.numpy()) if isinstance(variable, _tf.Variable) else 1
    steps = getattr(model, "steps_per_execution", 1)
    return steps if isinstance(steps, int) else 1


@contextlib.contextmanager
def whole_executions(model: Any, steps: int) -> Iterator[None]:
    """Undo, for a moment, Keras 2.6's lowering of `steps_per_execution` for a short execution."""
    lowered = steps_per_execution(model)
    if not IS_KERAS_2 or lowered == steps:
        yield
        return
    model._steps_per_execution.assign(steps)
    try:
        yield
    finally:
        model._steps_per_execution.assign(lowered)


def is_building() -> bool:
    """Return whether Keras is calling layers on made-up data, to learn their shapes."""
    if IS_KERAS_2:
        return str(getattr(_tf.compat.v1.get_default_graph(), "name", "")).endswith("scratch_graph")
    from keras.src.backend.common.symbolic_scope import in_symbolic_scope

    return bool(in_symbolic_scope())
