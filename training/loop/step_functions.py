"""Train and test functions on TensorFlow, which run many steps in one graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from ...callbacks.backends import device
from ...callbacks.backends.base import Buffer
from ...callbacks.backends.clusters import cluster_of
from ...callbacks.compat import fit_loop
from ...callbacks.compat.layers import all_layers
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger
from .losses import ReplicaLosses
from .replica_updates import ReplicaUpdates

Step = Callable[[Any], Any]


def train_function(model: keras.Model) -> Callable[[Any, int], Any]:
    """Return `run(iterator, steps)`, which trains the model and gives its last step's logs."""
    if model.distribute_strategy.num_replicas_in_sync > 1:
        return on_replicas(model, model.train_step)
    return on_one_device(model, model.train_step, lambda step: fit_loop.around_step(model, step))


def on_one_device(
    model: keras.Model, model_step: Step, wrap: Callable[[Step], Step] = lambda step: step
) -> Callable[[Any, int], Any]:
    """Return `run(iterator, steps)`, which raises StopIteration if the data has fewer batches."""
    if model.run_eagerly:
        eager_step = wrap(model_step)
        return lambda iterator, steps: [eager_step(next(iterator)) for _ in range(steps)][-1]
    step = tf.function(model_step, jit_compile=model.jit_compile, autograph=False)
    wrapped_step = wrap(step)

    @tf.function(autograph=False)  # type: ignore[untyped-decorator]
    def traced(iterator: Any, steps: tf.Tensor) -> Any:
        outputs = step.get_concrete_function(iterator.element_spec).structured_outputs
        blank = tf.nest.map_structure(lambda value: tf.zeros(value.shape, value.dtype), outputs)
        return _fused_loop(wrapped_step, iterator, steps, blank)

    def run(iterator: Any, steps: int) -> Any:
        done, logs = traced(iterator, tf.constant(steps))
        if int(done) < steps:
            raise StopIteration
        return logs

    return run


def on_replicas(model: keras.Model, step: Step) -> Callable[..., Any]:
    """Return `run(iterator, steps)`, which raises StopIteration if the data has no batch left.

    Keras's own puts the step in a `tf.function` inside the loop's, where replicas cannot meet.
    """
    strategy, cluster = model.distribute_strategy, cluster_of(model)
    is_training = step == model.train_step
    losses = ReplicaLosses(model)
    updates = ReplicaUpdates(model, losses)
    # The logs of a step cannot be a variable of the loop before the step has been traced.
    last_logs: dict[str, Buffer] = {}
    steps_run = device.buffer((), "int64")
    if is_training:
        cluster.times_its_steps = cluster.size > 1
        _warn_of_batch_norm(model)

    def test_step(batch: Any) -> Any:
        losses.note(batch)
        return step(batch)

    replica_step = updates.around(step) if is_training else device.plain_python(test_step)

    def one_step(batch: Any) -> bool:
        logs = strategy.run(replica_step, args=(batch,))
        for key, values in logs.items():
            local = strategy.experimental_local_results(values)
            if all(map(tf.is_tensor, local)):
                mean = tf.reduce_mean(tf.cast(tf.stack(local), tf.float32), axis=0)
                last_logs.setdefault(key, device.buffer(mean.shape, "float32")).set(mean)
        with tf.control_dependencies([each.get() for each in last_logs.values()]):
            steps_run.add(1)
        return True

    wrapped_step = fit_loop.around_step(model, one_step) if is_training else one_step

    def execution(iterator: Any, steps: tf.Tensor) -> tuple[tf.Tensor, dict[str, Any], tf.Tensor]:
        with losses.attached(), updates.attached() if is_training else contextlib.nullcontext():
            done, _ = _fused_loop(wrapped_step, iterator, steps, blank=False)
        with strategy.scope():
            results = model.get_metrics_result()  # Each sums its variables over all replicas.
        logs = {
            key: results[key] if key in results else strategy.reduce("MEAN", everywhere(key), None)
            for key in last_logs
        }
        return done, logs, updates.take_waited_seconds()

    def everywhere(key: str) -> Any:
        return strategy.experimental_distribute_values_from_function(lambda _: last_logs[key].get())

    traced = tf.function(execution, autograph=False)

    def run(iterator: Any, steps: int | None = None) -> Any:
        if not isinstance(iterator, tf.distribute.DistributedIterator):
            raise BadInputError(
                "Under a strategy, use fit and evaluate, not train_on_batch or test_on_batch."
            )
        arguments = iterator, tf.constant(steps or model.steps_per_execution)
        function = traced.get_concrete_function(*arguments)  # Keras traces on its own thread only.
        done, logs, waited = cluster.wait_for(
            lambda: function(*arguments), lambda: int(steps_run.to_host())
        )
        cluster.waited_seconds += float(waited)
        if not done:
            raise StopIteration
        return logs

    return run


def _fused_loop(step: Step, iterator: Any, steps: tf.Tensor, blank: Any) -> tuple[tf.Tensor, Any]:
    """Run up to `steps` steps. Return how many ran, and the last one's outputs or else `blank`.

    The number of steps is a tensor, and the graph holds one copy of the step. So there is one
    trace, and the weights are the same however the steps are grouped into executions.
    """

    def body(done: tf.Tensor, _: tf.Tensor, last: Any) -> tuple[tf.Tensor, tf.Tensor, Any]:
        batch = iterator.get_next_as_optional()
        has_batch = batch.has_value()
        outputs = tf.cond(has_batch, lambda: step(batch.get_value()), lambda: last)
        return done + tf.cast(has_batch, tf.int32), has_batch, outputs

    done, _, outputs = tf.while_loop(
        lambda done, has_batch, _: has_batch & (done < steps),
        body,
        (0, True, blank),
        parallel_iterations=1,
    )
    return done, outputs


def _warn_of_batch_norm(model: keras.Model) -> None:
    kind = keras.layers.BatchNormalization
    apart = [e for e in all_layers(model) if isinstance(e, kind) and not e.synchronized]
    if any(each.trainable for each in apart) and not vars(model).get("_fitrig_has_warned"):
        vars(model)["_fitrig_has_warned"] = True
        logger.warning(
            "fitrig: %s normalizes each replica's samples by themselves, so results depend on the "
            "number of replicas. Pass synchronized=True.",
            apart[0].name,
        )
