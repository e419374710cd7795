"""Validation on all the workers. The chief leads, and each worker evaluates its share."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import keras
import numpy as np

from ...callbacks.harness_api import Cluster, StopHandler, WorkerLostError, all_metrics, error_for
from ..data.batches import Shard, evaluation_batches
from ..data.splits import SampleSet, Splits
from ..evaluation.evaluator import Evaluator
from ..evaluation.held_out import HeldOut
from ..evaluation.weights import Weights

Result = TypeVar("Result")

_SECONDS_FOR_A_FILE_TO_APPEAR = 60  # A network file system caches what a folder holds.


class SharedEvaluator(Evaluator):
    """An evaluator whose work is split among the workers.

    Each worker evaluates every `size`-th sample. Their metrics' variables are then summed.

    The model is this worker's own, outside any strategy, so no batch needs padding.

    Attributes:
        validation: This worker's share, with the fingerprint and the sample count of the whole.
    """

    def __init__(self, model: keras.Model, cluster: Cluster, data: Splits, batch_size: int) -> None:
        self._cluster = cluster
        self._batch_size = batch_size
        self.data = data
        self._test: HeldOut | None = None
        self._path: Path | None = None
        self._signal = 0
        self.validation = self._share_of(data.validation)
        own = int(self.validation.fingerprint, 16).to_bytes(8, "little")
        total = sum(int(byte) << 8 * place for place, byte in enumerate(cluster.sum(list(own))))
        self.validation.fingerprint = f"{total % 2**64:016x}"
        super().__init__(model, self.validation)

    @property
    def test(self) -> HeldOut:
        assert self.data.test is not None
        self._test = self._test or self._share_of(self.data.test)
        return self._test

    def led_by_chief(self, work: Callable[[], Result]) -> Result:
        """Run a function on the chief, whose evaluations the others join. All get its result."""
        cluster = self._cluster

        def work_and_dismiss() -> Result:
            try:
                result = work()
            except BaseException as error:
                if not isinstance(error, WorkerLostError):
                    cluster.broadcast(None)
                raise
            cluster.broadcast(None)
            return result

        while not cluster.is_chief and (order := cluster.broadcast()):
            self._load_as_told(Path(order["path"]))
            self._evaluate_together(self.test if order["test"] else self.validation)
        return cluster.from_chief(work_and_dismiss)

    @contextlib.contextmanager
    def agreeing_on_signals(self) -> Iterator[None]:
        """Act on any worker's signal after an evaluation, and not in the middle of a sum."""
        handler = StopHandler(lambda number: setattr(self, "_signal", number))
        with handler if self._cluster.size > 1 else contextlib.nullcontext():
            yield

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self._path = weights.path

    def evaluate(self, data: HeldOut) -> dict[str, Any]:
        if self._cluster.size == 1:
            return super().evaluate(data)
        self._cluster.broadcast({"path": str(self._path), "test": data is not self.validation})
        metrics, number = self._evaluate_together(data)
        if number:
            raise error_for(number)
        return metrics

    def _evaluate_together(self, data: HeldOut) -> tuple[dict[str, Any], int]:
        super().evaluate(data) if data.steps else self.model.reset_metrics()
        variables = {id(v): v for each in all_metrics(self.model) for v in each.variables}.values()
        parts = [np.ravel(part) for part in (self._cluster.in_own_place(self._signal), *variables)]
        total = self._cluster.sum(np.concatenate(parts))
        signals, *sums = np.split(total, np.cumsum([len(part) for part in parts])[:-1])
        for variable, values in zip(variables, sums, strict=True):
            variable.assign(values.reshape(variable.shape))
        results = self.model.get_metrics_result()
        return {name: float(results[name]) for name in self.metrics}, int(signals.max())

    def _load_as_told(self, path: Path) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_A_FILE_TO_APPEAR
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        self.load(self.loader.read(path))

    def _share_of(self, samples: SampleSet) -> HeldOut:
        shard = Shard(self._cluster.rank, self._cluster.size)
        if shard.number < len(samples):
            share = HeldOut(evaluation_batches(samples, self._batch_size, shard, self.data.feed))
        else:  # It has none, and needs one only to trace its step.
            share = HeldOut(evaluation_batches(samples.take(np.arange(1)), 1, feed=self.data.feed))
            share.steps, share.fingerprint = 0, "0"
        share.samples = len(samples)
        return share
