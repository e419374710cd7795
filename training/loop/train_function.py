"""Functions that are told, at each call, how many steps to run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ...callbacks.runtime.input_wait import around_step
from ..distributed.functions import make_function

Step = Callable[[Any], Any]


def make_train_function(model: keras.Model) -> Callable[[Any, int], Any]:
    if model.distribute_strategy.num_replicas_in_sync > 1:
        return make_function(model, model.train_step)
    return repeated(model, model.train_step, lambda step: around_step(model, step))


def repeated(
    model: keras.Model, model_step: Step, watch: Callable[[Step], Step] = lambda step: step
) -> Callable[[Any, int], Any]:
    """Return `run(iterator, steps)`, which gives the logs of its last step.

    The number of steps is a tensor, and the graph holds one copy of the step. So there is one
    trace, and the weights are the same however the steps are grouped into executions.
    """
    if model.run_eagerly:
        return lambda iterator, steps: [model_step(iterator.get_next()) for _ in range(steps)][-1]
    step = tf.function(model_step, jit_compile=model.jit_compile, autograph=False)
    watched_step = watch(step)

    @tf.function(autograph=False)  # type: ignore[untyped-decorator]
    def run(iterator: Any, steps: tf.Tensor) -> Any:
        outputs = step.get_concrete_function(iterator.element_spec).structured_outputs
        blank = tf.nest.map_structure(lambda value: tf.zeros(value.shape, value.dtype), outputs)
        return tf.while_loop(
            lambda done, _: done < steps,
            lambda done, _: (done + 1, watched_step(iterator.get_next())),
            (0, blank),
        )[1]

    return lambda iterator, steps: run(iterator, tf.constant(steps))
