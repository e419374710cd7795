"""A run's place on an S3 server, and ways to steer a run that trains there."""

import os
import time
from pathlib import Path
from unittest import mock

import numpy as np

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.buckets.run import run_directory
from fitrig.callbacks.compat.version import keras
from tests.support.files import step_in_name
from tests.support.models import constant_model


class Bucket:
    def __init__(self, server):
        import fsspec

        self.server, self.url = server, server.new_url()
        self.settings = {"run_dir": self.url, "storage_options": server.options}
        self.store = fsspec.filesystem("s3", use_listings_cache=False, **server.options)

    def listed(self, **settings):
        return CallbackFactory.from_hyperparams({**self.settings, **settings})

    def read(self):
        run = run_directory(self.url, self.server.options)
        run.refresh(all_logs=True)
        return run

    def steps(self):
        keys = (key for key in self.server.keys(self.url) if "/checkpoints/" in key)
        return sorted(step_in_name(Path(key)) for key in keys)


def count_to(epochs, callbacks):
    """Each epoch is one step, which adds 1 to the weight. The validation wants that to be 2."""
    model = constant_model(optimizer=keras.optimizers.SGD(1.0))
    model.set_weights([np.zeros((1, 1))])
    more = {"validation_data": (np.ones((1, 1)), np.full(1, 2.0)), "verbose": 0}
    model.fit(np.ones((1, 1)), np.full(1, 99.0), epochs=epochs, callbacks=callbacks, **more)


def on_another_machine(name="elsewhere"):
    return mock.patch.dict(os.environ, FITRIG_WORK_DIR=name)


def at_step(step, action):
    callback = keras.callbacks.Callback()
    callback.on_train_batch_begin = lambda batch, logs=None: batch == step and action()
    return callback


def wait_until(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)
