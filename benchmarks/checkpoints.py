"""What a checkpoint costs training, with Adam, on the back end that KERAS_BACKEND names.

python benchmarks/checkpoints.py [resnet | large]
"""

from __future__ import annotations

import importlib.util
import os
import shutil
import statistics
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import keras
import numpy as np
import psutil
from models import MODELS, Recipe, compiled

from fitrig.callbacks import CheckpointCallback

ROUNDS = int(os.environ.get("ROUNDS", "3"))
SAVES = 3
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

    def __init__(self, model: keras.Model, recipe: Recipe, make: Callable[[], Any]) -> None:
        self._model, self._recipe, self._make = model, recipe, make
        self.preparations: list[float] = []
        self.first_pauses: list[float] = []
        self.pauses: list[float] = []

    def __call__(self) -> float:
        """Return the whole delay of a save: its period, less as many undisturbed steps."""
        timeline, steps = Timeline(), PERIOD * (SAVES + 2) - 1
        data, callbacks = self._recipe.samples(steps), [timeline, self._make()]
        self._model.fit(*data, self._recipe.batch, verbose=0, callbacks=callbacks)
        shutil.rmtree("saved")
        gaps = np.subtract(timeline.begins[1:], timeline.ends[:-1])
        durations = np.diff(timeline.begins)
        first = 1 + int(np.argmax(gaps[1:PERIOD]))
        self.preparations.append(gaps[0])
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


def main(recipe: Recipe) -> None:
    model, data = compiled(recipe, 1, keras.optimizers.Adam(1e-5)), recipe.samples(12)

    def train(period: int) -> None:
        callback = CheckpointCallback(period, 0, "saved")
        model.fit(*data, recipe.batch, verbose=0, callbacks=[callback])

    train(0)
    state = sum(np.prod(v.shape) * 4 for v in (*model.variables, *model.optimizer.variables))
    without = resident_memory(lambda: train(0))
    median, peak = (resident_memory(lambda: train(2)) - without) / state
    print(
        f"State: {state / 1e6:.0f} MB. Extra memory: {median:.2f} times that, {peak:.2f} at peak.\n"
    )

    shutil.rmtree("saved")
    ways = {
        "fitrig": lambda: CheckpointCallback(PERIOD, 0, "saved"),
        "ModelCheckpoint": lambda: keras.callbacks.ModelCheckpoint(
            "saved/{batch}.weights.h5", save_weights_only=True, save_freq=PERIOD
        ),
    }
    if importlib.util.find_spec("orbax"):
        ways["OrbaxCheckpoint"] = lambda: keras.callbacks.OrbaxCheckpoint(
            os.path.abspath("saved"), save_freq=PERIOD, max_to_keep=None
        )
    cases = {name: Case(model, recipe, make) for name, make in ways.items()}
    delays = interleaved(cases, ROUNDS)
    measures = {
        "Pause": [case.pauses[1:] for case in cases.values()],
        "Whole delay": list(delays.values()),
        "Pause of a fit's first save": [case.first_pauses[1:] for case in cases.values()],
        "That, with the pause after the first step": [
            np.add(case.first_pauses, case.preparations)[1:] for case in cases.values()
        ],
    }
    print_table(
        ("Milliseconds a save", *cases, "Over the best peer's (quartiles)"),
        [
            (
                name,
                *(f"{statistics.median(each) * 1e3:,.0f}" for each in (ours, *peers)),
                ratio(ours, min(peers, key=statistics.median)),
            )
            for name, (ours, *peers) in measures.items()
        ],
    )


if __name__ == "__main__":
    print(f"Keras {keras.__version__} on {keras.backend.backend()}\n")
    with scratch_folder():
        main(MODELS[sys.argv[1] if sys.argv[1:] else "resnet"])
