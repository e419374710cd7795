"""What `on_spike` catches, what it leaves alone, and what it costs.

python benchmarks/spikes.py [caught] [clean] [cost]    # On the back end that KERAS_BACKEND names.
python benchmarks/spikes.py recipes                    # On TensorFlow.

`caught` leaves its runs in the folder that KEEP names, if that is set.
"""

from __future__ import annotations

import contextlib
import functools
import io
import json
import logging
import os
import pydoc_data.topics
import shutil
import statistics
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import keras
import numpy as np
from every_step import Stopwatch
from keras import layers

from fitrig.callbacks import CallbackFactory, DivergedError
from fitrig.training import Experiment
from fitrig.training.config.loading import load_config

ROUNDS = int(os.environ.get("ROUNDS", "21"))
CORRUPTED, LENGTH = 20, 48
FUSED = 1 if keras.backend.backend() == "torch" else 25


class Task(NamedTuple):
    """A model, its data as inputs, labels and sample weights, and the ways to corrupt a batch."""

    build: Callable[[], keras.Model]
    data: Callable[[], tuple[Any, Any, Any]]
    batch: int
    steps: int
    corruptions: dict[str, Callable[..., None]]


def mlp() -> keras.Model:
    return keras.Sequential([keras.Input((784,)), layers.Dense(256, "relu"), layers.Dense(10)])


def language_model() -> keras.Model:
    tokens = keras.Input((LENGTH,), dtype="int32")
    x = layers.Embedding(256, 64)(tokens)
    x = x + keras.ops.sin(np.arange(LENGTH)[:, None] / 100 ** np.linspace(0, 1, 64)) * 0.05
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        x = x + layers.MultiHeadAttention(4, 16)(normal, normal, use_causal_mask=True)
        x = x + layers.Dense(64)(layers.Dense(128, "relu")(layers.LayerNormalization()(x)))
    return keras.Model(tokens, layers.Dense(256)(layers.LayerNormalization()(x)))


@functools.cache
def clothes() -> tuple[Any, Any, Any]:
    train = load_config("fashion_mnist").load_data().train
    return train.x.reshape(-1, 784).astype("float32") / 255, train.y, np.ones(len(train), "float32")


@functools.cache
def manual() -> tuple[Any, Any, Any]:
    """Return the bytes of the language reference that comes with Python, and the next of each."""
    text = np.frombuffer("".join(pydoc_data.topics.topics.values()).encode(), np.uint8)
    rows = text[: len(text) // (LENGTH + 1) * (LENGTH + 1)].reshape(-1, LENGTH + 1).astype("int32")
    rows = np.random.default_rng(0).permutation(rows)
    return rows[:, :-1], rows[:, 1:], np.ones((len(rows), 1), "float32")


def shuffled_labels(x: Any, y: Any, weights: Any) -> None:
    y[:] = np.random.permutation(y.ravel()).reshape(y.shape)


def scaled(part: int) -> Callable[..., None]:
    return lambda *batch: batch[part].__imul__(255)


def one_nan(part: int) -> Callable[..., None]:
    return lambda *batch: batch[part].put(0, np.nan)


# Tokens can be neither scaled nor NaN, so there the sample weights are.
TASKS = {
    name: Task(*task, {"labels": shuffled_labels, "scale": scaled(part), "NaN": one_nan(part)})
    for name, task, part in (
        ("Fashion-MNIST", (mlp, clothes, 64, 1600), 0),
        ("language model", (language_model, manual, 16, 800), 2),
    )
}


def batches_of(task: Task, seed: int, steps: int) -> tuple[list[Any], tuple[Any, ...]]:
    """Return the arrays of so many batches, and 1,000 other samples for validation."""
    data, random = task.data(), np.random.default_rng(seed)
    passes = [1000 + random.permutation(len(data[0]) - 1000) for _ in range(3)]
    order = np.concatenate(passes)[: steps * task.batch]
    return [part[order] for part in data], tuple(part[:1000] for part in data[:2])


def compiled(task: Task, seed: int) -> keras.Model:
    keras.utils.set_random_seed(seed)
    model, rate = task.build(), keras.optimizers.schedules.CosineDecay(3e-3, task.steps, 0.05)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(rate), loss, steps_per_execution=FUSED)
    return model


def fit(model: keras.Model, task: Task, data: Any, action: str, *callbacks: Any) -> list[Any]:
    """Train in the run `run`, and return its incidents."""
    shutil.rmtree("run", ignore_errors=True)
    settings = {"run_dir": "run", "on_spike": action, "log_every": 50, "checkpoint_every": 0}
    listed = [*CallbackFactory.from_hyperparams(settings), *callbacks]
    with contextlib.redirect_stdout(io.StringIO()):
        model.fit(*data[:2], task.batch, 1, 0, listed, shuffle=False, sample_weight=data[2])
    return incidents_in("run")


def incidents_in(run: Any) -> list[Any]:
    path = Path(run, "incidents.jsonl")
    return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []


def caught_in(name: str, task: Task) -> tuple[Any, ...]:
    clean, validation = batches_of(task, 0, task.steps)
    places = np.linspace(task.steps / 8, task.steps - 5, CORRUPTED).astype(int).tolist()
    by_kind = {kind: places[at::3] for at, kind in enumerate(task.corruptions)}

    def final_loss(action: str, *kinds: str) -> str:
        data, model = [part.copy() for part in clean], compiled(task, 0)
        for kind in kinds:
            for at in by_kind[kind]:
                task.corruptions[kind](*(part[at * task.batch :][: task.batch] for part in data))
        try:
            fit(model, task, data, action)
        except DivergedError as error:
            return f"diverges at step {error.step:,}"
        return f"{model.evaluate(*validation, verbose=0):.4f}"

    runs = ("warn",), ("warn", *by_kind), ("warn", "labels", "scale"), ("skip", *by_kind)
    losses = [final_loss(*run) for run in runs]
    saved = (np.load(Path("run", row["batch"])) for row in incidents_in("run"))
    skipped = {int(batch["indices"][0]) // task.batch for batch in saved}
    caught = (f"{kind} {len(skipped & set(at))} of {len(at)}" for kind, at in by_kind.items())
    if keep := os.environ.get("KEEP"):
        shutil.copytree("run", Path(keep, name), dirs_exist_ok=True)
    return name, ", ".join(caught), len(skipped - set(places)), *losses


def bench_caught() -> None:
    rows = [caught_in(name, task) for name, task in TASKS.items()]
    losses = ("Clean data", "Without skip", "Without skip or the NaNs", "With skip")
    print_table(("Task", "Caught", "Good batches skipped", *losses), rows)


def bench_clean() -> None:
    """Count incidents with `skip`, which judges the gradient norm too."""
    rows = []
    for name, task in TASKS.items():
        runs = ((compiled(task, seed), batches_of(task, seed, task.steps)[0]) for seed in range(10))
        found = sum(len(fit(model, task, data, "skip")) for model, data in runs)
        rows.append((name, 10, f"{10 * task.steps:,}", found))
    print_table(("Task", "Runs", "Steps", "Incidents"), rows)


def bench_recipes() -> None:
    rows = []
    for recipe, runs in (("digits", 10), ("fashion_mnist", int(os.environ.get("RUNS", "10")))):
        folders = [f"{recipe}_{seed}" for seed in range(runs)]
        for seed, folder in enumerate(folders):
            with contextlib.redirect_stdout(io.StringIO()):
                Experiment(
                    recipe, seed=seed, run_dir=folder, callbacks={"on_spike": "skip"}
                ).train()
        steps = sum(json.loads(Path(e, "summary.json").read_text())["steps"] for e in folders)
        rows.append((recipe, runs, f"{steps:,}", sum(len(incidents_in(e)) for e in folders)))
    print_table(("Recipe", "Runs", "Steps", "Incidents"), rows)


def bench_cost() -> None:
    rows = []
    for name, task in TASKS.items():
        model, steps = compiled(task, 0), task.steps // (2 if name == "Fashion-MNIST" else 8)
        steps = steps // 2 if FUSED == 1 else steps
        data = batches_of(task, 0, steps)[0]

        def seconds(action: str, task: Task = task, model: Any = model, data: Any = data) -> float:
            fit(model, task, data, action, watch := Stopwatch())
            return watch.seconds

        actions = ("ignore", "warn", "skip")
        times = interleaved({each: functools.partial(seconds, each) for each in actions}, ROUNDS)
        a_step = f"{statistics.median(times['ignore']) / steps * 1e3:.2f}"
        rows.append((name, a_step, *(ratio(times[each], times["ignore"]) for each in actions[1:])))
    print_table(("Task", "ms a step with ignore", "warn (quartiles)", "skip (quartiles)"), rows)


if __name__ == "__main__":
    logging.getLogger("fitrig").setLevel(logging.ERROR)
    print(f"Keras {keras.__version__} on {keras.backend.backend()}\n")
    with scratch_folder():
        for part in sys.argv[1:] or ("caught", "clean", "cost"):
            globals()[f"bench_{part}"]()
