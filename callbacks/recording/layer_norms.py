"""Measuring gradients, weights and updates inside the steps that the host has chosen.

The device sums the squares of each variable, and the host adds those up by layer. A compiled step
has the sums in a branch, so one compilation serves the steps with them and the steps without.
"""

from __future__ import annotations

import abc
import collections
import math
from typing import Any, Callable, Iterable, NamedTuple, Sequence

import numpy as np

from ..backends import device
from ..backends.base import Tensor
from ..compat.layers import named_layers_with_weights
from ..compat.patches import Patches
from ..compat.version import BACKEND, keras
from ..core.layer_stats import LayerStats
from .updates import Update, Weights

# Asks a probe for a `LayerRecorder`.
LAYER_STATS = "layer_stats"
# Variables up to this size are stacked with others of their shape, and summed in one operation.
_MOST_STACKED = 2**14


class Squares(NamedTuple):
    """What one update has measured.

    Attributes:
        at: The step's place in its execution, from 0.
        variables: The variables, in the order of the sums.
        read: Returns a vector from `squares_of`, as a NumPy array. It may wait for the device.
    """

    at: int
    variables: Sequence[Any]
    read: Callable[[], Any]


class LayerRecorder(abc.ABC):
    """Measures the updates of some steps in each call to a train function.

    Attributes:
        due: The places in the next call, from 0, of the steps that are to be measured.
        on_update: What the step's taps must call with each update, if anything.
    """

    on_update: Callable[[Update], Callable[[Weights], None] | None] | None = None

    def __init__(self) -> None:
        self.due: Sequence[int] = ()
        self._measured: list[Squares] = []

    def prepare(self, model: Any, patches: Patches) -> None:
        """Patch the model while its train function is being made."""
        return

    def wrap(self, step: Callable[..., Any]) -> Callable[..., Any]:
        """Return a step that also counts its place in the call."""
        return step

    @abc.abstractmethod
    def call(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        """Call the train function, and measure the steps that are due."""

    def take(self) -> list[Squares]:
        """Return what the last call has measured."""
        measured, self._measured, self.due = self._measured, [], ()
        return measured


def in_groups(variables: Sequence[Any]) -> list[list[int]]:
    """Return the variables' places, in the groups that are summed together."""
    groups = collections.defaultdict(list)
    for at, variable in enumerate(variables):
        shape = tuple(variable.shape)
        groups[(shape, variable.dtype) if math.prod(shape) <= _MOST_STACKED else at].append(at)
    return list(groups.values())


def ordered(variables: Sequence[Any]) -> list[Any]:
    """Return the variables in the order of their sums."""
    return [variables[at] for group in in_groups(variables) for at in group]


def size_of(variables: Sequence[Any]) -> int:
    """Return the length of the vector that `squares_of` gives for these variables."""
    return 1 + 3 * len(variables)


def squares_of(update: Update, before: Sequence[Tensor], after: Sequence[Tensor]) -> Tensor:
    """Return a 1, and then each variable's sums of squares: of gradient, new weight and change."""
    ops, sums = keras.ops, []
    for group in in_groups(update.variables):
        zeros = any(update.gradients[at] is None for at in group) and ops.zeros_like(
            after[group[0]]
        )
        given = [zeros if update.gradients[at] is None else update.gradients[at] for at in group]
        gradient = _stacked(map(device.dense, given))
        gradient = gradient if update.scale is None else gradient / update.scale
        old, new = (_stacked(values[at] for at in group) for values in (before, after))
        axes = tuple(range(1, len(new.shape)))
        parts = [ops.sum(part * part, axes) for part in (gradient, new, new - old)]
        sums.append(ops.reshape(ops.stack(parts, axis=1), [-1]))
    return ops.concatenate([ops.ones([1], "float32"), *sums])


def _stacked(tensors: Iterable[Tensor]) -> Tensor:
    return keras.ops.expand_dims(device.detach(device.stack_tensors(list(tensors)), "float32"), -1)


def by_layer(model: Any, measured: Iterable[Squares]) -> dict[int, LayerStats]:
    """Return the statistics of each step that was measured, by its place in the execution.

    A variable that a step updates several times has the values of the last update.
    """
    steps: dict[int, dict[int, Any]] = collections.defaultdict(dict)
    for at, variables, read in measured:
        vector = np.asarray(read(), np.float64)
        if vector[0]:  # Else the update is in a branch that the step has not taken.
            steps[at].update(zip(map(id, variables), vector[1:].reshape(-1, 3)))
    layers = named_layers_with_weights(model) if steps else {}
    return {at: _added_up(layers, steps[at]) for at in sorted(steps)}


def _added_up(layers: dict[str, list[Any]], squares: dict[int, Any]) -> LayerStats:
    sums = {}
    for name, variables in layers.items():
        # PyTorch's own optimizers know only the tensors.
        held = (v if id(v) in squares or BACKEND == "jax" else v.value for v in variables)
        if found := [squares[id(each)] for each in held if id(each) in squares]:
            sums[name] = np.sqrt(sum(found))
    return LayerStats(list(sums), *np.reshape(list(sums.values()), (-1, 3)).T)
