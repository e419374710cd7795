"""How fast a sweep validates a checkpoint, beside `load_weights` and `evaluate`; and its memory.

It measures the back end that KERAS_BACKEND names. Arguments choose among `mlp`, `cnn`, `resnet`,
`growth` and `memory`.
"""

from __future__ import annotations

import os
import shutil
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import keras
import numpy as np
import psutil

import fitrig.training
from fitrig.callbacks import CheckpointCallback

ROUNDS = int(os.environ.get("ROUNDS", "3"))
BACKEND = keras.backend.backend()


def mlp() -> keras.Model:
    layers = [keras.layers.Flatten(), keras.layers.Dense(64, "relu"), keras.layers.Dense(10)]
    return compiled(keras.Sequential([keras.Input((28, 28, 1)), *layers]))


def small_cnn() -> keras.Model:
    layers: list[keras.Layer] = [keras.Input((28, 28, 1))]
    for filters in (16, 32):
        layers += [keras.layers.Conv2D(filters, 3, activation="relu"), keras.layers.MaxPool2D()]
    return compiled(keras.Sequential([*layers, keras.layers.Flatten(), keras.layers.Dense(10)]))


def resnet() -> keras.Model:
    return compiled(
        keras.applications.ResNet50(
            weights=None, input_shape=(32, 32, 3), classes=10, classifier_activation=None
        )
    )


def compiled(model: keras.Model) -> keras.Model:
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(1e-4), loss, metrics=["accuracy"])
    return model


def images(model: keras.Model, count: int) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    return random.random((count, *model.input_shape[1:]), "float32"), random.integers(0, 10, count)


def trained(model: keras.Model, checkpoints: int, folder: str) -> list[Path]:
    saver = CheckpointCallback(1, checkpoint_dir=folder)
    model.fit(*images(model, 4 * checkpoints), batch_size=4, callbacks=[saver], verbose=0)
    return sorted(Path(folder).iterdir())


class Marks(keras.callbacks.Callback):
    """Takes a measurement after each evaluation."""

    def __init__(self, measure: Callable[[], float]) -> None:
        super().__init__()
        self.measure, self.marks = measure, []

    def on_test_end(self, logs: Any = None) -> None:
        self.marks.append(self.measure())


def forward_passes(model: keras.Model, x: Any, batch: int) -> Callable[[], float]:
    """Return a function that times the model alone, on batches that are already on the device."""
    batches = [keras.ops.convert_to_tensor(x[at : at + batch]) for at in range(0, len(x), batch)]
    if BACKEND == "tensorflow":
        import tensorflow as tf

        step = tf.function(model)
        run = tf.function(lambda batches: [step(each) for each in batches])
    elif BACKEND == "jax":
        import jax

        step = jax.jit(lambda state, each: model.stateless_call(*state, each)[0])

        def run(batches: list) -> Any:
            groups = (model.trainable_variables, model.non_trainable_variables)
            state = [[variable.value for variable in group] for group in groups]
            return jax.block_until_ready([step(state, each) for each in batches])
    else:
        import torch

        run = torch.no_grad()(lambda batches: [model(each) for each in batches][-1].cpu())

    def timed() -> float:
        started = time.perf_counter()
        for _ in range(3):
            run(batches)
        return (time.perf_counter() - started) / 3

    return timed


def speed(name: str, make: Callable[[], keras.Model], samples: int, batch: int, files: int) -> list:
    model = make()
    paths, (x, y) = trained(model, files, "saved"), images(model, samples)
    first = files // 4  # By then, all is compiled.
    results, whole = {}, {"stock": [], "fitrig": []}

    def stock() -> float:
        model.make_test_function(force=True)
        ends, results["stock"] = [time.perf_counter()], []
        for path in paths:
            model.load_weights(path)
            results["stock"].append(model.evaluate(x, y, batch_size=batch, verbose=0))
            ends.append(time.perf_counter())
        whole["stock"].append(ends[-1] - ends[0])
        return (ends[-1] - ends[first + 1]) / (files - 1 - first)

    def sweep() -> float:
        shutil.rmtree("results", ignore_errors=True)
        started, clock = time.perf_counter(), Marks(time.perf_counter)
        rows = fitrig.training.validate(
            model, "saved", x, y, batch_size=batch, callbacks=[clock], results_dir="results"
        ).rows
        whole["fitrig"].append(time.perf_counter() - started)
        results["fitrig"] = [[row["metrics"]["loss"], row["metrics"]["accuracy"]] for row in rows]
        return (clock.marks[-1] - clock.marks[first]) / (files - 1 - first)

    cases = {"stock": stock, "fitrig": sweep, "forward": forward_passes(model, x, batch)}
    seconds = interleaved(cases, ROUNDS)
    np.testing.assert_allclose(results["fitrig"], results["stock"], rtol=1e-5)
    shutil.rmtree("saved")
    return [
        f"{name}, {samples:,} images in batches of {batch}",
        *(f"{1000 * statistics.median(seconds[case]):.1f}" for case in cases),
        ratio(seconds["stock"], seconds["fitrig"]),
        ratio(seconds["fitrig"], seconds["forward"]),
        f"{ratio(whole['stock'][1:], whole['fitrig'][1:])} for {files}",
    ]


def private_megabytes() -> float:
    used = psutil.Process().memory_info()
    return (used.rss - getattr(used, "shared", 0)) / 1e6


def memory() -> None:
    model = mlp()
    trained(model, 200, "many")
    gauge = Marks(private_megabytes)
    fitrig.training.validate(model, "many", *images(model, 10_000), callbacks=[gauge])
    print_table(
        ["Checkpoints", "Private MB"], [[n, f"{gauge.marks[n - 1]:.1f}"] for n in (20, 200)]
    )


def growth() -> None:
    """Print the time of a checkpoint in a short sweep and in a long one, of a tiny model."""
    model = compiled(keras.Sequential([keras.Input((2,)), keras.layers.Dense(10)]))
    rows = []
    for count in (200, 2000):
        trained(model, count, f"tiny_{count}")
        started = time.perf_counter()
        fitrig.training.validate(model, f"tiny_{count}", *images(model, 8), target=0.1)
        seconds = time.perf_counter() - started
        rows.append([count, f"{seconds:.2f}", f"{1000 * seconds / count:.2f}"])
    print_table(["Checkpoints", "Seconds", "Each, ms"], rows)


MODELS = {
    "mlp": ("MLP", mlp, 10_000, 256, 40),
    "cnn": ("Small CNN", small_cnn, 10_000, 256, 8),
    "resnet": ("ResNet-50", resnet, 256, 64, 8),
}

if __name__ == "__main__":
    print(f"Keras {keras.__version__} on {BACKEND}\n")
    chosen = sys.argv[1:] or [*MODELS, "growth", "memory"]
    with scratch_folder():
        for name, measure in {"memory": memory, "growth": growth}.items():
            if name in chosen:
                measure()
        headings = ["Model", "Keras, ms", "fitrig, ms", "Forward, ms", "Keras over fitrig"]
        print_table(
            [*headings, "fitrig over forward", "Whole sweep"],
            [speed(*MODELS[name]) for name in chosen if name in MODELS],
        )
