"""A cluster whose sums go through a `MultiWorkerMirroredStrategy`."""

from __future__ import annotations

import threading
import time
from concurrent import futures
from typing import Any, Callable

import numpy as np
import tensorflow as tf

from ..core.cluster import Cluster, Result
from ..core.errors import WorkerLostError

_SHORTEST_VECTOR = 64
_SECONDS_BETWEEN_LOOKS = 0.5
_LOST = (tf.errors.UnavailableError, tf.errors.DeadlineExceededError, tf.errors.AbortedError)


class StrategyCluster(Cluster):
    reduces_logs = True

    def __init__(self, strategy: Any) -> None:
        super().__init__(strategy.extended._id_in_cluster, strategy.extended._num_workers)
        self.timeout_seconds: float | None = getattr(strategy, "timeout_seconds", None)
        self._strategy = strategy
        self._function = tf.function(self._reduce, autograph=False)
        self._by_length: dict[int, Any] = {}

    def wait_for(self, call: Callable[[], Result], progress: Callable[[], Any] = int) -> Result:
        try:
            return call() if self.timeout_seconds is None else self._watch(call, progress)
        except tf.errors.OpError as error:
            is_aborted = isinstance(error, _LOST) or "Collective ops is aborted" in error.message
            if not is_aborted or isinstance(error, tf.errors.InvalidArgumentError):
                raise
            raise self._lost("has died, or cannot be reached") from error

    def _watch(self, call: Callable[[], Result], progress: Callable[[], Any]) -> Result:
        """A thread that waits inside TensorFlow cannot be woken, so another one makes the call."""
        outcome: futures.Future[Result] = futures.Future()

        def run() -> None:
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="fitrig-collective", daemon=True).start()
        seen, seen_at = None, time.monotonic()
        while not futures.wait([outcome], _SECONDS_BETWEEN_LOOKS).done:
            present = progress()
            if present != seen:
                seen, seen_at = present, time.monotonic()
            elif time.monotonic() - seen_at > (self.timeout_seconds or 0):
                raise self._lost(f"has not answered for {self.timeout_seconds:g} s")
        return outcome.result()

    def _lost(self, fate: str) -> WorkerLostError:
        return WorkerLostError(
            f"Worker {self.rank} cannot go on: another worker {fate}. "
            "The run can be resumed from its last checkpoint."
        )

    def _sum(self, vector: Any) -> Any:
        # A collective has one shape for good, and each new one takes memory that is never freed.
        length = max(_SHORTEST_VECTOR, 1 << (len(vector) - 1).bit_length())
        padded = np.zeros(length)
        padded[: len(vector)] = vector
        if length not in self._by_length:
            spec = tf.TensorSpec([length], tf.float64)
            self._by_length[length] = self._function.get_concrete_function(spec)
        function, argument = self._by_length[length], tf.constant(padded)
        return self.wait_for(lambda: function(argument)).numpy()[: len(vector)]

    def _reduce(self, vector: Any) -> Any:
        per_worker = len(self._strategy.extended.worker_devices)

        def on_one_device(replica: Any) -> Any:
            is_first = replica.replica_id_in_sync_group % per_worker == 0
            return vector if is_first else tf.zeros_like(vector)

        values = self._strategy.experimental_distribute_values_from_function(on_one_device)
        return self._strategy.reduce("SUM", values, axis=None)
