"""Taps on a model's optimizers, for each step's learning rates and gradient norms."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, Callable, Hashable, Protocol

from ..backends import device
from ..compat import optimizers
from ..compat.named_optimizers import NamedOptimizers, named_optimizers
from ..compat.optimizers import is_torch_optimizer
from ..compat.version import BACKEND
from .updates import Listener, Update

LEARNING_RATE = "lr"
GRADIENT_NORM = "grad_norm"


class Tapper(Protocol):
    """What `OptimizerTaps` needs of the step's `Taps`."""

    def capture(self, name: Hashable, value: Any) -> None: ...

    def before(self, target: Any, method: str, listen: Callable[..., None]) -> None: ...

    def after(self, target: Any, method: str, listen: Callable[[Any], None]) -> None: ...

    def on_updates(self, optimizer: Any, listen: Listener) -> None: ...

    def is_new(self, target: Any) -> bool: ...


class OptimizerTaps:
    """Sends the taps a "total" and a "count" of updates for each key.

    The compiled optimizer has the keys `lr` and `grad_norm`, and any other `lr/<name>` and so on.
    """

    def __init__(self, taps: Tapper, model: Any, gradient_norm: bool) -> None:
        self._taps = taps
        self._model = model
        self._kinds = (LEARNING_RATE, GRADIENT_NORM) if gradient_norm else (LEARNING_RATE,)
        self._named: NamedOptimizers | None = None

    @property
    def named(self) -> NamedOptimizers:
        if self._named is None:
            self._named = named_optimizers(self._model)
        return self._named

    @property
    def keys_of_others(self) -> list[str]:
        return [f"{kind}/{name}" for name in self.named.others for kind in self._kinds]

    def look_again(self) -> None:
        self._named = None

    def attach(self, until: contextlib.ExitStack) -> None:
        outer, compiled = self._model.optimizer, self.named.compiled
        if compiled is not None:
            self._tap_rate(compiled, LEARNING_RATE)
            if hasattr(compiled, optimizers.UPDATE_METHOD) and device.scope() is None:
                # Where Python skips an update, the step's row must still have the same columns.
                self._taps.before(
                    outer, "apply", lambda *_, **__: self.capture(LEARNING_RATE, 0, 0)
                )
        elif outer is not None and not outer.built:  # A `MultiOptimizer` may then find more parts.
            self._taps.after(
                optimizers.innermost(outer), "build", lambda _: self._after_build(until)
            )
        if GRADIENT_NORM in self._kinds and outer is not None:
            self._tap_gradients(outer, GRADIENT_NORM)
        self._tap_others(until)

    def capture(self, key: str, total: Any, count: Any = 1) -> None:
        for part, value in (("total", total), ("count", count)):
            self._taps.capture((key, part), float(value) if isinstance(value, int) else value)

    def _after_build(self, until: contextlib.ExitStack) -> None:
        self.look_again()
        self._tap_others(until)

    def _tap_others(self, until: contextlib.ExitStack) -> None:
        for name, optimizer in self.named.others.items():
            if not self._taps.is_new(optimizer):
                continue
            if is_torch_optimizer(optimizer):
                hook = functools.partial(self._capture_torch_rate, name)
                until.callback(optimizer.register_step_pre_hook(hook).remove)
            else:
                self._tap_rate(optimizer, f"{LEARNING_RATE}/{name}")
            if GRADIENT_NORM in self._kinds:
                self._tap_gradients(optimizer, f"{GRADIENT_NORM}/{name}")

    def _tap_rate(self, optimizer: Any, key: str) -> None:
        def capture_update(rate: Any) -> None:
            accumulated = getattr(optimizer, "gradient_accumulation_steps", None)
            if accumulated and BACKEND == "jax":
                # JAX works out an update at every step, and then throws most of them away.
                weight = device.detach(optimizers.is_update_due(optimizer), "float32")
                self.capture(key, device.detach(rate, "float32") * weight, weight)
            else:
                self.capture(key, rate)

        if hasattr(optimizer, optimizers.UPDATE_METHOD):
            self._taps.before(
                optimizer, optimizers.UPDATE_METHOD, lambda *args: capture_update(args[-1])
            )
        elif hasattr(optimizer, optimizers.RATE_METHOD):
            self._taps.after(optimizer, optimizers.RATE_METHOD, capture_update)

    def _tap_gradients(self, optimizer: Any, key: str) -> None:
        def capture_norm(update: Update) -> None:
            if present := [gradient for gradient in update.gradients if gradient is not None]:
                norm, scale = device.norm(present), update.scale
                self.capture(key, norm if scale is None else norm / device.detach(scale))

        self._taps.on_updates(optimizer, capture_norm)

    def _capture_torch_rate(self, name: str, optimizer: Any, *arguments: Any) -> None:
        self.capture(f"{LEARNING_RATE}/{name}", optimizers.last_learning_rate(optimizer))
