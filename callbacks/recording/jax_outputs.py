"""On JAX, values leave a step as outputs of its compiled function.

Unlike a buffer that the step writes to, an output belongs to no one device, and costs neither
another compilation nor JAX's quick way of calling a compiled function.
"""

from __future__ import annotations

import collections
import itertools
import threading
from typing import Any, Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from ..backends import device
from ..backends.base import Tensor
from ..compat import jax_tracing
from ..compat.patches import Patches
from ..compat.version import keras
from .rings import Drained

# Is given the leaves of some entries, which lie along their leading axes, and how many there are.
Receiver = Callable[[Sequence[Tensor], int], None]

_KEY = "_fitrig_outputs"
# Several devices on one CPU share a pool of threads. Once 32 calls are queued, XLA can use all of
# those to wait, and have none left for the devices' collectives.
_MOST_IN_FLIGHT = 8
_thread = threading.local()


def send(receiver: Receiver, leaves: Sequence[Tensor]) -> None:
    """Have an entry reach `receiver` each time that the calling code runs."""
    if not jax_tracing.is_tracing():
        receiver(leaves, 1)
    elif jax_tracing.runs_once_a_step():
        _thread.entries.setdefault(receiver, []).append([_readable(leaf) for leaf in leaves])
    else:
        # The number of outputs is fixed, and outside a recorded step nobody would collect them.
        on_one_device = keras.distribution.distribution() is None
        jax.debug.callback(lambda *arrays: receiver(arrays, 1), *leaves, ordered=on_one_device)


def returning_outputs(step: Callable[..., Any]) -> Callable[..., Any]:
    """Return a step whose logs also hold the entries that it sends, for `collect` to remove."""

    def step_with_outputs(*arguments: Any) -> Any:
        if not jax_tracing.is_tracing():
            return step(*arguments)
        entries: dict[Receiver, list[list[Callable[[], Tensor]]]] = {}
        before, _thread.entries = getattr(_thread, "entries", None), entries
        try:
            with jax_tracing.tracing_step():
                logs, state = step(*arguments)
        finally:
            _thread.entries = before
        stacks = [[_stacked(reads) for reads in zip(*each)] for each in entries.values()]
        ends = itertools.accumulate(map(len, stacks))
        parts = tuple(
            (receiver, end - len(stack), end, len(stack[0]))
            for receiver, stack, end in zip(entries, stacks, ends)
        )
        outputs = _Outputs((parts, False), [leaf for stack in stacks for leaf in stack])
        return {**(logs or {}), _KEY: outputs}, state

    return step_with_outputs


def collect(result: Any) -> Any:
    """Give the outputs in a step's result to their receivers, and return the rest of the result."""
    logs = result[0]
    if type(logs) is dict and _KEY in logs:
        logs.pop(_KEY).hand_over()
    return result


class Collector:
    """Collects after each call to a compiled function, since Keras keeps only the last one's logs.

    Attributes:
        is_used: Whether Keras has compiled a function since `prepare`.
    """

    def __init__(self) -> None:
        self.is_used = False
        self._is_in_a_loop = False
        self._array_type: type | None = None
        shares_cores = jax.default_backend() == "cpu" and jax.local_device_count() > 1
        self._in_flight: collections.deque[Tensor] | None = None
        if shares_cores:
            self._in_flight = collections.deque()

    def prepare(self, patches: Patches) -> None:
        """Patch Keras while it makes a train or test function."""
        jax_tracing.wrap_keras_jit(self._collecting, patches)

    def _collecting(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.is_used = True

        def collecting(*arguments: Any) -> Any:
            result = function(*arguments)
            outputs = result[0].get(_KEY)
            if outputs is None:
                return result
            if type(outputs.leaves[0]) is not self._array_type:
                if isinstance(outputs.leaves[0], jax.core.Tracer):
                    self._is_in_a_loop = True  # Keras is compiling a loop around the step.
                    return result
                self._array_type = type(outputs.leaves[0])  # `isinstance` is slow with JAX's.
            if self._is_in_a_loop:
                self._is_in_a_loop = False
                _check_all_steps_are_in(outputs)
            result[0].pop(_KEY).hand_over()
            if self._in_flight is not None:
                self._in_flight.append(outputs.leaves[0])
                if len(self._in_flight) > _MOST_IN_FLIGHT:
                    self._in_flight.popleft().block_until_ready()
            return result

        return collecting


class HostRing:
    """A `Ring` whose entries are outputs. They stay on the device until they are drained."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._empty: list[Any] = []
        self._blocks: collections.deque[tuple[Sequence[Tensor], int]] = collections.deque()
        self._held = self._dropped = 0
        self._lock = threading.Lock()

    def push(self, leaves: Sequence[Tensor]) -> None:
        """Add an entry, from inside a step."""
        self._empty = [np.empty((0, *leaf.shape), leaf.dtype) for leaf in leaves]
        send(self._receive, leaves)

    def drain(self) -> list[Drained]:
        """Return what has been pushed since the last call."""
        jax.effects_barrier()
        with self._lock:
            blocks, self._blocks = self._blocks, collections.deque()
            held, dropped, self._held, self._dropped = self._held, self._dropped, 0, 0
        if not held:
            return [Drained(list(self._empty), dropped)]
        leaves = []
        for position, empty in enumerate(self._empty):
            values = device.joined_on_host([block[position] for block, _ in blocks])
            leaves.append(values.reshape(held, *empty.shape[1:])[-self._capacity :])
        dropped += max(held - self._capacity, 0)
        return [Drained(leaves, dropped)]

    def _receive(self, leaves: Sequence[Tensor], count: int) -> None:
        with self._lock:
            self._blocks.append((leaves, count))
            self._held += count
            while self._held - self._blocks[0][1] >= self._capacity:
                _, oldest = self._blocks.popleft()
                self._held -= oldest
                self._dropped += oldest


class _Outputs:
    """The entries that a step has sent. JAX stacks them over a loop, and Keras leaves them alone.

    Attributes:
        parts: Each receiver, with where its leaves start and stop, and its entries in a step.
        has_all_steps: Whether the leaves have a first axis for the steps of a loop.
    """

    __slots__ = ("has_all_steps", "leaves", "parts")

    def __init__(self, static: tuple[Any, bool], leaves: Sequence[Tensor]) -> None:
        self.parts, self.has_all_steps = static
        self.leaves = leaves

    def __getitem__(self, last: int) -> _Outputs:
        """Keep all the steps, where Keras takes each value of a loop's last step."""
        return _Outputs((self.parts, True), self.leaves)

    def hand_over(self) -> None:
        steps = len(self.leaves[0]) if self.has_all_steps else 1
        for receiver, start, stop, entries in self.parts:
            receiver(self.leaves[start:stop], steps * entries)


jax.tree_util.register_pytree_node(
    _Outputs, lambda each: (each.leaves, (each.parts, each.has_all_steps)), _Outputs
)


def _check_all_steps_are_in(outputs: _Outputs) -> None:
    if not outputs.has_all_steps:
        raise RuntimeError(
            f"fitrig cannot record the fused steps of Keras {keras.__version__} on JAX. "
            "Upgrade fitrig, or compile the model with steps_per_execution=1."
        )


def _stacked(reads: Sequence[Callable[[], Tensor]]) -> Tensor:
    """Return one leaf of some entries, whole on every device, so that any worker can fetch it."""
    stack, sharding = jnp.stack([read() for read in reads]), everywhere()
    return stack if sharding is None else jax.lax.with_sharding_constraint(stack, sharding)


def everywhere() -> Any:
    """Return the sharding of an array that is whole on every device; None with no distribution."""
    distribution = keras.distribution.distribution()
    if distribution is None:
        return None
    mesh = distribution.device_mesh.backend_mesh
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())


def _readable(leaf: Tensor) -> Callable[[], Tensor]:
    """Return a function that gives the leaf in the step's own trace, outside any `grad`."""
    buffer = device.buffer(leaf.shape, leaf.dtype)
    buffer.set(leaf)
    return buffer.get
