"""The part of crashes.py that stops a plain `model.fit`. It starts this once for each back end.

KERAS_BACKEND=jax python benchmarks/crashes_of_fit.py KILLS ROUNDS SEED
"""

from __future__ import annotations

import logging
import multiprocessing
import os
import random
import signal
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import keras
import numpy as np

from fitrig.callbacks import CallbackFactory

BACKEND = keras.backend.backend()
FORK = multiprocessing.get_context("fork")
EPOCHS, STEPS_PER_EPOCH, PERIOD = 4, 250, 30
# What the victim tells its parent: the step at which it began, and the last that it has trained.
BEGAN_AT, REACHED = FORK.RawValue("q"), FORK.RawValue("q")
SECONDS = FORK.RawValue("d")


class Tell(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.before = epoch * STEPS_PER_EPOCH

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        REACHED.value = self.before + batch + 1
        if BEGAN_AT.value < 0:
            BEGAN_AT.value = self.before + batch


def with_fitrig(folder: str) -> list[Any]:
    settings = {"run_dir": folder, "resume": True, "checkpoint_every": PERIOD, "keep_last": 2}
    return CallbackFactory.from_hyperparams(settings)


def with_backup(folder: str) -> list[Any]:
    return [keras.callbacks.BackupAndRestore(f"{folder}/backup", PERIOD, double_checkpoint=True)]


def script(folder: str, callbacks: Callable[[str], list[Any]]) -> None:
    keras.utils.set_random_seed(0)
    x, y = np.random.normal(size=(2500, 16)).astype("float32"), np.random.randint(0, 4, 2500)
    layers = [keras.layers.Dense(32, "relu"), keras.layers.Dropout(0.2), keras.layers.Dense(4)]
    model = keras.Sequential([keras.Input((16,)), *layers])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    arguments = {"batch_size": 8, "epochs": EPOCHS, "validation_split": 0.2, "verbose": 0}
    model.fit(x, y, callbacks=[Tell(), *callbacks(folder)], **arguments)
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "weights").write_bytes(b"".join(each.tobytes() for each in model.get_weights()))


def start(work: Callable[[], None]) -> Any:
    def quietly() -> None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 - for the child's whole life
        logging.getLogger("fitrig").addFilter(lambda record: "received" not in record.msg)
        work()

    BEGAN_AT.value = -1
    child = FORK.Process(target=quietly)
    child.start()
    return child


def until_training(child: Any) -> None:
    while child.is_alive() and BEGAN_AT.value < 0:
        time.sleep(0.002)


def kill_runs(
    kills: int, callbacks: Callable[[str], list[Any]], chance: random.Random
) -> tuple[list[str], dict[int, list[int]]]:
    """Resume runs until they end. Return their folders, and the steps that each signal cost."""
    begun = time.monotonic()
    child = start(partial(script, "stock", lambda folder: []))
    until_training(child)
    starting = time.monotonic() - begun
    child.join()
    training = time.monotonic() - begun - starting
    folders: list[str] = []
    repeated: dict[int, list[int]] = {signal.SIGKILL: [], signal.SIGTERM: []}
    while kills:
        folders.append(f"{callbacks.__name__}_{len(folders)}")
        stopped_by, stopped_at = None, 0
        while not Path(folders[-1], "weights").exists():
            child, number = start(partial(script, folders[-1], callbacks)), None
            if kills and chance.random() < 0.1:  # While it starts, or resumes.
                child.join(chance.uniform(0, starting))
            else:
                until_training(child)
                child.join(chance.uniform(0, training / 2) if kills else None)
            if child.is_alive():
                number = chance.choice(list(repeated))
                os.kill(child.pid, number)
                child.join()
            if child.exitcode not in (0, -signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM):
                Path(folders[-1], "weights").write_bytes(b"")  # It cannot resume, and so is lost.
                break
            kills -= bool(child.exitcode)
            if BEGAN_AT.value >= 0:
                if stopped_by is not None:
                    repeated[stopped_by].append(stopped_at - BEGAN_AT.value)
                stopped_by, stopped_at = number, REACHED.value
    return folders, repeated


def show_kills(kills: int, seed: int) -> None:
    start(partial(script, "unbroken", with_fitrig)).join()
    rows = []
    for name, callbacks, count in (
        ("fitrig", with_fitrig, kills),
        ("BackupAndRestore", with_backup, kills // 4),
    ):
        folders, repeated = kill_runs(count, callbacks, random.Random(seed))
        same = [is_same(each, "stock", "weights") for each in folders]
        if callbacks is with_fitrig:
            same += [is_same(each, "unbroken", "steps.jsonl") for each in folders]
            if not all(same) or any(repeated[signal.SIGTERM]):
                sys.exit(f"LOST: a run ended differently, or repeated steps: {same}, {repeated}")
        costs = [
            f"{statistics.mean(each):.1f} (at most {max(each)})" if each else ""
            for each in repeated.values()
        ]
        lost = sum(not Path(each, "weights").stat().st_size for each in folders)
        exact = f"{sum(same[: len(folders)])} of {len(folders)}"
        rows.append(
            [BACKEND, name, count, exact + f", {lost} unable to resume" * bool(lost), *costs]
        )
    repeats = [f"Steps repeated after {each}" for each in ("SIGKILL", "SIGTERM")]
    print_table(["Back end", "Callbacks", "Kills", "Runs with stock's weights", *repeats], rows)


def is_same(first: str, second: str, name: str) -> bool:
    return Path(first, name).read_bytes() == Path(second, name).read_bytes()


def long_run(folder: str, epoch_length: int, stop_at: int | None) -> None:
    """Train up to a step and stop there or, with None, resume and time the first execution."""
    x = np.random.default_rng(0).random((epoch_length * 32, 4), "float32")
    keras.utils.set_random_seed(0)
    data: tuple[Any, ...] = x, x[:, 0], 32
    if folder.startswith("tf.data"):
        import tensorflow as tf

        samples = tf.data.Dataset.from_tensor_slices(x).shuffle(1000)
        data = (samples.map(lambda row: (row * 2, row[0])).batch(32).prefetch(2),)
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
    fused = 1 if BACKEND == "torch" else 20
    model.compile("sgd", "mse", steps_per_execution=fused)
    if stop_at and BACKEND == "torch":  # Only the place matters, and real steps take minutes.
        model.train_step = lambda batch: {"loss": 0.0}
    steps = iter(range(fused, sys.maxsize, fused))

    def after_execution(batch: int, logs: Any) -> None:
        if stop_at is None:
            SECONDS.value = time.perf_counter() - begun
            os._exit(0)
        if next(steps) == stop_at:
            signal.raise_signal(signal.SIGTERM)

    class Hook(keras.callbacks.Callback):
        on_train_batch_end = staticmethod(after_execution)

    begun = time.perf_counter()
    settings = {"run_dir": folder, "resume": True, "checkpoint_every": 0, "log_every": 0}
    settings.update(per_step=["loss"], allow_changes=["model"] * (BACKEND == "torch"))
    callbacks = [Hook(), *CallbackFactory.from_hyperparams(settings)]
    model.fit(*data, epochs=1000, verbose=0, callbacks=callbacks)


def resume_seconds(folder: str, epoch_length: int) -> float:
    child = start(partial(long_run, folder, epoch_length, None))
    child.join()
    if child.exitcode:
        sys.exit(f"LOST: a resume ended with {child.exitcode}")
    return float(SECONDS.value)


def show_resume_times(rounds: int) -> None:
    rows = []
    kinds, steps = os.environ.get("INPUTS", "arrays tf.data").split(), (100, 100_000)
    inputs = [(kind, length) for kind in kinds for length in (101_000, 120)]
    runs = [start(partial(long_run, f"{k}_{n}_{at}", n, at)) for k, n in inputs for at in steps]
    for child in runs:
        child.join()
    for kind, length in inputs:
        folders = [f"{kind}_{length}_{step}" for step in steps]
        cases = {folder: partial(resume_seconds, folder, length) for folder in folders}
        early, late = interleaved(cases, rounds).values()
        medians = (f"{statistics.median(each):.2f}" for each in (early, late))
        rows.append([BACKEND, kind, f"{length:,}", *medians, ratio(late, early)])
    seconds = ["Seconds at step 100", "At step 100,000", "Ratio (quartiles)"]
    print_table(["Back end", "Input", "Steps an epoch", *seconds], rows)


if __name__ == "__main__":
    kills, rounds, seed = map(int, sys.argv[1:])
    with scratch_folder():
        if kills:
            show_kills(kills, seed)
        if rounds:
            show_resume_times(rounds)
