"""What it costs to record every step: python benchmarks/every_step.py [mlp] [cnn] [memory]"""

from __future__ import annotations

import contextlib
import gc
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import keras
import numpy as np
import psutil
import wandb
from wandb.integration.keras import WandbMetricsLogger

from fitrig.callbacks import CallbackFactory
from fitrig.training.models.architectures.small_cnn import SmallCnn

BATCH, FUSED = 32, 50
ROUNDS = int(os.environ.get("ROUNDS", "40"))


class Stopwatch(keras.callbacks.Callback):
    """Times an epoch. It has no batch hooks, so Keras treats it as no callback at all."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self.started


def mlp() -> keras.Model:
    layers = keras.layers
    return keras.Sequential([keras.Input((784,)), layers.Dense(64, "relu"), layers.Dense(10)])


def cnn() -> keras.Model:
    return SmallCnn(name="small_cnn").build((28, 28, 1), 10)


def compiled(build: Callable[[], keras.Model], fused: int) -> keras.Model:
    model = build()
    model.compile(
        keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(1e-2, 2_000_000)),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        steps_per_execution=fused,
    )
    return model


def samples(model: keras.Model, steps: int) -> tuple[Any, Any]:
    random = np.random.default_rng(0)
    shape = (steps * BATCH, *model.input_shape[1:])
    return random.random(shape, "float32"), random.integers(10, size=shape[0])


def recording(log_every: int) -> list[Any]:
    """Every step in steps.jsonl, and each row in metrics.jsonl, on the console and in W&B."""
    settings = {"log_every": log_every, "checkpoint_every": 0, "wandb": True}
    return CallbackFactory.from_hyperparams(settings)


def case(
    build: Callable[[], keras.Model],
    fused: int,
    steps: int,
    callbacks: Callable[[], list[Any]],
    warm_up: int = 0,
) -> Callable[[], float]:
    """Return a function that trains one epoch, and gives its seconds a step."""
    model = compiled(build, fused)
    x, y = samples(model, steps)

    def run() -> float:
        watch = Stopwatch()
        with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
            model.fit(x, y, BATCH, verbose=0, callbacks=[*callbacks(), watch])
        return watch.seconds / steps

    for _ in range(warm_up):
        run()
    return run


def compare(cases: dict[str, Callable[[], float]], pairs: list[tuple[str, str]]) -> None:
    times = interleaved(cases, ROUNDS)
    medians = [(name, f"{statistics.median(each) * 1e6:,.0f}") for name, each in times.items()]
    print_table(("Case", "Microseconds a step"), medians)
    ratios = [(top, bottom, ratio(times[top], times[bottom])) for top, bottom in pairs]
    print_table(("Time of", "over time of", "Median (quartiles)"), ratios)


def bench_mlp() -> None:
    compare(
        {
            "bare, fused": case(mlp, FUSED, 1000, list),
            "fitrig, fused": case(mlp, FUSED, 1000, lambda: recording(FUSED), warm_up=12),
            "fitrig, fused, every step to W&B": case(mlp, FUSED, 500, lambda: recording(1)),
            "bare, unfused": case(mlp, 1, 300, list),
            "fitrig, unfused": case(mlp, 1, 300, lambda: recording(FUSED)),
            "WandbMetricsLogger": case(mlp, 1, 100, lambda: [WandbMetricsLogger(log_freq=1)]),
        },
        [
            ("fitrig, fused", "bare, fused"),
            ("bare, unfused", "fitrig, fused"),
            ("WandbMetricsLogger", "fitrig, fused"),
            ("WandbMetricsLogger", "fitrig, fused, every step to W&B"),
            ("fitrig, unfused", "bare, unfused"),
        ],
    )


def bench_cnn() -> None:
    compare(
        {
            "small_cnn, bare": case(cnn, FUSED, 100, list),
            "small_cnn, fitrig": case(cnn, FUSED, 100, lambda: recording(FUSED)),
        },
        [("small_cnn, fitrig", "small_cnn, bare")],
    )


def bench_memory() -> None:
    resident = {}

    def note(batch: int, logs: Any) -> None:
        if logs["step"] in (100_000, 1_000_000):
            gc.collect()
            # Without the libraries' pages, which the kernel drops and reads again as it likes.
            memory = psutil.Process().memory_info()
            resident[logs["step"]] = (memory.rss - getattr(memory, "shared", 0)) / 1e6

    model = compiled(mlp, FUSED)
    callbacks = [*recording(FUSED), keras.callbacks.LambdaCallback(on_train_batch_end=note)]
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        model.fit(*samples(model, 2000), BATCH, epochs=500, verbose=0, callbacks=callbacks)
    print_table(
        ("Step", "Private resident MB"), [(f"{s:,}", f"{mb:.1f}") for s, mb in resident.items()]
    )


if __name__ == "__main__":
    benchmarks = {"mlp": bench_mlp, "cnn": bench_cnn, "memory": bench_memory}
    with scratch_folder(), wandb.init():
        for name in sys.argv[1:] or benchmarks:
            benchmarks[name]()
