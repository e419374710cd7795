"""The Poplar SDK's Keras, which puts a loop of its own in `fit`, and its `IPUOutfeedQueue`.

The SDK is recognised by its objects, so nothing of it is imported until it is in use.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ..core.errors import BadInputError
from .fit_call import FitCall
from .version import keras


def runs_on_ipu(model: Any) -> bool:
    """Return whether the model was made under an IPU strategy, which extends its class."""
    return isinstance(model, keras.Model) and hasattr(model, "_get_replication_factor")


def refuse_asynchronous_callbacks(model: Any) -> None:
    """Raise before training starts. The SDK would call the batch hooks on a thread of its own."""
    if getattr(model, "_asynchronous_callbacks", False) is True:
        raise BadInputError(
            "fitrig does not work with the IPU's asynchronous callbacks: their hooks run while the "
            "device is still training, so a checkpoint or a learning rate would not be that of its "
            "step. Call model.set_asynchronous_callbacks(False). To see every step, enqueue its "
            "values to an IPUOutfeedQueue and give that to OutFeedQueueCallback."
        )


def samples_per_step(model: Any, call: FitCall) -> float | None:
    """Return a step's samples over this process's replicas. The IPU has no short batches."""
    if not runs_on_ipu(model):
        return None
    batch_size = getattr(call.iterator, "batch_size", None)
    return float(batch_size * model._get_replication_factor()) if batch_size else None


def keeps_all(queue: Any) -> bool:
    """Return whether a queue is an `IPUOutfeedQueue` in the mode ALL."""
    return _mode(queue) == "ALL"


def keeps_last(queue: Any) -> bool:
    """Return whether a queue is an `IPUOutfeedQueue` in the mode LAST."""
    return _mode(queue) == "LAST"


def dequeue_last(queue: Any) -> Any:
    """Return a LAST queue's entry as an ALL queue would: behind an axis of steps, or `[]`."""
    import tensorflow as tf

    try:
        entry = queue.dequeue()
    except tf.errors.FailedPreconditionError:  # It has been traced, and has not yet run.
        return []
    return tf.nest.map_structure(lambda leaf: np.asarray(leaf)[np.newaxis], entry)


def _mode(queue: Any) -> str:
    return str(getattr(getattr(queue, "_outfeed_mode", None), "name", ""))
