"""The learning rate."""

from __future__ import annotations

from typing import Any, Mapping

from ..callback import Callback
from ..compat import optimizers
from ..compat.named_optimizers import NamedOptimizers, named_optimizers
from ..core.executions import Execution, Logs
from ..core.readings import Reading
from ..recording.optimizer_taps import LEARNING_RATE


class LRLoggerCallback(Callback):
    """Logs the learning rate that the last update used. It also enters `History`.

    It follows schedules, wrapped optimizers and callbacks such as `ReduceLROnPlateau`. A step that
    makes no update, because gradients accumulate or have overflowed, repeats the rate before it.
    With several optimizers, each one's rate is logged as `lr/<its name>`.

    Args:
        name: The key.
    """

    _state_key = "LRLoggerCallback"
    on_progress_bar = True
    provides_metrics = False

    def __init__(self, name: str = "lr") -> None:
        super().__init__()
        self.name = name
        self.provides = (name,)
        self._rate: float | None = None
        self._rate_before: float | None = None
        self._named_rates: dict[str, float] = {}
        self._named: NamedOptimizers | None = None
        self._steps_before: dict[str, int] = {}
        self._reads_optimizer = False

    def begin(self) -> None:
        self._rate, self._named_rates, self._named = None, {}, None

    def before_training(self) -> None:
        named = named_optimizers(self.model)
        self._rate_before = optimizers.last_learning_rate(self._optimizer)
        self._steps_before = {k: optimizers.steps_taken(each) for k, each in named.others.items()}

    def can_wait(self, step: int) -> bool:
        return not self._reads_optimizer  # A rate that the steps do not record will have changed.

    def after_execution(self, execution: Execution, logs: Logs) -> None:
        self._reads_optimizer = False
        if self._named is None:  # The first step may have built more.
            self._named = named_optimizers(self._view.model)
        rates = self._compiled_rates()
        if rates is not None:
            self._rate = rates[-1]
            execution.publish(logs, self.name, Reading(rates))
        if self._named.others:
            named = {name: self._rates_of(name, each) for name, each in self._named.others.items()}
            used = {name: each for name, each in named.items() if each[-1] is not None}
            if used and rates is not None:
                # Its name is not needed before the first update of another.
                alone = min(each.count(None) for each in used.values())
                used = {self._named.compiled_name: [None] * alone + rates[alone:], **used}
            for name, each in used.items():
                self._named_rates[name] = each[-1]
                execution.publish(logs, f"{self.name}/{name}", Reading(each))

    def after_epoch(self, logs: Logs) -> None:
        if self._rate is not None:
            logs[self.name] = self._rate
        logs.update({f"{self.name}/{name}": rate for name, rate in self._named_rates.items()})

    def get_state(self) -> Any:
        return [self._rate, self._named_rates] if self._named_rates else self._rate

    def set_state(self, state: Any) -> None:
        named: Mapping[str, float]
        self._rate, named = state if isinstance(state, list) else (state, {})
        self._named_rates = dict(named)

    def _compiled_rates(self) -> list[Any] | None:
        rate = self._rate_before if self._rate is None else self._rate
        recorded = None if rate is None else self._recorded(LEARNING_RATE, rate)
        if recorded is not None or self._rate_before is None:
            return recorded
        # A model that trains with optimizers of its own never uses the compiled one.
        if self._rate is None and not optimizers.has_been_used(self._optimizer):
            return None
        self._reads_optimizer = True
        return [optimizers.last_learning_rate(self._optimizer)]

    def _rates_of(self, name: str, optimizer: Any) -> list[Any]:
        """Return None for each step before the optimizer's first update."""
        rate = self._named_rates.get(name)
        recorded = self._recorded(f"{LEARNING_RATE}/{name}", rate)
        if recorded is not None:
            return recorded
        self._reads_optimizer = True
        _ = self.model  # On JAX, reading this brings the optimizer's variables up to date.
        is_used = optimizers.steps_taken(optimizer) > self._steps_before.get(name, 0)
        return [optimizers.last_learning_rate(optimizer) if is_used else rate]

    def _recorded(self, key: str, rate: float | None) -> list[Any] | None:
        updates = self._view.meter.optimizer_updates(key)
        if updates is None:
            return None
        rates = []
        for total, count in zip(*updates):
            rate = total / count if count else rate
            rates.append(rate)
        return rates

    @property
    def _optimizer(self) -> object:
        return getattr(self.model, "optimizer", None)
