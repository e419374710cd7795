"""Updating the weights on many replicas exactly as one would on the whole batch.

Keras averages the replicas' losses whatever their numbers of samples. It also clips, accumulates
and checks gradients for overflow before it sums them. Here each loss counts for its samples, the
gradients are summed first, and each replica then runs the optimizer as if it were alone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from ...callbacks.backends import device
from ...callbacks.compat.optimizers import optimizers_of, variables_trained_by, wrapped
from ...callbacks.compat.patches import Patches
from ...callbacks.core.messages import Notices
from ...callbacks.recording.updates import SUMMED_APPLY
from ..compat.private_names import update_each_replica_alone
from .losses import ReplicaLosses


class ReplicaUpdates:
    def __init__(self, model: keras.Model, losses: ReplicaLosses) -> None:
        self._model = model
        self._losses = losses
        self._notices = Notices()
        self._weights: dict[int, tf.Tensor] = {}
        self._weighted: set[tuple[int, int]] = set()
        self._waited = device.buffer((), "float64")

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Change the model's optimizers while its step is traced."""
        with Patches() as patches:
            for outer in optimizers_of(self._model):
                patches.set(outer, "scale_loss", self._weighting(outer, outer.scale_loss))
                patches.set(outer, SUMMED_APPLY, _on_each_device(outer.apply))
                patches.set(outer, "apply", self._summing_first(outer))
                for each in wrapped(outer):
                    update_each_replica_alone(each, patches)
            yield

    def around(self, step: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def weighted_step(batch: Any) -> Any:
            own = self._losses.note(batch)
            (total,) = self._sum([own])
            replicas = tf.distribute.get_strategy().num_replicas_in_sync
            self._weights[device.replica()] = own * replicas / total
            return step(batch)

        return device.plain_python(weighted_step)

    def take_waited_seconds(self) -> tf.Tensor:
        """Return how long this worker's steps have waited in their sums since the last call."""
        seconds = self._waited.get()
        self._waited.set(tf.zeros((), tf.float64))
        return seconds

    def _weighting(self, optimizer: Any, scale_loss: Callable[[Any], Any]) -> Callable[[Any], Any]:
        # On the loss, since synchronized batch norm carries its gradient to the other replicas.
        def weighted(loss: Any) -> Any:
            self._weighted.add((id(optimizer), device.replica()))
            return scale_loss(loss) * tf.cast(self._weights[device.replica()], loss.dtype)

        return device.plain_python(weighted)

    def _summing_first(self, optimizer: Any) -> Callable[..., None]:
        def summed_apply(grads: Sequence[Any], trainable_variables: Any = None) -> None:
            variables = list(trainable_variables or variables_trained_by(optimizer))
            if not optimizer.built:
                optimizer.build(variables)
            own = [tf.convert_to_tensor(g) for g in grads if g is not None]
            key = id(optimizer), device.replica()
            if key not in self._weighted:  # A step of the user's that does not scale its loss.
                self._warn_of_own_loss()
                own = [g * tf.cast(self._weights[device.replica()], g.dtype) for g in own]
            self._weighted.discard(key)
            sums = iter(self._sum(own))
            getattr(optimizer, SUMMED_APPLY)(
                [g if g is None else next(sums) for g in grads], variables
            )

        return device.plain_python(summed_apply)

    def _warn_of_own_loss(self) -> None:
        if not self._losses.is_by_keras:
            self._notices.warn(
                "loss",
                "this train_step does not call compute_loss. Gradients are summed over replicas, "
                "so it must divide its loss by their number, as tf.nn.compute_average_loss does.",
            )

    def _sum(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        if device.is_deterministic():  # TensorFlow then refuses to read the clock.
            return list(tf.distribute.get_replica_context().all_reduce("SUM", tensors))
        with tf.control_dependencies(tensors):
            ready = tf.timestamp()
        with tf.control_dependencies([ready]):
            tensors = [tf.identity(tensor) for tensor in tensors]
        totals: list[tf.Tensor] = tf.distribute.get_replica_context().all_reduce("SUM", tensors)
        if device.replica() == 0:
            with tf.control_dependencies(totals):
                self._waited.add(tf.timestamp() - ready)
        return totals


def _on_each_device(apply: Callable[..., None]) -> Callable[..., None]:
    """Return an `apply` for gradients that have been summed, and need no meeting of replicas."""

    def apply_summed(grads: Sequence[Any], variables: Sequence[Any]) -> None:
        trained = [v for g, v in zip(grads, variables, strict=True) if g is not None]

        def merged(strategy: Any, summed: Any) -> None:
            def update(_: Any, local: Any) -> None:
                apply(local, trained)

            strategy.extended.update(variables[0].value, update, (summed,), group=False)

        present = [each for each in grads if each is not None]
        tf.distribute.get_replica_context().merge_call(merged, (present,))

    return device.plain_python(apply_summed)
