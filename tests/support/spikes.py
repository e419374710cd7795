"""A regression with bad batches, and the same without them, which stock Keras trains."""

import functools

import numpy as np
import pytest

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.version import BACKEND, keras
from tests.support.files import read_rows
from tests.support.resuming import can_fuse

BATCH, BATCHES = 4, 30
COUNT = BATCH * BATCHES
X = np.random.RandomState(0).normal(size=(COUNT, 4)).astype("float32")
Y = (X.sum(axis=1, keepdims=True) + np.random.RandomState(1).normal(size=(COUNT, 1))).astype("f")


def samples_of(*batches):
    """Batches are counted from 1, as steps are."""
    return [(batch - 1) * BATCH + at for batch in batches for at in range(BATCH)]


def spoilt(labels=(), nan=(), count=COUNT):
    """Returns the data with huge labels in some batches, and a NaN input in others."""
    x, y = X[:count].copy(), Y[:count].copy()
    y[samples_of(*labels)] = 1000
    x[samples_of(*nan)[1::BATCH], 0] = np.nan
    return x, y


def without(*batches, count=COUNT):
    return tuple(np.delete(array[:count], samples_of(*batches), axis=0) for array in (X, Y))


def new_model(fused=1, optimizer=None, **compile_arguments):
    """Has state of every kind. On PyTorch, its dropout draws from the global generator."""
    if fused > 1 and not can_fuse():
        pytest.skip("this Keras fuses no steps on PyTorch")
    keras.utils.set_random_seed(7)
    layers = [
        keras.layers.Dense(6, "tanh", name="hidden"),
        keras.layers.Dropout(0.2),
        keras.layers.BatchNormalization(),
        keras.layers.Dense(1, name="out"),
    ]
    model = keras.Sequential([keras.Input((4,)), *layers])
    optimizer = optimizer or keras.optimizers.Adam(0.01)
    model.compile(optimizer, "mse", steps_per_execution=fused, **compile_arguments)
    return model


@functools.lru_cache(maxsize=None)
def _shared(fused):
    model = new_model(fused)
    model.optimizer.build(model.trainable_variables)
    return model, [(v, np.array(v.numpy())) for v in (*model.variables, *model.optimizer.variables)]


def as_new(fused=1):
    """Returns one `new_model` again and again, since compiling is most of a tiny run's time."""
    model, first_values = _shared(fused)
    for variable, value in first_values:
        variable.assign(value)
    if BACKEND != "tensorflow":
        model._symbolic_build(data_batch=(X[:1], Y[:1]))
    keras.utils.set_random_seed(7)
    return model


def in_batches(x, y):
    return [(x[at : at + BATCH], y[at : at + BATCH]) for at in range(0, len(x), BATCH)]


class Batches(getattr(keras.utils, "PyDataset", object)):
    def __init__(self, x, y, **workers):
        super().__init__(**workers)
        self.batches = in_batches(x, y)

    def __len__(self):
        return len(self.batches)

    def __getitem__(self, index):
        return self.batches[index]


def given_as(kind, x, y):
    """Returns the arguments of `fit` for one kind of input."""
    if kind == "arrays":
        return {"x": x, "y": y, "batch_size": BATCH}
    if kind == "PyDataset":
        return {"x": Batches(x, y)}
    if kind == "generator":
        return {"x": (batch for batch in in_batches(x, y) * 3), "steps_per_epoch": 24}
    if kind == "DataLoader":
        import torch

        return {"x": torch.utils.data.DataLoader(list(zip(x, y)), BATCH)}
    import tensorflow as tf

    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(BATCH, kind == "endless tf.data")
    if kind == "endless tf.data":
        return {"x": data.repeat(), "steps_per_epoch": 24}
    return {"x": data.filter(lambda x, y: True) if kind == "tf.data of unknown length" else data}


def train(model, data, *callbacks, run_dir="run", epochs=2, **hyperparams):
    """With no run directory, it runs on stock Keras."""
    if run_dir is not None:
        settings = {"run_dir": run_dir, "on_spike": "skip", "resume": True, "log_every": 7}
        callbacks += tuple(CallbackFactory.from_hyperparams({**settings, **hyperparams}))
    model.fit(**{"shuffle": False, **data}, epochs=epochs, verbose=0, callbacks=list(callbacks))
    return model


def state_of(model):
    variables = (*model.variables, *model.optimizer.variables)
    return [np.asarray(keras.ops.convert_to_numpy(each)).tobytes() for each in variables]


def incidents(*keys, run_dir="run"):
    rows = read_rows(f"{run_dir}/incidents.jsonl")
    return [tuple(row[key] for key in keys) if keys[1:] else row[keys[0]] for row in rows]
