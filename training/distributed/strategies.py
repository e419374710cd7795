"""tf.distribute strategies under which Keras 3 trains as it does on one device."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager.context import context

from ...callbacks.backends.clusters import cluster_of_strategy
from ...callbacks.core.errors import BadInputError
from ...callbacks.core.messages import logger
from ..compat.private_names import patch_models_under
from ..loop.step_functions import on_replicas
from .joining import roll_call
from .placement import Placement, find_placement


class ManyDevices(tf.distribute.MirroredStrategy):  # type: ignore[misc]
    """Several devices of one process."""


class ManyWorkers(tf.distribute.MultiWorkerMirroredStrategy):  # type: ignore[misc]
    """Several processes, each of which waits `timeout_seconds` for the others."""

    timeout_seconds: float

    def reduce(self, reduce_op: Any, value: Any, axis: Any) -> Any:
        """Reduce a value over the workers, with a timeout.

        Keras comes here from Python whenever it reads a metric.
        """
        reduce = functools.partial(super().reduce, reduce_op, value, axis)
        return cluster_of_strategy(self).wait_for(reduce) if tf.executing_eagerly() else reduce()


_joined: list[ManyWorkers] = []


def make_strategy(timeout_seconds: float = 300) -> tf.distribute.Strategy:
    """Return a strategy for the cluster that this process is in, or else for its devices.

        strategy = fitrig.training.make_strategy()
        with strategy.scope():
            model = build_and_compile()
        model.fit(batches, callbacks=CallbackFactory.from_hyperparams({"run_dir": "runs/a"}))

    The cluster is found from TF_CONFIG, Slurm or mpiexec. Call this before anything else uses
    TensorFlow. With one process and one device, it returns TensorFlow's default strategy.

    Args:
        timeout_seconds: How long a worker waits for the others, to start and at any later point.
    """
    if not timeout_seconds > 0:
        raise BadInputError(f"timeout_seconds must be above 0, not {timeout_seconds!r}.")
    return _joined[0] if _joined else strategy_for(find_placement(), timeout_seconds)


def strategy_for(
    placement: Placement, timeout_seconds: float, mirrors: bool = True
) -> tf.distribute.Strategy:
    """Return the strategy for a place in a cluster.

    Without `mirrors`, a lone process leaves its devices to the stages of one model.
    """
    if placement.size > 1:
        _patch_models()
        _joined.append(_join(placement, timeout_seconds))
        return _joined[0]
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    if mirrors and len(devices) > 1:
        _patch_models()
        return ManyDevices([device.name for device in devices])
    return tf.distribute.get_strategy()


def split_the_cpu(replicas: int) -> None:
    """Make the CPU that many devices, unless there are GPUs, each of which is a replica already."""
    if replicas > 1 and not tf.config.get_visible_devices("GPU"):
        parts = [tf.config.LogicalDeviceConfiguration()] * replicas
        tf.config.set_logical_device_configuration(tf.config.get_visible_devices("CPU")[0], parts)


def _join(placement: Placement, timeout_seconds: float) -> ManyWorkers:
    if context()._initialized:
        raise BadInputError(
            "TensorFlow has been used already, and can no longer join a cluster. Call "
            "make_strategy before you make a model, a tensor or a data set."
        )
    if gpus := tf.config.get_visible_devices("GPU"):
        tf.config.set_visible_devices(placement.own_gpus(gpus), "GPU")
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": list(placement.addresses)}),
        task_type="worker",
        task_id=placement.rank,
        rpc_layer="grpc",
    )
    roll_call(placement, timeout_seconds)
    if placement.rank == 0:  # TensorFlow binds to 0.0.0.0, whatever address it is given.
        logger.warning(
            "fitrig: each worker's TensorFlow port, such as %s, is open on every interface, and "
            "whoever reaches it can run code as you. Keep this job behind a firewall.",
            placement.addresses[0].rpartition(":")[2],
        )
    # Not TensorFlow's own timeout: it keeps a thread asleep for each collective until the time is
    # up, and so runs out of threads within seconds.
    strategy = ManyWorkers(resolver)
    strategy.timeout_seconds = timeout_seconds
    return strategy


def _patch_models() -> None:
    patch_models_under((ManyDevices, ManyWorkers), on_replicas, _build_on_a_local_batch)


def _build_on_a_local_batch(
    stock: Callable[..., None], model: Any, iterator: Any = None, data_batch: Any = None
) -> None:
    """Build the model on one replica's batch.

    Keras would take the mean of the workers' batches, whose structure it cannot reduce.
    """
    if iterator is not None:
        cluster = cluster_of_strategy(model.distribute_strategy)
        lengths = cluster.sum(cluster.in_own_place(iterator.num_batches or 0)).astype(int).tolist()
        if len(set(lengths)) > 1:  # Keras would end the epoch on each at its own length.
            raise BadInputError(
                f"The workers' data sets have {lengths} batches, and must have the same number."
            )
    for _, _, batches in iterator or ():
        data_batch = model.distribute_strategy.experimental_local_results(next(batches))[0]
        break
    stock(model, data_batch=data_batch)
