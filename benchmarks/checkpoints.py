"""What a checkpoint of ResNet-50 with Adam costs training: python benchmarks/checkpoints.py"""

from __future__ import annotations

import os
import shutil
import statistics
import threading
import time
from collections.abc import Callable
from typing import Any

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import keras
import numpy as np
import psutil

from fitrig.callbacks import CheckpointCallback

ROUNDS = int(os.environ.get("ROUNDS", "5"))
SAVES = 4
PERIOD = 10  # Enough steps for a write to end well before the next.


class Timeline(keras.callbacks.Callback):
    """Stands first, and notes when each step begins and when Keras's first callback hears of it."""

    def __init__(self) -> None:
        super().__init__()
        self.begins: list[float] = []
        self.ends: list[float] = []

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        self.begins.append(time.perf_counter())

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.ends.append(time.perf_counter())


class Case:
    """One way to save, with what each of its saves cost, in seconds."""

    def __init__(self, model: keras.Model, make: Callable[[], Any]) -> None:
        self._model, self._make = model, make
        self.first_pauses: list[float] = []
        self.pauses: list[float] = []

    def __call__(self) -> float:
        """Return the whole delay of a save: its period, less as many undisturbed steps."""
        timeline, steps = Timeline(), PERIOD * (SAVES + 2) - 1
        x = np.random.default_rng(0).random((2 * steps, 32, 32, 3), "float32")
        self._model.fit(x, np.zeros(len(x)), 2, verbose=0, callbacks=[timeline, self._make()])
        shutil.rmtree("saved")
        gaps = np.subtract(timeline.begins[1:], timeline.ends[:-1])
        durations = np.diff(timeline.begins)
        first = int(np.argmax(gaps[:PERIOD]))
        saves = range(first + PERIOD, len(gaps) - PERIOD + 1, PERIOD)
        self.first_pauses.append(gaps[first])
        self.pauses.append(statistics.median(gaps[at] for at in saves))
        return statistics.median(
            durations[at : at + PERIOD].sum()
            - PERIOD * durations[at + PERIOD - 2 : at + PERIOD].mean()
            for at in saves
        )


def resident_memory(work: Callable[[], Any]) -> Any:
    """Return the median and the peak while `work` runs."""
    process, samples, done = psutil.Process(), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    work()
    done.set()
    watcher.join()
    return np.array([np.median(samples), max(samples)])


def main() -> None:
    model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=10)
    model.compile(keras.optimizers.Adam(1e-5), "sparse_categorical_crossentropy")
    x = np.random.default_rng(0).random((24, 32, 32, 3), "float32")

    def train(period: int) -> None:
        callback = CheckpointCallback(period, 0, "saved")
        model.fit(x, np.zeros(len(x)), 2, verbose=0, callbacks=[callback])

    train(0)
    state = sum(np.prod(v.shape) * 4 for v in (*model.variables, *model.optimizer.variables))
    without = resident_memory(lambda: train(0))
    median, peak = (resident_memory(lambda: train(2)) - without) / state
    print(
        f"State: {state / 1e6:.0f} MB. Extra memory: {median:.2f} times that, {peak:.2f} at peak.\n"
    )

    stock = keras.callbacks.ModelCheckpoint
    cases = {
        "fitrig": Case(model, lambda: CheckpointCallback(PERIOD, 0, "saved")),
        "ModelCheckpoint": Case(
            model,
            lambda: stock("saved/{batch}.weights.h5", save_weights_only=True, save_freq=PERIOD),
        ),
    }
    ours, theirs = cases.values()
    our_delays, their_delays = interleaved(cases, ROUNDS).values()
    print_table(
        ("Milliseconds a save", *cases, "Ratio (quartiles)"),
        [
            (name, *(f"{statistics.median(each) * 1e3:,.0f}" for each in pair), ratio(*pair))
            for name, pair in {
                "Pause": (ours.pauses[1:], theirs.pauses[1:]),
                "Whole delay": (our_delays, their_delays),
                "Pause of a fit's first save": (ours.first_pauses[1:], theirs.first_pauses[1:]),
            }.items()
        ],
    )


if __name__ == "__main__":
    with scratch_folder():
        main()
