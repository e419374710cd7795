"""What describing a call costs its first epoch, on the back end that KERAS_BACKEND names.

python benchmarks/describing.py
"""

from __future__ import annotations

import contextlib
import os
import shutil
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import keras
import numpy as np

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.compat.inputs import describing

ROUNDS = int(os.environ.get("ROUNDS", "11"))
SAMPLES = 60_000


def first_epoch(model: keras.Model, data: Any, run_dir: str, hashes: bool) -> Callable[[], float]:
    def train() -> float:
        callbacks = CallbackFactory.from_hyperparams({"run_dir": run_dir, "log_every": 0})
        no_hash = mock.patch.object(describing, "fingerprint_of_samples", return_value="")
        with contextlib.nullcontext() if hashes else no_hash, contextlib.redirect_stdout(None):
            started = time.perf_counter()
            model.fit(*data, verbose=0, callbacks=callbacks)
            seconds = time.perf_counter() - started
        shutil.rmtree("runs")
        return seconds

    return train


def main() -> None:
    chance = np.random.default_rng(0)
    data = chance.random((SAMPLES, 784), "float32"), chance.integers(10, size=SAMPLES)
    layers = [keras.layers.Dense(256, "relu"), keras.layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input((784,)), *layers])
    model.compile("adam", "sparse_categorical_crossentropy")
    cases = {
        "no hash": first_epoch(model, data, "runs/a", hashes=False),
        "beside training": first_epoch(model, data, "runs/a", hashes=True),
        "before training, with {id}": first_epoch(model, data, "runs/{id}", hashes=True),
    }
    cases["no hash"]()
    times = interleaved(cases, ROUNDS)
    rows = [
        (name, f"{statistics.median(each):.2f}", ratio(each, times["no hash"]))
        for name, each in times.items()
    ]
    print_table(("The arrays are hashed", "Seconds", "Ratio (quartiles)"), rows)
    started = time.perf_counter()
    describing.describe_arrays(list(data))
    print(
        f"The hash alone takes {time.perf_counter() - started:.3f} s for {data[0].nbytes:,} bytes."
    )


if __name__ == "__main__":
    with scratch_folder():
        main()
