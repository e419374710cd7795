"""Listens to a model's metrics and optimizer while its step is run or traced.

Keras keeps only running totals in float32, and a step's own loss cannot be had from those once an
epoch is long. So what the step adds to each total is caught on its way in.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Hashable, Iterator, NamedTuple, Sequence

from . import metrics, optimizers
from .devices import device
from .devices.base import Buffer, Tensor
from .patches import Patches
from .stack import BACKEND, IS_KERAS_2, keras

LEARNING_RATE = "lr"
GRADIENT_NORM = "grad_norm"
LOSS_SCALE = "loss_scaling_factor"


class LayerTap(NamedTuple):
    """Asks for `listen` to be called with each output of a layer, inside the step."""

    layer: Any
    listen: Callable[[Any], None]


class Heard:
    """What the taps heard during one step on one replica."""

    def __init__(self) -> None:
        self.scope = device.scope()
        self.sums: dict[Hashable, Tensor] = {}
        self.relayed: set[Hashable] = set()
        # A mean metric by the id of a tensor that its `result` returned, with the tensor, which
        # must stay alive for its id to mean anything.
        self.results: dict[int, tuple[Any, Tensor]] = {}

    def add(self, name: Hashable, value: Tensor) -> None:
        self.sums[name] = self.sums[name] + value if name in self.sums else value


class Taps:
    """Sums up, under a name each, the values that pass by. Attached only inside `listening`."""

    def __init__(
        self, model: Any, training: bool, gradient_norm: bool, layers: Sequence[LayerTap]
    ) -> None:
        self._layers = layers
        self._model = model
        self._training = training
        self._gradient_norm = gradient_norm
        self._patches = Patches()
        self._tapped: set[int] = set()
        self._heard: dict[int, Heard] = {}
        self._relays: dict[tuple[int, Hashable], Buffer] = {}

    @contextlib.contextmanager
    def listening(self) -> Iterator[Heard]:
        # Replicas are traced in threads that take turns, so their steps overlap.
        replica, first = device.replica(), not self._heard
        heard = self._heard[replica] = Heard()
        try:
            if first and self._training:
                self._tap_metrics()
                self._tap_optimizer()
            for tap in self._layers if first else ():
                self._after(tap.layer, "call", tap.listen)
            yield heard
        finally:
            del self._heard[replica]
            if not self._heard:
                self._patches.undo()
                self._tapped.clear()

    def take(self, heard: Heard, name: Hashable) -> Tensor | None:
        """Return the step's sum under a name, or None if nothing was heard."""
        relay = self._relays.get((device.replica(), name))
        if relay is not None and name not in heard.relayed:
            heard.relayed.add(name)
            heard.add(name, relay.get())
            relay.set(0.0)
        return heard.sums.get(name)

    def mend(self, logs: Any) -> Any:
        """Return the logs that the step would have given with nobody listening."""
        return logs

    def clear(self) -> None:
        """Forget what a function that was traced with the taps has sent outside a step."""
        for relay in self._relays.values():
            relay.set(0.0)

    def _hear(self, name: Hashable, value: Any) -> None:
        replica = device.replica()
        heard = self._heard.get(replica)
        if heard is None:
            return
        value = device.detach(value, "float32")
        if device.scope() == heard.scope:
            heard.add(name, value)
            return
        # A tensor cannot leave a `cond`, an inner function or JAX's `grad`, except by a buffer.
        if (replica, name) not in self._relays:
            self._relays[replica, name] = device.buffer((), "float32")
        self._relays[replica, name].add(value)

    def _before(self, target: Any, method: str, listen: Callable[..., None]) -> None:
        original = getattr(target, method)

        def tapped(*args: Any, **kwargs: Any) -> Any:
            listen(*args, **kwargs)
            return original(*args, **kwargs)

        self._patches.set(target, method, device.plain_python(tapped))

    def _after(self, target: Any, method: str, listen: Callable[[Any], None]) -> None:
        original = getattr(target, method)

        @functools.wraps(original, updated=())  # Keras reads the signature of a layer's `call`.
        def tapped(*args: Any, **kwargs: Any) -> Any:
            result = device.call_users(original, *args, **kwargs)
            listen(result)
            return result

        self._patches.set(target, method, device.plain_python(tapped))

    def _tap_metrics(self) -> None:
        for container in metrics.containers(self._model):
            if not metrics.is_built(container) and self._is_new(container):
                self._after(container, "build", lambda _: self._tap_metrics())
        for metric in metrics.all_metrics(self._model):
            if metrics.is_mean(metric) and self._is_new(metric):
                self._tap_mean(metric)

    def _is_new(self, target: Any) -> bool:
        new = id(target) not in self._tapped
        self._tapped.add(id(target))
        return new

    def _tap_mean(self, metric: Any) -> None:
        def note(result: Tensor) -> None:
            heard = self._heard.get(device.replica())
            if heard is not None:
                heard.results[id(result)] = (metric, result)

        def tap(part: str) -> None:
            self._before(
                getattr(metric, part),
                "assign_add",
                lambda value, *_, **__: self._hear((id(metric), part), value),
            )

        tap("total")
        tap("count")
        self._after(metric, "result", note)

    def _tap_optimizer(self) -> None:
        outer = self._model.optimizer
        inner = optimizers.innermost(outer)
        if hasattr(inner, "_backend_update_step"):
            self._before(inner, "_backend_update_step", lambda *args: self._hear_update(args[-1]))
            if device.scope() is None:
                # Where Python skips an update, the step's row must still have the same columns.
                self._before(outer, "apply", lambda *_, **__: self._hear_no_update())
        elif hasattr(inner, "_decayed_lr"):
            self._after(inner, "_decayed_lr", self._hear_update)
        if not self._gradient_norm or outer is None:
            return
        if IS_KERAS_2:
            self._tap_keras_2_gradients(outer)
        elif BACKEND == "jax":
            self._before(outer, "stateless_apply", self._hear_stateless_gradients)
        else:
            self._before(outer, "apply", self._hear_scaled_gradients)

    def _hear_update(self, rate: Any) -> None:
        inner = optimizers.innermost(self._model.optimizer)
        accumulated = getattr(inner, "gradient_accumulation_steps", None)
        weight: Any = 1.0
        if accumulated and BACKEND == "jax":
            # JAX works out an update at every step, and then throws most of them away.
            weight = device.detach((inner._iterations + 1) % accumulated == 0, "float32")
            rate = device.detach(rate, "float32") * weight
        self._hear((LEARNING_RATE, "total"), rate)
        self._hear((LEARNING_RATE, "count"), weight)

    def _hear_no_update(self) -> None:
        for part in ("total", "count"):
            self._hear((LEARNING_RATE, part), 0.0)

    def _hear_gradients(self, gradients: Sequence[Tensor], scale: Any = None) -> None:
        present = [gradient for gradient in gradients if gradient is not None]
        if present:
            norm = device.norm(present)
            self._hear(GRADIENT_NORM, norm if scale is None else norm / device.detach(scale))

    def _hear_scaled_gradients(self, grads: Sequence[Tensor], *_: Any, **__: Any) -> None:
        optimizer = self._model.optimizer
        scaled = optimizers.scales_loss(optimizer)
        self._hear_gradients(grads, optimizer.scale_loss(1.0) if scaled else None)

    def _hear_stateless_gradients(
        self, optimizer_variables: Sequence[Tensor], grads: Sequence[Tensor], *_: Any, **__: Any
    ) -> None:
        state = list(zip(self._model.optimizer.variables, optimizer_variables))
        with keras.StatelessScope(state_mapping=state):
            scale = device.detach(self._model.optimizer.scale_loss(1.0), "float32")
        self._hear_gradients(grads, scale)

    def _tap_keras_2_gradients(self, optimizer: Any) -> None:
        original = optimizer.apply_gradients

        def apply_gradients(grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
            pairs = list(grads_and_vars)  # It may be a `zip`, which can be read only once.
            self._hear_gradients([gradient for gradient, _ in pairs])  # Already unscaled.
            return original(pairs, *args, **kwargs)

        self._patches.set(optimizer, "apply_gradients", device.plain_python(apply_gradients))
