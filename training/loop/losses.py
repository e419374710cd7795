"""Making each output's loss, and each replica's, count for its number of samples."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from ...callbacks.backends import device
from ...callbacks.compat.metrics import output_losses
from ...callbacks.compat.patches import Patches
from ..compat.private_names import mask_of


def weight_by_samples(model: keras.Model, patches: Patches, samples: Callable[[], Any]) -> None:
    """Weight each output's mean loss by the number of samples in the batch.

    Keras weights them by the static batch size, which is mostly unknown.

    A short last batch, or a replica's empty share of one, then counts as much as a whole batch.
    """

    def weighted(update: Callable[..., Any]) -> Callable[..., Any]:
        return lambda value, sample_weight=None: update(value, sample_weight=samples())

    for mean in output_losses(model):
        patches.set(mean, "update_state", weighted(mean.update_state))


def rows_in(batch: Any) -> tf.Tensor:
    return tf.shape(next(leaf for leaf in keras.tree.flatten(batch) if leaf is not None))[0]


class ReplicaLosses:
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
            mask = mask_of(y_pred)
            loss = compute_loss(x, y, y_pred, *more, **named)
            if mask is not None:  # Then it is a mean over what the mask leaves, not over samples.
                own = tf.stack([tf.reduce_sum(tf.cast(mask, tf.float32)), rows])
                shares = own / tf.distribute.get_replica_context().all_reduce("SUM", own)
                loss *= tf.cast(tf.math.divide_no_nan(shares[0], shares[1]), loss.dtype)
            return tf.where(rows > 0, loss, tf.zeros_like(loss))  # A mean of nothing is NaN.

        return device.plain_python(mended)
