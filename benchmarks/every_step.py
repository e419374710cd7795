"""What it costs to record every step, on the back end that KERAS_BACKEND names.

python benchmarks/every_step.py [mlp] [transformer] [wandb] [dashboard] [memory]
python benchmarks/every_step.py large    # A transformer of 110 million parameters, for a GPU.
"""

from __future__ import annotations

import contextlib
import gc
import importlib
import os
import shutil
import statistics
import sys
import threading
import time
from collections.abc import Callable, Mapping
from typing import Any

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import keras
import psutil
from models import MODELS, Recipe, compiled

from fitrig.callbacks import CallbackFactory

wandb = importlib.import_module("wandb") if {"wandb", "dashboard"} & set(sys.argv) else None
FUSED = 50
ROUNDS = int(os.environ.get("ROUNDS", "15"))
EPOCH_SECONDS = 1.0
QUICK = "QUICK" in os.environ  # For `make test-gpu`: no fused steps, and nothing beside fitrig.


class Stopwatch(keras.callbacks.Callback):
    """Times an epoch. It has no batch hooks, so Keras treats it as no callback at all."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for thread in threading.enumerate():  # A call hashes once, which describing.py times.
            if thread.name == "fitrig-fingerprint":
                thread.join()
        self.started = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self.started


class BatchHook(keras.callbacks.Callback):
    """A user's own callback, which reads each execution's loss."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.loss = logs["loss"]


def recording(log_every: int = FUSED) -> list[Any]:
    """Every step in steps.jsonl, and each row in metrics.jsonl, the console and any W&B run."""
    settings = {"log_every": log_every, "checkpoint_every": 0, "wandb": wandb is not None}
    return CallbackFactory.from_hyperparams(settings)


def train(model: keras.Model, data: Any, batch: int, callbacks: list[Any], **more: Any) -> float:
    """Return the seconds that the last epoch took."""
    watch = Stopwatch()
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        model.fit(*data, batch, callbacks=[*callbacks, watch], **{"verbose": 0, **more})
    shutil.rmtree("runs", ignore_errors=True)
    return watch.seconds


def cases_of(
    recipe: Recipe,
    fused: int,
    callbacks: Mapping[str, Callable[[], list[Any]]],
    seconds: float = EPOCH_SECONDS,
) -> dict[str, Callable[[], float]]:
    """Return functions that each train an epoch of about that long, and give its time a step.

    They share one model, so that its place in memory favours none of them.
    """
    model, trial = compiled(recipe, fused), recipe.samples(2 * FUSED)
    per_step = train(model, trial, recipe.batch, [], epochs=2) / (2 * FUSED)
    steps = FUSED * max(round(seconds / per_step / FUSED), 2)
    data = recipe.samples(steps)

    def case(name: str) -> Callable[[], float]:
        verbose = int("progress bar" in name)
        return lambda: train(model, data, recipe.batch, callbacks[name](), verbose=verbose) / steps

    return {name: case(name) for name in callbacks}


def bench_model(name: str) -> None:
    """Time fitrig over the same `fit` without it."""
    others: dict[str, Callable[[], list[Any]]] = {"nothing": list}
    if name != "transformer" and not QUICK:  # On a CPU, its steps are long enough to hide these.
        others.update({"the progress bar": list, "a batch hook": lambda: [BatchHook()]})
    rows = []
    for fused in (1,) if QUICK or keras.backend.backend() == "torch" else (FUSED, 1):
        callbacks: dict[str, Callable[[], list[Any]]] = {}
        for other, make in others.items():
            callbacks[other] = make
            callbacks[f"{other}, fitrig"] = lambda make=make: [*recording(), *make()]
        cases = cases_of(MODELS[name], fused, callbacks)
        for _ in range(3):  # On TensorFlow, timing the input eases off only after a while.
            cases["nothing, fitrig"]()
        times = interleaved(cases, ROUNDS)
        for other in others:
            without = f"{statistics.median(times[other]) * 1e6:,.0f}"
            pair = times[f"{other}, fitrig"], times[other]
            added = statistics.median(a - b for a, b in zip(*pair, strict=True)) * fused * 1e6
            rows.append((name, fused, other, without, ratio(*pair), f"{added:,.0f}"))
    headings = ("Model", "Steps an execution", "Both have", "Microseconds a step without fitrig")
    print_table((*headings, "Ratio (quartiles)", "Microseconds added to an execution"), rows)


def bench_wandb() -> None:
    """Time W&B's own way of seeing every step, which cannot fuse them, over fitrig's."""
    from wandb.integration.keras import WandbMetricsLogger

    fused = 1 if keras.backend.backend() == "torch" else FUSED
    ours = {"in steps.jsonl": recording, "also in W&B": lambda: recording(1)}
    cases = {
        **cases_of(MODELS["mlp"], 1, {"peer": lambda: [WandbMetricsLogger(log_freq=1)]}),
        **cases_of(MODELS["mlp"], fused, ours),
    }
    times = interleaved(cases, ROUNDS)
    print_table(
        ("WandbMetricsLogger over fitrig, with every step", "Ratio (quartiles)"),
        [(name, ratio(times["peer"], times[name])) for name in ours],
    )


def bench_dashboard() -> None:
    """Time fitrig with W&B over no fitrig, in epochs in which rows are sent several times."""
    ours = {"A row every 50 steps": recording, "A row every step": lambda: recording(1)}
    fused = 1 if keras.backend.backend() == "torch" else FUSED
    times = interleaved(cases_of(MODELS["mlp"], fused, {"bare": list, **ours}, seconds=4), ROUNDS)
    rows = [(name, ratio(times[name], times["bare"])) for name in ours]
    print_table(("With W&B, over no fitrig", "Ratio (quartiles)"), rows)


def bench_memory() -> None:
    recipe, resident = MODELS["mlp"], {}

    def note(epoch: int, logs: Any) -> None:
        if epoch + 1 in (50, 500):
            gc.collect()
            # Without the libraries' pages, which the kernel drops and reads again as it likes.
            memory = psutil.Process().memory_info()
            resident[2000 * (epoch + 1)] = (memory.rss - getattr(memory, "shared", 0)) / 1e6

    model = compiled(recipe, 1 if keras.backend.backend() == "torch" else FUSED)
    callbacks = [*recording(), keras.callbacks.LambdaCallback(on_epoch_end=note)]
    train(model, recipe.samples(2000), recipe.batch, callbacks, epochs=500)
    print_table(
        ("Step", "Private resident MB"), [(f"{s:,}", f"{mb:.1f}") for s, mb in resident.items()]
    )


if __name__ == "__main__":
    others = {"wandb": bench_wandb, "dashboard": bench_dashboard, "memory": bench_memory}
    print(f"Keras {keras.__version__} on {keras.backend.backend()}, W&B: {wandb is not None}\n")
    with scratch_folder(), contextlib.nullcontext() if wandb is None else wandb.init():
        for name in sys.argv[1:] or ("mlp", "transformer"):
            others[name]() if name in others else bench_model(name)
