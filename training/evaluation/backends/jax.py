"""JAX: the batches stay on the device, and no step waits for the one before."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import keras
import numpy as np

endless = itertools.cycle


def assign(variable: Any, array: Any) -> None:
    variable.assign(array)


def kept(batch: Any) -> Any:
    arrays = (np.ndarray, jax.Array)
    return keras.tree.map_structure(lambda e: jnp.array(e) if isinstance(e, arrays) else e, batch)


def arrays_of(batch: Any) -> Iterator[list[Any]]:
    leaves = (each for each in keras.tree.flatten(batch) if hasattr(each, "shape"))
    yield [_own_rows(each.todense() if hasattr(each, "todense") else each) for each in leaves]


def _own_rows(array: Any) -> Any:
    """Return the rows that this process holds, and that no other counts as its own."""
    if not isinstance(array, jax.Array) or array.is_fully_addressable:
        return np.asarray(array)
    shards = [shard.data for shard in array.addressable_shards if shard.replica_id == 0]
    return np.concatenate(shards) if shards and array.ndim else np.empty(0)


class TestFunction:
    """Unlike Keras's own, it is not given the weights' memory, so an interrupt cannot lose them."""

    def __init__(self, model: keras.Model) -> None:
        def step(state: Any, batch: Any) -> Any:
            logs, after = model.test_step(state, batch)
            # To return a weight that has not changed would be to copy it.
            pairs = enumerate(zip(jax.tree.leaves(state), jax.tree.leaves(after), strict=True))
            return logs, {place: new for place, (old, new) in pairs if new is not old}

        self._step = _compiled(model, step)

    def __call__(self, state: Any, execution: tuple[Iterator[Any], int]) -> Any:
        batches, steps = execution
        leaves, structure = jax.tree.flatten(state)
        for _ in range(steps):
            logs, changed = self._step(structure.unflatten(leaves), next(batches))
            for place, value in changed.items():
                leaves[place] = value
        return jax.block_until_ready(logs), structure.unflatten(leaves)


def forward(model: keras.Model, then: Callable[[], Any]) -> Callable[[Any], Any]:
    def call(trainable: Any, others: Any, x: Any) -> Any:
        model.stateless_call(trainable, others, x, training=False)
        return then()

    run, groups = _compiled(model, call), (model.trainable_variables, model.non_trainable_variables)
    return lambda x: run(*([each.value for each in group] for group in groups), x)


def _compiled(model: keras.Model, function: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(function) if model.jit_compile and not model.run_eagerly else function
