"""Taps: wrappers that note what a step gives to its metrics and its optimizer.

Keras keeps only running totals in float32, and a step's own loss cannot be had from those once an
epoch is long. So what the step adds to each total is caught on its way in.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Hashable, Iterator, NamedTuple, Sequence

from ..backends import device
from ..backends.base import Buffer, Tensor
from ..compat import metrics, optimizers
from ..compat.optimizers import is_torch_optimizer
from ..compat.patches import Patches
from .optimizer_taps import LEARNING_RATE, OptimizerTaps
from .updates import Listener, tap_updates

LOSS_SCALE = "loss_scaling_factor"


class LayerTap(NamedTuple):
    """Asks for `listen` to be called with each output of a layer, inside the step."""

    layer: Any
    listen: Callable[[Any], None]


class Captured:
    """What the taps captured during one step on one replica."""

    def __init__(self) -> None:
        self.scope = device.scope()
        self.sums: dict[Hashable, Tensor] = {}
        self.relays: dict[Hashable, Buffer] = {}  # Those that last no longer than this step.
        self.relayed: set[Hashable] = set()
        # A mean metric by the id of a tensor that its `result` returned, with the tensor, which
        # must stay alive for its id to mean anything.
        self.results: dict[int, tuple[Any, Tensor]] = {}

    def add(self, name: Hashable, value: Tensor) -> None:
        self.sums[name] = self.sums[name] + value if name in self.sums else value


class Taps:
    """Sums up, under a name each, the values that pass by. Attached only inside `capturing`."""

    def __init__(
        self,
        model: Any,
        training: bool,
        gradient_norm: bool,
        layers: Sequence[LayerTap],
        on_update: Listener | None = None,
    ) -> None:
        self._layers, self._on_update = layers, on_update
        self._model = model
        self._training = training
        self.optimizers = OptimizerTaps(self, model, gradient_norm)
        self._hooks = contextlib.ExitStack()
        self._patches = Patches()
        self._tapped: set[int] = set()
        self._captured: dict[int, Captured] = {}
        self._relays: dict[tuple[int, Hashable], Buffer] = {}

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Captured]:
        # Replicas are traced in threads that take turns, so their steps overlap.
        replica, first = device.replica(), not self._captured
        captured = self._captured[replica] = Captured()
        try:
            if first and self._training:
                self._tap_metrics()
                self.optimizers.attach(self._hooks)
            if first and self._on_update is not None:
                for optimizer in optimizers.all_optimizers(self._model):
                    self.on_updates(optimizer, self._on_update)
            for tap in self._layers if first else ():
                self.after(tap.layer, "call", tap.listen)
            yield captured
        finally:
            del self._captured[replica]
            if not self._captured:
                self._patches.undo()
                self._hooks.close()
                self._tapped.clear()

    def take(self, captured: Captured, name: Hashable) -> Tensor | None:
        """Return the step's sum under a name, or None if nothing was added."""
        relay = self._relay(captured, name)
        if relay is not None and name not in captured.relayed:
            captured.relayed.add(name)
            captured.add(name, relay.get())
            relay.set(0.0)
        return captured.sums.get(name)

    def untapped_logs(self, logs: Any) -> Any:
        """Return the logs that the step would have given without the taps."""
        return logs

    def clear(self) -> None:
        """Drop the values that a function traced with the taps has sent outside any step."""
        self.optimizers.look_again()
        for relay in self._relays.values():
            relay.set(0.0)

    def capture(self, name: Hashable, value: Any) -> None:
        replica = device.replica()
        captured = self._captured.get(replica)
        if captured is None:
            return
        if type(value) is not float:
            value = device.detach(value, "float32")
        if device.scope() == captured.scope:
            captured.add(name, value)
            return
        # A tensor cannot leave a `cond`, an inner function or JAX's `grad`, except by a buffer.
        relay = self._relay(captured, name) or device.buffer((), "float32")
        if relay.lasts:
            self._relays[replica, name] = relay
        else:
            captured.relays[name] = relay
        relay.add(value)

    def before(self, target: Any, method: str, listen: Callable[..., None]) -> None:
        original = getattr(target, method)

        def tapped(*args: Any, **kwargs: Any) -> Any:
            listen(*args, **kwargs)
            return original(*args, **kwargs)

        self._patches.set(target, method, device.plain_python(tapped))

    def after(self, target: Any, method: str, listen: Callable[[Any], None]) -> None:
        original = getattr(target, method)

        @functools.wraps(original, updated=())  # Keras reads the signature of a layer's `call`.
        def tapped(*args: Any, **kwargs: Any) -> Any:
            result = device.call_users(original, *args, **kwargs)
            listen(result)
            return result

        self._patches.set(target, method, device.plain_python(tapped))

    def on_updates(self, optimizer: Any, listen: Listener) -> None:
        tap_updates(optimizer, listen, self._patches, self._hooks)

    def _relay(self, captured: Captured, name: Hashable) -> Buffer | None:
        return captured.relays.get(name) or self._relays.get((device.replica(), name))

    def _tap_metrics(self) -> None:
        for container in metrics.containers(self._model):
            if not metrics.is_built(container) and self.is_new(container):
                self.after(container, "build", lambda _: self._tap_metrics())
        for metric in metrics.all_metrics(self._model):
            if metrics.is_mean(metric) and self.is_new(metric):
                self._tap_mean(metric)

    def is_new(self, target: Any) -> bool:
        new = id(target) not in self._tapped
        self._tapped.add(id(target))
        return new

    def _tap_mean(self, metric: Any) -> None:
        def note(result: Tensor) -> None:
            captured = self._captured.get(device.replica())
            if captured is not None:
                captured.results[id(result)] = (metric, result)

        def tap(part: str) -> None:
            self.before(
                getattr(metric, part),
                "assign_add",
                lambda value, *_, **__: self.capture((id(metric), part), value),
            )

        tap("total")
        tap("count")
        self.after(metric, "result", note)


class OutsideTaps(Taps):
    """Captures a step that `torch.compile` has compiled, without entering it.

    A tap inside would change where the compiler splits its graphs, and so the speed and the
    rounding. PyTorch runs each step from Python, so each mean can instead start the step at zero,
    and get its running total back afterwards. The step would have made that same addition.
    """

    def __init__(self, model: Any, training: bool) -> None:
        super().__init__(model, training, gradient_norm=False, layers=())

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Captured]:
        captured = Captured()
        if not self._training:
            yield captured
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
            yield captured
        finally:
            for name, variable in parts.items():
                captured.add(name, _copy(variable))
                variable.assign_add(before[name])
        for key, (rate, updates) in states.items():
            updated = 1.0 if updates is None else _copy(by_key[key].iterations) - updates
            captured.add((key, "total"), rate * updated)
            captured.add((key, "count"), updated)

    def untapped_logs(self, logs: Any) -> Any:
        if not self._training or not isinstance(logs, dict):
            return logs
        mended, known = {}, metrics.all_metrics(self._model)
        for key, value in logs.items():
            metric = metrics.metric_named(key, known)
            is_running = metric is not None and metrics.is_mean(metric) and bool(metric.count.value)
            mended[key] = metric.result() if is_running else self.untapped_logs(value)
        return mended


def _rate_and_updates(optimizer: Any) -> tuple[Any, Any]:
    if is_torch_optimizer(optimizer):  # It does not count its updates.
        return optimizers.last_learning_rate(optimizer), None
    return _copy(optimizer.learning_rate), _copy(optimizer.iterations)


def _copy(value: Any) -> Any:
    return device.detach(value).clone()
