"""Hears a step that `torch.compile` has compiled, without entering it.

Any tap inside would change where the compiler splits its graphs, and so the speed and the rounding.
PyTorch runs each step from Python, so each mean can instead start the step at zero, and get its
running total back afterwards. That is the very addition that the step would have made.
"""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from . import metrics, optimizers, variables
from .devices import device
from .optimizer_taps import LEARNING_RATE
from .taps import Heard, Taps


class OutsideTaps(Taps):
    def __init__(self, model: Any, training: bool) -> None:
        super().__init__(model, training, gradient_norm=False, layers=())

    @contextlib.contextmanager
    def listening(self) -> Iterator[Heard]:
        heard = Heard()
        if not self._training:
            yield heard
            return
        means = filter(metrics.is_mean, metrics.all_metrics(self._model))
        parts = {(id(m), part): getattr(m, part) for m in means for part in ("total", "count")}
        before = {name: _copy(variable) for name, variable in parts.items()}
        compiled, _, others = self.optimizers.named
        by_key = {LEARNING_RATE: compiled, **{f"{LEARNING_RATE}/{k}": v for k, v in others.items()}}
        states = {key: _rate_and_updates(each) for key, each in by_key.items() if each is not None}
        for variable in parts.values():
            variable.assign(0)
        try:
            yield heard
        finally:
            for name, variable in parts.items():
                heard.add(name, _copy(variable))
                variable.assign_add(before[name])
        for key, (rate, updates) in states.items():
            updated = 1.0 if updates is None else _copy(by_key[key].iterations) - updates
            heard.add((key, "total"), rate * updated)
            heard.add((key, "count"), updated)

    def mend(self, logs: Any) -> Any:
        if not self._training or not isinstance(logs, dict):
            return logs
        mended, known = {}, metrics.all_metrics(self._model)
        for key, value in logs.items():
            metric = metrics.metric_named(key, known)
            is_running = metric is not None and metrics.is_mean(metric) and bool(metric.count.value)
            mended[key] = metric.result() if is_running else self.mend(value)
        return mended


def _rate_and_updates(optimizer: Any) -> tuple[Any, Any]:
    if variables.is_torch_optimizer(optimizer):  # It does not count its updates.
        return optimizers.last_learning_rate(optimizer), None
    return _copy(optimizer.learning_rate), _copy(optimizer.iterations)


def _copy(value: Any) -> Any:
    return device.detach(value).clone()
