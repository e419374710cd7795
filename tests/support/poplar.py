"""Doubles of the Poplar SDK 3.4's contract. They run on the CPU, one replica after another."""

import enum
import importlib.machinery
import re
import sys
import types

import numpy as np
import tensorflow as tf
from tensorflow.python.distribute.one_device_strategy import OneDeviceExtended
from tensorflow.python.ops.resource_variable_ops import ResourceVariable

from fitrig.callbacks.compat.version import keras


class IPUOutfeedMode(enum.Enum):
    ALL = "all"
    LAST = "get_last"


class IPUOutfeedQueue:
    """`enqueue` is called eagerly, by each replica in turn."""

    replicas = 1

    def __init__(self, outfeed_mode=IPUOutfeedMode.ALL):
        self._outfeed_mode = outfeed_mode
        self._example, self._entries, self._has_run = None, [], False

    @property
    def enqueued(self):
        return self._example is not None

    def trace(self, value):
        self._example = tf.nest.map_structure(np.asarray, value)

    def enqueue(self, value):
        self.trace(value)
        self._entries.append(self._example)
        self._has_run = True

    def dequeue(self):
        if not self.enqueued:
            return []
        last = self._outfeed_mode is IPUOutfeedMode.LAST
        if last and not self._has_run:
            raise tf.errors.FailedPreconditionError(None, None, "The queue has not been executed.")
        assert self._entries or not last, "The SDK would read past the end of its buffer."
        entries, self._entries = self._entries, []
        replicas = [self.replicas] if self.replicas > 1 else []

        def stacked(example, *leaves):
            shape = [len(leaves) // self.replicas, *replicas, *example.shape]
            steps = np.asarray(leaves, example.dtype).reshape(shape)
            return tf.constant(steps[-1] if last else steps)

        return tf.nest.map_structure(stacked, self._example, *entries)


class IPUStrategy(tf.distribute.Strategy):
    def __init__(self):
        super().__init__(OneDeviceExtended(self, "/device:CPU:0"))


class DataHandler(types.SimpleNamespace):
    """Stands for Keras 2.6's class, from which the SDK derives its own."""


class IPUDataHandler(DataHandler):
    pass


class _Loop:
    """What the SDK mixes into a model. The loop's functions and variables have the SDK's names."""

    _asynchronous_callbacks = False
    _accumulation = _stage_count = 1

    def _get_replication_factor(self):
        return IPUOutfeedQueue.replicas

    def set_asynchronous_callbacks(self, asynchronous=False):
        self._asynchronous_callbacks = asynchronous

    def set_pipelining_options(
        self, gradient_accumulation_steps_per_replica, gradient_accumulation_reduction_method="sum"
    ):
        self._accumulation = gradient_accumulation_steps_per_replica

    def get_pipeline_stage_assignment(self):
        return [types.SimpleNamespace(layer=each, pipeline_stage=None) for each in self.layers[1:]]

    def set_pipeline_stage_assignment(self, assignments):
        stages = [assignment.pipeline_stage for assignment in assignments]
        assert stages == sorted(stages)
        self._stage_count = len(set(stages))
        assert IPUConfig.ipus == self._stage_count * IPUOutfeedQueue.replicas

    def _fit_delegate(
        self, x, steps_per_epoch=None, epochs=1, validation_data=None, callbacks=None, verbose=0
    ):
        data_handler = self._handler(x, steps_per_epoch)
        hooks = keras.callbacks.CallbackList(
            callbacks, add_history=True, model=self, epochs=epochs, steps=data_handler.steps
        )
        self.stop_training = False
        hooks.on_train_begin()
        for epoch in range(self._maybe_load_initial_epoch_from_ckpt(0), epochs):
            hooks.on_epoch_begin(epoch)
            logs = self._epoch(data_handler, hooks, "train")
            if validation_data is not None:
                results = self.evaluate(validation_data, callbacks=hooks)
                logs.update({f"val_{key}": value for key, value in results.items()})
            hooks.on_epoch_end(epoch, logs)
        hooks.on_train_end()
        return self.history

    def _evaluate_delegate(self, x, steps=None, callbacks=None, verbose=0):
        data_handler, hooks = self._handler(x, steps), callbacks
        if not isinstance(hooks, keras.callbacks.CallbackList):
            hooks = keras.callbacks.CallbackList(hooks, model=self, steps=data_handler.steps)
        hooks.on_test_begin()
        logs = {key: float(v) for key, v in self._epoch(data_handler, hooks, "test").items()}
        hooks.on_test_end(logs)
        return logs

    fit, evaluate = _fit_delegate, _evaluate_delegate

    def _handler(self, data, batches):
        steps = (batches or len(data)) // self._get_replication_factor()
        batch_size = data.element_spec[0].shape[0]
        assert batch_size is not None
        return IPUDataHandler(batches=iter(data.repeat()), steps=steps, batch_size=batch_size)

    def _epoch(self, handler, hooks, mode):
        length = min(int(self._steps_per_execution), handler.steps)
        assert handler.steps % length == 0
        self.reset_metrics()
        for first in range(0, handler.steps, length):
            getattr(hooks, f"on_{mode}_batch_begin")(first)
            for step in range(first + 1, first + length + 1):
                self._step(handler.batches, mode == "train" and step % self._accumulation == 0)
            logs = {metric.name: metric.result() for metric in self.metrics}
            getattr(hooks, f"on_{mode}_batch_end")(first + length - 1, logs)
        return logs

    def _step(self, batches, updates):
        # Each replica has metrics of its own, and Keras shows the last one's.
        for _ in range(self._get_replication_factor() - 1):
            kept = {id(v): v.numpy() for metric in self.metrics for v in metric.variables}
            self.test_step(next(batches))
            for variable in [v for metric in self.metrics for v in metric.variables]:
                variable.assign(kept.get(id(variable), 0.0))
        self.distribute_strategy.run(
            self.train_step if updates else self.test_step, [next(batches)]
        )


def extend(model):
    object.__setattr__(model, "__class__", type(type(model).__name__, (_Loop, type(model)), {}))
    return model


class IPUConfig:
    ipus = auto_select_ipus = None

    def configure_ipu_system(self):
        IPUConfig.ipus = self.auto_select_ipus


class AdamIpuOptimizer(keras.optimizers.Adam):
    """As in ipu-tensorflow-addons, a subclass of Keras's own."""


def GroupNormalization(groups, beta_initializer, gamma_initializer, name):
    return keras.layers.LayerNormalization(axis=(1, 2, 3), name=name)


class ALSOptimizer(keras.optimizers.Optimizer):
    """Doubles its scale at each update. It holds the real optimizer as `_opt`."""

    def __init__(self, opt, counts_by_itself=False):
        super().__init__("ALSOptimizer")
        self._opt, self._counts_by_itself = opt, counts_by_itself
        self._lsf = tf.Variable(1.0, trainable=False)

    @property
    def loss_scaling_factor(self):
        return tf.convert_to_tensor(self._lsf)

    def apply_gradients(self, grads_and_vars, name=None):
        self._lsf.assign(2 * self._lsf)
        if self._counts_by_itself:
            return self.iterations.assign_add(1)
        return self._opt.apply_gradients(grads_and_vars)

    def get_config(self):
        return {}


def add_module(name, **members):
    module = sys.modules[name] = types.ModuleType(name)
    module.__dict__.update(members, __spec__=importlib.machinery.ModuleSpec(name, None))
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


def install(replicas):
    """Makes the SDK importable, for good. Only for a process of its own."""
    from keras.engine.functional import Functional

    IPUOutfeedQueue.replicas = replicas
    add_module("tensorflow.python.ipu")
    add_module("tensorflow.python.ipu.config", IPUConfig=IPUConfig)
    add_module("tensorflow.python.ipu.ipu_strategy", IPUStrategy=IPUStrategy)
    add_module("tensorflow.python.ipu.ipu_outfeed_queue", IPUOutfeedQueue=IPUOutfeedQueue)
    add_module("ipu_tensorflow_addons")
    add_module("ipu_tensorflow_addons.keras")
    add_module("ipu_tensorflow_addons.keras.layers", GroupNormalization=GroupNormalization)
    add_module("ipu_tensorflow_addons.keras.optimizers", AdamIpuOptimizer=AdamIpuOptimizer)
    build = Functional.__init__

    def build_and_extend(model, *args, **kwargs):
        build(model, *args, **kwargs)
        if isinstance(tf.distribute.get_strategy(), IPUStrategy) and not isinstance(model, _Loop):
            extend(model)

    Functional.__init__ = build_and_extend


def install_popdist(rank, connection):
    """Makes this process one of two instances, with the other at the far end of a connection."""

    def allreduce(value, reduce_op):
        assert value.dtype == tf.float32
        assert reduce_op is tf.distribute.ReduceOp.SUM
        if rank == 0:
            connection.send(value.numpy())
        other = connection.recv()
        if rank == 1:
            connection.send(value.numpy())
        assert other.shape == value.shape
        return value + other

    # Under the SDK's strategy, the host reads a metric's variable by an all-reduce. The double
    # makes the exchange, so that an instance which reads alone falls out of step.
    class SummedOnRead(ResourceVariable):
        def _read_variable_op(self, *arguments, **named):
            if tf.executing_eagerly():
                allreduce(tf.zeros([1, 1, 1]), tf.distribute.ReduceOp.SUM)
            return super()._read_variable_op(*arguments, **named)

    create = ResourceVariable.__init__

    def create_under_the_strategy(variable, *arguments, **named):
        create(variable, *arguments, **named)
        if re.search(r"\b(total|count)(_\d+)?:0$", variable.name):
            variable.__class__ = SummedOnRead

    ResourceVariable.__init__ = create_under_the_strategy
    add_module("popdist", getInstanceIndex=lambda: rank, getNumInstances=lambda: 2)
    if "tensorflow.python.ipu" not in sys.modules:
        add_module("tensorflow.python.ipu")
    add_module("tensorflow.python.ipu.distributed", allreduce=allreduce)
