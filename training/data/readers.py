"""From the indices of a batch to its inputs and labels, inside a tf.data pipeline."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from ...callbacks.core.errors import BadInputError
from ...callbacks.core.process import available_cores
from .feed import Feed
from .signature import TOKEN_IDS
from .splits import Samples, SampleSet
from .stores import bad_samples
from .tokens import Tokens

_MOST_THREADS_FOR_ARRAYS = 8


class Reader:
    """Reads a batch's inputs and labels. Inputs are as they are stored, so images are still bytes.

    Attributes:
        parallel_calls: How many batches to read at a time; None for one.
    """

    def __init__(self, samples: SampleSet, feed: Feed, batch_size: int) -> None:
        self.parallel_calls: int | None = None
        self._first = samples.first
        self._shape: tuple[int | None, ...] = self._first.shape
        self._read: Callable[[NDArray[Any]], NDArray[Any]] | None = None
        with tf.device("CPU"):
            self._y = tf.constant(samples.y)
            if isinstance(samples, Samples):
                self._x = tf.constant(samples.x)
                self.parallel_calls = min(available_cores(), _MOST_THREADS_FOR_ARRAYS)
                return
            if isinstance(samples, Tokens):
                self._x = tf.range(len(samples))
                self._read, self._shape = samples.inputs, TOKEN_IDS
                return
            self._x = tf.constant(samples.positions)
        threads = feed.threads or available_cores()
        if feed.engine == "dali":
            from .dali import DaliReader

            self._read = DaliReader(samples.store, batch_size, threads, feed.device)
        else:
            self._read, self.parallel_calls = samples.store.read_batch, threads

    def __call__(self, indices: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        x = tf.gather(self._x, indices)
        if self._read is not None:
            x = tf.numpy_function(self._read_or_note, [x], tf.as_dtype(self._first.dtype))
            x.set_shape([None, *self._shape])
        return x, tf.gather(self._y, indices)

    def _read_or_note(self, positions: NDArray[Any]) -> NDArray[Any]:
        assert self._read is not None
        if not len(positions):  # A replica's share of a short batch.
            return np.empty((0, *self._first.shape), self._first.dtype)
        try:
            return self._read(positions)
        except BadInputError as error:
            bad_samples.append(error)
            raise
