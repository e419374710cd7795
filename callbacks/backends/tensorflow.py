"""TensorFlow, under Keras 3 and Keras 2.6: its device, and its cluster of workers."""

from __future__ import annotations

import contextlib
import math
import threading
import time
from concurrent import futures
from typing import Any, Callable, ContextManager, Iterator, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.distribute_lib import get_update_replica_id
from tensorflow.python.eager.context import context
from tensorflow.python.eager.execute import execute
from tensorflow.python.framework import config
from tensorflow.python.ops import control_flow_util, resource_variable_ops
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

from ..core.cluster import Cluster, Result, padded
from ..core.errors import BadInputError
from .base import Buffer, Device, Function, Tensor

_OBSERVABLE_STRATEGIES = (
    tf.distribute.OneDeviceStrategy,
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
)

_SECONDS_BETWEEN_LOOKS = 0.5
_LOST = (tf.errors.UnavailableError, tf.errors.DeadlineExceededError, tf.errors.AbortedError)


def is_compiling_with_xla() -> bool:
    if tf.executing_eagerly():
        return False
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


class _Variable(Buffer):
    def __init__(self, shape: Sequence[int], dtype: str) -> None:
        # Not `tf.Variable`, which a strategy would mirror: each replica has a buffer of its own.
        with tf.init_scope():
            self._variable = resource_variable_ops.ResourceVariable(
                tf.zeros(shape, dtype), trainable=False, name="fitrig_buffer"
            )
        self._handle, self._dtype = self._variable.handle, self._variable.dtype

    def get(self) -> Tensor:
        return self._variable.read_value()

    def set(self, value: Tensor) -> None:
        self._variable.assign(value, read_value=False)

    def add(self, value: Tensor) -> None:
        self._variable.assign_add(value, read_value=False)

    def set_row(self, index: Tensor, value: Tensor) -> None:
        resource_variable_ops.variable_accessed(self._variable)
        resource_variable_ops.resource_scatter_update(self._handle, index, value)

    def to_host(self) -> Any:
        # Several times as fast as `numpy()` of the variable.
        return resource_variable_ops.read_variable_op(self._handle, self._dtype).numpy()


class TensorFlowDevice(Device):
    end_of_data = (StopIteration, tf.errors.OutOfRangeError)

    def buffer(self, shape: Sequence[int], dtype: str) -> Buffer:
        return _Variable(shape, dtype)

    def detach(self, value: Any, dtype: str | None = None) -> Tensor:
        # Writing to a variable already has no gradient.
        tensor = tf.convert_to_tensor(value)
        return tensor if dtype is None else tf.cast(tensor, dtype)

    def stack(self, scalars: Sequence[Any]) -> Tensor:
        return tf.stack([self.detach(scalar, "float32") for scalar in scalars])

    def norm(self, gradients: Sequence[Tensor]) -> Tensor:
        dense = list(map(self.dense, gradients))
        if is_compiling_with_xla():
            from tensorflow.compiler.tf2xla.python import xla

            # XLA would fuse a second reader of the gradients into the update, and round otherwise.
            if hasattr(xla, "optimization_barrier"):
                dense = xla.optimization_barrier(*dense)
        return tf.sqrt(tf.add_n([2 * tf.nn.l2_loss(tf.cast(g, "float32")) for g in dense]))

    def dense(self, gradient: Tensor) -> Tensor:
        return tf.convert_to_tensor(gradient)

    def stack_tensors(self, tensors: Sequence[Tensor]) -> Tensor:
        return tf.stack(tensors)

    def sum_over_replicas(self, gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
        inside, present = (
            tf.distribute.get_replica_context(),
            [g for g in gradients if g is not None],
        )
        if inside is None or inside.num_replicas_in_sync == 1 or not present:
            return gradients
        sums = iter(inside.all_reduce("SUM", list(map(self.dense, present))))
        return [each if each is None else next(sums) for each in gradients]

    def is_tensor(self, value: Any) -> bool:
        return isinstance(value, tf.Tensor)

    def joined_on_host(self, tensors: Sequence[Tensor]) -> Any:
        if isinstance(tensors[0], np.ndarray):
            return np.concatenate(tensors, axis=None)
        return (tf.concat(tensors, axis=0) if len(tensors) > 1 else tensors[0]).numpy()

    def wait_for(self, tensor: Tensor) -> bool:
        is_elsewhere = self.is_tensor(tensor) and "CPU" not in tensor.backing_device
        if is_elsewhere:
            tensor.numpy()
        return is_elsewhere

    def view(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return value
        if type(value) is resource_variable_ops.ResourceVariable:
            value = resource_variable_ops.read_variable_op(value.handle, value.dtype)
        return np.asarray(tf.convert_to_tensor(value)._numpy())  # `numpy()` would copy.

    def views(self, values: Sequence[Any]) -> Iterator[Any]:
        # One operation for each of a large model's variables takes longer than copying them all.
        plain = [
            value
            for value in values
            if type(value) is resource_variable_ops.ResourceVariable and "CPU:0" in value.device
        ]
        attributes = ("N", len(plain), "dtypes", [v.dtype.as_datatype_enum for v in plain])
        read: dict[int, Any] = {}
        if plain:
            with contextlib.suppress(tf.errors.OpError), tf.device(plain[0].device):
                handles = [variable.handle for variable in plain]
                tensors = execute(b"_ReadVariablesOp", len(plain), handles, attributes, context())
                read = dict(zip(map(id, plain), tensors))
        for value in values:
            yield np.asarray(read[id(value)]._numpy()) if id(value) in read else self.view(value)

    def is_on_an_accelerator(self, value: Any) -> bool:
        return "CPU" not in (getattr(value, "device", "") or "CPU")

    def copies(self, values: Sequence[Any], to_host: bool) -> list[Any]:
        # TensorFlow copies a variable before it writes to memory that a tensor still holds.
        read = [value.read_value() for value in values]
        with tf.device("CPU"):
            return [tf.identity(tensor) for tensor in read] if to_host else read

    def bytes_of(self, value: Any) -> int:
        if not tf.is_tensor(value) or value.dtype == tf.variant:
            return 0
        return int((value.shape.num_elements() or 0) * value.dtype.size)

    def flatten(self, structure: Any) -> list[Any]:
        return list(tf.nest.flatten(structure))

    def unflatten(self, structure: Any, leaves: Sequence[Any]) -> Any:
        return tf.nest.pack_sequence_as(structure, list(leaves))

    def first_rows(self, tensor: Tensor, count: int) -> Tensor:
        rows, shape = tensor[:count], [count, *tensor.shape[1:]]
        padded = tf.pad(rows, [(0, count - tf.shape(rows)[0])] + [(0, 0)] * (len(shape) - 1))
        padded.set_shape(shape)
        return padded

    def length(self, tensor: Tensor) -> Any:
        if tensor.shape[0] is not None:
            return tensor.shape[0]
        return tensor.nrows() if isinstance(tensor, tf.RaggedTensor) else tf.shape(tensor)[0]

    def why_unobservable(self, model: Any) -> str | None:
        strategy = model.distribute_strategy
        if isinstance(strategy, _OBSERVABLE_STRATEGIES) or "Default" in type(strategy).__name__:
            return None
        return f"it runs under {type(strategy).__name__}"

    def threads(self) -> int:
        return int(tf.config.threading.get_intra_op_parallelism_threads()) or super().threads()

    def cpu_kernels(self) -> str:
        return "oneDNN" if IsMklEnabled() else super().cpu_kernels()

    def replicas(self, model: Any) -> int:
        return int(model.distribute_strategy.num_replicas_in_sync)

    def replica(self) -> int:
        inside = tf.distribute.get_replica_context()
        # Between replicas, an update is run for one of them at a time.
        number = get_update_replica_id() if inside is None else getattr(inside, "_replica_id", 0)
        return int(number or 0)

    def on_each_replica(self, value: Any) -> Sequence[Any]:
        return value.values if isinstance(value, tf.distribute.DistributedValues) else ()

    def scope(self) -> Any:
        return None if tf.executing_eagerly() else tf.compat.v1.get_default_graph()

    def after(self, tensors: Sequence[Tensor]) -> ContextManager[Any]:
        ordered: ContextManager[Any] = tf.control_dependencies(list(tensors))
        return ordered

    def plain_python(self, function: Function) -> Function:
        # Unlike `do_not_convert`, this mark leaves AutoGraph on for the user's code below.
        function.__dict__["autograph_info__"] = None
        return function

    def call_users(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        autograph = tf.__internal__.autograph
        status = autograph.control_status_ctx()
        return autograph.tf_convert(function, status, convert_by_default=False)(*args, **kwargs)

    def is_deterministic(self) -> bool:
        return bool(getattr(config, "is_op_determinism_enabled", bool)())  # Not in version 2.6.

    def make_deterministic(self) -> None:
        if not hasattr(tf.config.experimental, "enable_op_determinism"):
            raise BadInputError("deterministic_kernels needs TensorFlow 2.8 or later.")
        tf.config.experimental.enable_op_determinism()

    def accelerators(self) -> list[str]:
        return [
            str(tf.config.experimental.get_device_details(each).get("device_name", each.name))
            for each in tf.config.get_visible_devices()
            if "CPU" not in each.device_type
        ]

    def peak_memory_bytes(self) -> int | None:
        names = [gpu.name for gpu in tf.config.list_logical_devices("GPU")]
        return max(
            (int(tf.config.experimental.get_memory_info(name)["peak"]) for name in names),
            default=None,
        )


class StrategyCluster(Cluster):
    reduces_logs = reading_metrics_reduces = True

    def __init__(self, strategy: Any) -> None:
        super().__init__(strategy.extended._id_in_cluster, strategy.extended._num_workers)
        self.timeout_seconds = getattr(strategy, "timeout_seconds", None) or math.inf
        self._strategy = strategy
        self._function = tf.function(self._reduce, autograph=False)
        self._by_length: dict[int, Any] = {}

    def wait_for(self, call: Callable[[], Result], progress: Callable[[], Any] = int) -> Result:
        try:
            return call() if self.timeout_seconds == math.inf else self._watch(call, progress)
        except tf.errors.OpError as error:
            is_aborted = isinstance(error, _LOST) or "Collective ops is aborted" in error.message
            if not is_aborted or isinstance(error, tf.errors.InvalidArgumentError):
                raise
            raise self.lost("has died, or cannot be reached") from error

    def _watch(self, call: Callable[[], Result], progress: Callable[[], Any]) -> Result:
        """Call a function that runs a collective, with a timeout.

        A thread that waits inside TensorFlow cannot be woken, so another thread makes the call.
        """
        outcome: futures.Future[Result] = futures.Future()

        def run() -> None:
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(error)

        threading.Thread(target=run, name="fitrig-collective", daemon=True).start()
        seen, seen_at = None, time.monotonic()
        while not futures.wait([outcome], _SECONDS_BETWEEN_LOOKS).done:
            present = progress()
            if present != seen:
                seen, seen_at = present, time.monotonic()
            elif time.monotonic() - seen_at > self.timeout_seconds:
                raise self.lost(f"has not answered for {self.timeout_seconds:g} s")
        return outcome.result()

    def _sum(self, vector: Any) -> Any:
        # A collective has one shape for good, and each new one takes memory that is never freed.
        longer = padded(vector)
        length = len(longer)
        if length not in self._by_length:
            spec = tf.TensorSpec([length], tf.float64)
            self._by_length[length] = self._function.get_concrete_function(spec)
        function, argument = self._by_length[length], tf.constant(longer)
        return self.wait_for(lambda: function(argument)).numpy()[: len(vector)]

    def _reduce(self, vector: Any) -> Any:
        per_worker = len(self._strategy.extended.worker_devices)

        def on_one_device(replica: Any) -> Any:
            is_first = replica.replica_id_in_sync_group % per_worker == 0
            return vector if is_first else tf.zeros_like(vector)

        values = self._strategy.experimental_distribute_values_from_function(on_one_device)
        return self._strategy.reduce("SUM", values, axis=None)
