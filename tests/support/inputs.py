"""Each kind of input that `fit` takes, as a function that returns its arguments.

A sample's number is its first feature, times `SCALE`. There are 22, in 6 batches of up to 4.
"""

import importlib.util
import itertools
import random

import numpy as np
import pytest

from fitrig.callbacks.compat.version import BACKEND, keras

COUNT, BATCH, SCALE = 22, 4, 1 / 32
X = np.random.RandomState(0).normal(size=(COUNT, 4)).astype("float32")
X[:, 0] = np.arange(COUNT) * SCALE
Y = np.random.RandomState(1).randint(0, 3, COUNT)
STEPS = -(-COUNT // BATCH)
_loaders = []

needs_torch = pytest.mark.skipif(
    BACKEND == "tensorflow" and not importlib.util.find_spec("torch"),
    reason="`make test-backends` runs this",
)


def noisy(x, generator=np.random):
    """Augments all but the feature that numbers the sample."""
    noise = generator.normal(0, 0.1, x.shape).astype("float32")
    noise[..., 0] = 0
    return x + noise


def arrays(**more):
    return {"x": X, "y": Y, "batch_size": BATCH, **more}


class Batches(getattr(keras.utils, "PyDataset", object)):
    """Shuffles its own order after each epoch, from the global generator or one of its own."""

    def __init__(self, reshuffles=False, augments=False, seed=None, endless=False, **workers):
        super().__init__(**workers)
        self.generator = None if seed is None else np.random.default_rng(seed)
        self.reshuffles, self.augments, self.endless = reshuffles, augments, endless
        self.order, self.asked = np.arange(COUNT), []

    @property
    def num_batches(self):
        return None if self.endless else STEPS

    def __getitem__(self, index):
        self.asked.append(index)
        start = index * 3 % (COUNT - BATCH) if self.endless else index * BATCH
        chosen = self.order[start : start + BATCH]
        x = noisy(X[chosen], self.generator or np.random) if self.augments else X[chosen]
        return x, Y[chosen]

    def on_epoch_end(self):
        if self.reshuffles:
            (self.generator or np.random).shuffle(self.order)


def py_dataset(shuffle=True, **settings):
    return {"x": Batches(**settings), "shuffle": shuffle}


def stream(augments=False, shuffles=False, passes=None):
    for _ in itertools.islice(itertools.count(), passes):
        order = random.sample(range(COUNT), COUNT) if shuffles else range(COUNT)
        for start in range(0, COUNT - BATCH, BATCH):
            chosen = list(order[start : start + BATCH])
            yield noisy(X[chosen]) if augments else X[chosen], Y[chosen]


def generator(**settings):
    return {"x": stream(**settings), "shuffle": False}


def tf_data(*stages, drop_remainder=False):
    """The stages are names of the functions below, which act on the samples in that order."""
    import tensorflow as tf

    def with_python(x, y):
        return tf.ensure_shape(tf.numpy_function(noisy, [x], tf.float32), x.shape), y

    known = {
        "shuffle": lambda data: data.shuffle(COUNT),
        "cache": lambda data: data.cache(),
        "twice": lambda data: data.repeat(2),
        "repeat": lambda data: data.repeat(),
        "unknown_length": lambda data: data.filter(lambda x, y: True),
        "python": lambda data: data.map(with_python),
        "layer": lambda data: data.map(_with_a_seed_variable(tf)),
    }
    data = tf.data.Dataset.from_tensor_slices((X, Y))
    for stage in stages:
        data = known[stage](data)
    return {"x": data.batch(BATCH, drop_remainder).prefetch(2), "shuffle": False}


def _with_a_seed_variable(tf):
    seeds = tf.random.Generator.from_seed(3)
    return lambda x, y: (x + seeds.normal((4,), 0, 0.1) * [0, 1, 1, 1], y)


class Samples:
    def __init__(self, augments=False):
        self.augments, self.asked = augments, []

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        self.asked.append(index)
        return noisy(X[index]) if self.augments else X[index], Y[index]

    def __repr__(self):
        return "Samples()"


class CountingSampler:
    """Gives each of its iterations another order."""

    iterations = 0

    def __len__(self):
        return COUNT

    def __iter__(self):
        self.iterations += 1
        return iter(np.random.RandomState(self.iterations).permutation(COUNT).tolist())


def loader(augments=False, seed=None, stateful=False, iterable=False, **settings):
    import torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((X[index], Y[index]) for index in torch.randperm(COUNT).tolist())

    torch.manual_seed(random.getrandbits(32))  # Keras seeds it on its own back end only.
    kind = torch.utils.data.DataLoader
    if stateful:
        from torchdata.stateful_dataloader import StatefulDataLoader as kind
    if seed is not None:
        settings["generator"] = torch.Generator().manual_seed(seed)
    shuffle = not iterable and "sampler" not in settings
    while _loaders:  # The garbage collector would wait five seconds for each worker.
        workers = getattr(_loaders.pop(), "_iterator", None)
        getattr(workers, "_shutdown_workers", lambda: None)()
    data = kind(Stream() if iterable else Samples(augments), BATCH, shuffle, **settings)
    _loaders.append(data)
    return {"x": data, "shuffle": False}


def grain_data(kind):
    import grain

    if kind == "loader":
        sampler = grain.samplers.IndexSampler(COUNT, shuffle=True, seed=1, num_epochs=1)
        batching = [grain.transforms.Batch(BATCH)]
        data = grain.DataLoader(data_source=Samples(), sampler=sampler, operations=batching)
        return {"x": data, "shuffle": False}
    data = grain.MapDataset.source(Samples()).shuffle(1).random_map(_noisy_sample, seed=2)
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    data = data.repeat().to_iter_dataset(options) if kind == "endless" else data
    return {"x": data.batch(BATCH), "shuffle": False}


def _noisy_sample(sample, generator):
    return noisy(sample[0], generator), sample[1]
