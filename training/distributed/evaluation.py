"""Validation on all the workers. The chief leads, and each worker evaluates its share."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import keras
import numpy as np

from ...callbacks.compat.metrics import all_metrics
from ...callbacks.compat.patches import Patches
from ...callbacks.core.cluster import Cluster
from ...callbacks.core.errors import WorkerLostError
from ...callbacks.core.signals import StopHandler, error_for
from ...callbacks.run.validator import Pause
from ..compat.evaluating import TestExecution
from ..data.batches import Shard, evaluation_batches
from ..data.splits import SampleSet, Splits
from ..evaluation.evaluator import Evaluator
from ..evaluation.held_out import HeldOut
from ..evaluation.weights import Weights

Result = TypeVar("Result")

_SECONDS_FOR_A_FILE_TO_APPEAR = 60  # A network file system caches what a folder holds.


class _CutShort(Exception):
    """A signal has ended an evaluation. The chief will have all the workers raise."""


class SharedEvaluator(Evaluator):
    """An evaluator whose work is split among the workers.

    Each worker evaluates every `size`-th sample. Their metrics' variables are then summed.

    The model is this worker's own, outside any strategy, so no batch needs padding.

    Attributes:
        validation: This worker's share, with the fingerprint and the sample count of the whole.
    """

    def __init__(self, model: keras.Model, cluster: Cluster, data: Splits, batch_size: int) -> None:
        self._workers = cluster
        self._batch_size = batch_size
        self.data = data
        self._test: HeldOut | None = None
        self._path: Path | None = None
        self._is_testing = False
        self._signal: Callable[[], int | None] = lambda: None
        self.validation = self._share_of(data.validation)
        self.validation.add_other_shares(cluster)
        super().__init__(model, self.validation)

    @property
    def test(self) -> HeldOut:
        assert self.data.test is not None
        self._test = self._test or self._share_of(self.data.test)
        return self._test

    def led_by_chief(self, work: Callable[[], Result]) -> Result:
        """Run a function on the chief, whose evaluations the others join. All get its result."""
        cluster = self._workers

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
            with contextlib.suppress(_CutShort):
                self.evaluate(self.test if order["test"] else self.validation)
        return cluster.from_chief(work_and_dismiss)

    def in_training(self, pause: Pause, work: Callable[[], Result]) -> Result:
        """Do as `led_by_chief`, while training's own handler is taking the signals."""
        with Patches() as patches:
            patches.set(self, "check_for_signal", pause.stop_if_signalled)
            patches.set(self, "_signal", pause.signal)
            return self.led_by_chief(work)

    @contextlib.contextmanager
    def agreeing_on_signals(self) -> Iterator[None]:
        """Act on any worker's signal after an execution, and not in the middle of a sum."""
        handler = StopHandler(lambda number: setattr(self, "_signal", lambda: number))
        with handler if self._workers.size > 1 else contextlib.nullcontext():
            yield

    def load(self, weights: Weights) -> None:
        super().load(weights)
        self._path = weights.path

    def evaluate(self, data: HeldOut, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
        self._is_testing = data is not self.validation
        return super().evaluate(data, callbacks)

    def _executions(self, data: HeldOut) -> Iterator[TestExecution]:
        if self._workers.is_chief:
            self._workers.broadcast({"path": str(self._path), "test": self._is_testing})
        yield from super()._executions(data)
        if self._workers.size > 1:
            self._sum_metrics()

    def _last_logs_are_final(self) -> bool:
        return self._workers.size == 1 and super()._last_logs_are_final()

    def _agree(self, steps_left: int, steps: int, seconds: float) -> bool:
        super()._agree(steps_left, steps, seconds)
        workers = self._workers
        left, *signals = workers.sum([steps_left, *workers.in_own_place(self._signal() or 0)])
        if any(signals):
            raise error_for(int(max(signals))) if workers.is_chief else _CutShort()
        return bool(left)

    def _sum_metrics(self) -> None:
        variables = {id(v): v for each in all_metrics(self.model) for v in each.variables}.values()
        parts = [np.ravel(variable) for variable in variables]
        total = self._workers.sum(np.concatenate(parts))
        sums = np.split(total, np.cumsum([len(part) for part in parts])[:-1])
        for variable, values in zip(variables, sums, strict=True):
            variable.assign(values.reshape(variable.shape))

    def _load_as_told(self, path: Path) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_A_FILE_TO_APPEAR
        while not path.exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        self.load(self.loader.read(path))

    def _share_of(self, samples: SampleSet) -> HeldOut:
        shard = Shard(self._workers.rank, self._workers.size)
        if shard.number < len(samples):
            share = HeldOut(evaluation_batches(samples, self._batch_size, shard, self.data.feed))
        else:  # It has none, and needs one only to trace its step.
            share = HeldOut(evaluation_batches(samples.take(np.arange(1)), 1, feed=self.data.feed))
            share.steps, share.samples, share.fingerprint = 0, 0, "0"
        return share
