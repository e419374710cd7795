"""Whether a checkpoint costs more as a run goes on: python benchmarks/long_runs.py

A tiny model, so that all else shows, saves after each of its epochs of one step. Each epoch has
a score and 500 more metrics, which go to `History` and to a `CSVLogger`.
"""

from __future__ import annotations

import logging
import os
import statistics
import time
from typing import Any

from harness import print_table, ratio, scratch_folder

# isort: split
import keras
import numpy as np

from fitrig.callbacks import CallbackFactory

ROUNDS = int(os.environ.get("ROUNDS", "3"))
EARLY, LATE, AROUND = 20, 2000, 10


def costs(retention: dict[str, int]) -> list[list[float]]:
    """Return the milliseconds and the kilobytes of the early save, and of the late one."""
    x, chance = np.ones((4, 4), "float32"), np.random.default_rng(0)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
    model.compile("adam", "mse")
    callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "log_every": 0, **retention})
    saver: Any = callbacks[0].saver
    save, saves = saver.save, []

    def timed_save(**options: Any) -> None:
        """The whole of it: the pause, the write, the scores and retention."""
        started = time.perf_counter()
        save(**options)
        saver.wait()
        saves.append((1e3 * (time.perf_counter() - started), saver._saved[0].stat().st_size / 1e3))

    def add_metrics(epoch: int, logs: dict[str, Any]) -> None:
        logs.update({f"metric_{n}": value for n, value in enumerate(chance.random(500).tolist())})
        logs["val_loss"] = 1 / (1 + epoch)  # Each checkpoint is the best so far.

    saver.save = timed_save
    mine = [keras.callbacks.LambdaCallback(on_epoch_end=add_metrics)]
    mine.append(keras.callbacks.CSVLogger("log.csv"))
    model.fit(x, x, epochs=LATE + AROUND, verbose=0, callbacks=[*mine, *callbacks])
    return [np.median(saves[at - AROUND : at + AROUND], axis=0).tolist() for at in (EARLY, LATE)]


def main() -> None:
    logging.getLogger("logging_callback").setLevel(logging.WARNING)
    rows = []
    for retention in ({}, {"keep_last": 300, "keep_best": 3}):
        rounds = []
        for _ in range(ROUNDS):
            with scratch_folder():
                rounds.append(costs(retention))
        name = ", ".join(f"`{key}: {value}`" for key, value in retention.items()) or "All"
        for unit, (early, late) in zip(("ms", "kB"), np.transpose(rounds), strict=True):
            medians = (f"{statistics.median(each):.1f} {unit}" for each in (early, late))
            rows.append([name, *medians, ratio(late, early)])
    print_table(["Kept", f"Save {EARLY}", f"Save {LATE:,}", "Ratio (quartiles)"], rows)


if __name__ == "__main__":
    main()
