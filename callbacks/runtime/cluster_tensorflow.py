"""A cluster whose sums go through a `MultiWorkerMirroredStrategy`."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

import numpy as np
import tensorflow as tf

from ..core.cluster import Cluster
from ..core.errors import WorkerLostError

_SHORTEST_VECTOR = 64
_LOST = (tf.errors.UnavailableError, tf.errors.DeadlineExceededError, tf.errors.AbortedError)


class StrategyCluster(Cluster):
    reduces_logs = True

    def __init__(self, strategy: Any) -> None:
        super().__init__(strategy.extended._id_in_cluster, strategy.extended._num_workers)
        self._strategy = strategy
        self._function = tf.function(self._reduce, autograph=False)
        self._by_length: dict[int, Any] = {}

    @contextlib.contextmanager
    def guarding(self) -> Iterator[None]:
        try:
            yield
        except tf.errors.OpError as error:
            if not isinstance(error, _LOST) and "Collective ops is aborted" not in error.message:
                raise
            seconds = self._strategy.extended._communication_options.timeout_seconds
            stuck = f"has not answered for {seconds:g} s" if seconds else "does not answer"
            raise WorkerLostError(
                f"Worker {self.rank} cannot go on: another worker has died, or {stuck}. "
                "The run can be resumed from its last checkpoint."
            ) from error

    def _sum(self, vector: Any) -> Any:
        # A collective has one shape for good, and each new one takes memory that is never freed.
        length = max(_SHORTEST_VECTOR, 1 << (len(vector) - 1).bit_length())
        padded = np.zeros(length)
        padded[: len(vector)] = vector
        if length not in self._by_length:
            spec = tf.TensorSpec([length], tf.float64)
            self._by_length[length] = self._function.get_concrete_function(spec)
        return self._by_length[length](tf.constant(padded)).numpy()[: len(vector)]

    def _reduce(self, vector: Any) -> Any:
        per_worker = len(self._strategy.extended.worker_devices)

        def on_one_device(replica: Any) -> Any:
            is_first = replica.replica_id_in_sync_group % per_worker == 0
            return vector if is_first else tf.zeros_like(vector)

        values = self._strategy.experimental_distribute_values_from_function(on_one_device)
        return self._strategy.reduce("SUM", values, axis=None)
