"""Making each replica's loss count for its part of the whole batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from ...callbacks.runtime.devices import device
from ...callbacks.runtime.patches import Patches
from ..loop.output_losses import rows_in, weight_by_samples


class Losses:
    """A replica's loss is a mean over its samples, and is weighted by their number elsewhere.

    Attributes:
        is_by_keras: Whether the step that was traced has called `compute_loss`.
    """

    def __init__(self, model: keras.Model) -> None:
        self._model = model
        self._rows: dict[int, tf.Tensor] = {}
        self.is_by_keras = False

    def note(self, batch: Any) -> tf.Tensor:
        """Return the number of this replica's samples, at the start of its step."""
        count = vars(self._model).get("samples_in", rows_in)  # A step may know of filling.
        self._rows[device.replica()] = tf.cast(count(batch), tf.float32)
        return self._rows[device.replica()]

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        with Patches() as patches:
            patches.set(self._model, "compute_loss", self._mended(self._model.compute_loss))
            weight_by_samples(self._model, patches, lambda: self._rows[device.replica()])
            yield

    def _mended(self, compute_loss: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(compute_loss)
        def mended(
            x: Any = None, y: Any = None, y_pred: Any = None, *more: Any, **named: Any
        ) -> Any:
            self.is_by_keras, rows = True, self._rows[device.replica()]
            mask = getattr(y_pred, "_keras_mask", None)
            loss = compute_loss(x, y, y_pred, *more, **named)
            if mask is not None:  # Then it is a mean over what the mask leaves, not over samples.
                own = tf.stack([tf.reduce_sum(tf.cast(mask, tf.float32)), rows])
                shares = own / tf.distribute.get_replica_context().all_reduce("SUM", own)
                loss *= tf.cast(tf.math.divide_no_nan(shares[0], shares[1]), loss.dtype)
            return tf.where(rows > 0, loss, tf.zeros_like(loss))  # A mean of nothing is NaN.

        return device.plain_python(mended)
