"""A copy in memory of all that a model's steps change, to go back to."""

from __future__ import annotations

import copy
from typing import Any, Sequence

import numpy as np

from ..compat.fit_loop import set_jax_state
from ..compat.metrics import all_metrics
from ..compat.optimizers import all_optimizers, torch_optimizers
from ..compat.random_state import global_states, host_generators, restore_global
from ..compat.resuming import first_values_of
from ..compat.version import BACKEND
from . import device, variables
from .copies import Copier


class SavedState:
    """The variables, the devices' random generators, and the state of PyTorch's own optimizers.

    The host's generators are left out, because the input draws from them too.

    Args:
        model: The model.
        copier: Decides whether the copies stay on an accelerator.
        jax_state: Inside JAX's loop, the state that the train function is given.

    Attributes:
        bytes: The size of the copies.
    """

    def __init__(self, model: Any, copier: Copier, jax_state: Any = None) -> None:
        self._model = model
        self._variables = _all_variables(model)
        if jax_state is None:
            sync(model)
            values = [variables.native(each) for each in self._variables]
        else:
            values = [value for group in jax_state for value in group]
        self._copies = copier.keep(values)
        self.bytes = sum(map(device.bytes_of, self._copies))
        self._random = global_states(but=host_generators())
        self._torch = [copy.deepcopy(each.state_dict()) for each in torch_optimizers(model)]
        self._unbuilt = [each for each in all_optimizers(model) if not each.built]

    def restore(self) -> None:
        """Restore the state. Variables that a step has made since get their first values."""
        model = self._model
        sync(model)
        if BACKEND == "jax":  # The next step uses up the arrays that it is given.
            values, groups = iter(device.copies(self._copies, to_host=False)), jax_variables(model)
            set_jax_state(model, groups, [[next(values) for _ in group] for group in groups])
        else:
            self._reset_late_variables()
            for variable, value in zip(self._variables, self._copies):
                variable.assign(value)
        restore_global(self._random)
        for optimizer, state in zip(torch_optimizers(model), self._torch):
            optimizer.load_state_dict(copy.deepcopy(state))

    def _reset_late_variables(self) -> None:
        for optimizer in self._unbuilt:
            for variable, value in first_values_of(optimizer):
                variable.assign(value)
        for variable in (each for metric in all_metrics(self._model) for each in metric.variables):
            for part in _parts(variable):
                part.assign(np.zeros(variable.shape, variable.dtype))


def sync(model: Any) -> None:
    """Have JAX's loop put its state in the variables, and take it from there for its next step."""
    getattr(model, "jax_state_sync", lambda: None)()


def jax_variables(model: Any) -> tuple[list[Any], ...]:
    """Return the variables whose values are the state of a step on JAX."""
    own = model.trainable_variables, model.non_trainable_variables
    return (*own, list(model.optimizer.variables), model.metrics_variables)


def _all_variables(model: Any) -> list[Any]:
    if BACKEND == "jax":
        return [variable for group in jax_variables(model) for variable in group]
    groups = variables.state_variables(model)
    groups["metrics"] = [each for metric in all_metrics(model) for each in metric.variables]
    return [part for group in groups.values() for each in group for part in _parts(each)]


def _parts(variable: Any) -> Sequence[Any]:
    return device.on_each_replica(variables.native(variable)) or [variable]
