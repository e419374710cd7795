"""Reading the SDK's `IPUOutfeedQueue`, whose two modes give different shapes."""

from __future__ import annotations

from typing import Any

import numpy as np


def keeps_all(queue: Any) -> bool:
    """Return whether it is an `IPUOutfeedQueue` in the mode ALL."""
    return _mode(queue) == "ALL"


def keeps_last(queue: Any) -> bool:
    """Return whether it is an `IPUOutfeedQueue` in the mode LAST."""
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
