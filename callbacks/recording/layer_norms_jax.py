"""The `LayerRecorder` of JAX. Which steps are due travels with the state, as one more array."""

from __future__ import annotations

import functools
import itertools
import threading
from typing import Any, Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..backends import device
from ..backends.base import Buffer, Tensor
from ..compat import jax_tracing
from ..compat.patches import Patches
from . import jax_outputs
from .layer_norms import LayerRecorder, Squares, ordered, size_of, squares_of
from .updates import Update, Weights


class JaxLayerRecorder(LayerRecorder):
    """The array follows the metrics' variables. Each step reads its first flag, and shifts it."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._idle_flags: Tensor | None = None
        self._steps_received = 0
        self._step = threading.local()
        self.on_update = self._on_update

    def prepare(self, model: Any, patches: Patches) -> None:
        jax_tracing.add_to_keras_state(jax_outputs.everywhere(), patches)

    def wrap(self, step: Callable[..., Any]) -> Callable[..., Any]:
        def counted_step(state: Any, data: Any) -> Any:
            *others, (*metrics, flags) = state
            self._step.is_due, self._step.updates = flags[0], []
            try:
                logs, (*others, metrics) = step((*others, metrics), data)
                updates = self._step.updates
            finally:
                del self._step.is_due, self._step.updates
            vector = jnp.concatenate([jnp.zeros(1, "float32"), *(b.get() for _, b in updates)])
            jax_outputs.send(functools.partial(self._receive, *(v for v, _ in updates)), [vector])
            return logs, (*others, [*metrics, jnp.append(flags[1:], False)])

        return counted_step

    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        (*others, metrics), *rest = arguments
        flags, self._idle_flags, self._steps_received = self._idle_flags, None, 0
        if flags is None or self.due:
            flags = self._new_flags(like=others[-1][0])
        logs, (*others, (*metrics, flags)) = function((*others, [*metrics, flags]), *rest)
        self._idle_flags = None if self.due else flags  # A short call may leave a flag set.
        return logs, (*others, metrics)

    def _new_flags(self, like: Tensor) -> Tensor:
        """Place the flags as the rest of the state is placed, or the step would compile again."""
        flags, everywhere = np.isin(np.arange(self._capacity), self.due), jax_outputs.everywhere()
        if everywhere is not None:
            return jax.make_array_from_callback(flags.shape, everywhere, flags.__getitem__)
        return jax.device_put(flags, like.sharding if like.committed else None)

    def _on_update(self, update: Update) -> Callable[[Weights], None] | None:
        if not hasattr(self._step, "updates"):
            return None
        before, size = update.weights(), size_of(update.variables)

        def finish(weights: Weights) -> None:
            measure = functools.partial(squares_of, update, before, weights())
            buffer: Buffer = device.buffer([size], "float32")
            if jax_tracing.is_tracing():
                buffer.set(jax.lax.cond(self._step.is_due, measure, buffer.get))
            elif self._step.is_due:
                buffer.set(measure())
            self._step.updates.append((ordered(update.variables), buffer))

        return finish

    def _receive(self, *arguments: Any) -> None:
        """Take some steps' vectors, after the variables of each update in them."""
        *updates, (block,), steps = arguments
        first, self._steps_received = self._steps_received, self._steps_received + steps
        for at in (at for at in self.due if first <= at < first + steps):
            stops = list(itertools.accumulate(map(size_of, updates), initial=1))
            for variables, part in zip(updates, map(slice, stops, stops[1:])):
                read = functools.partial(_part_of, block, steps, at - first, part)
                self._measured.append(Squares(at, variables, read))


def _part_of(block: Tensor, steps: int, step: int, part: slice) -> Sequence[float]:
    return np.asarray(block).reshape(steps, -1)[step, part]  # type: ignore[return-value]
