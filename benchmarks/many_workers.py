"""What fitrig costs on many devices and processes, on the back end that KERAS_BACKEND names.

    python benchmarks/many_workers.py [steps] [memory]

PyTorch needs Keras 3.16 or later, and has only the first.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import statistics
import sys
import threading
from typing import Any

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import jobs
import keras
import numpy as np
import psutil
from every_step import FUSED, Stopwatch
from models import MODELS, compiled

from fitrig.callbacks import CallbackFactory

ROUNDS = int(os.environ.get("ROUNDS", "11"))
STEPS = 600


def time_steps(layout: str, rank: int) -> None:
    jobs.distribute()
    recipe, rows = MODELS["mlp"], []
    data = recipe.samples(STEPS)

    def train(model: keras.Model, settings: Any) -> float:
        watch, callbacks = Stopwatch(), settings and CallbackFactory.from_hyperparams(settings)
        with contextlib.redirect_stdout(io.StringIO()):
            model.fit(*data, recipe.batch, verbose=0, callbacks=[*(callbacks or ()), watch])
        return watch.seconds / STEPS

    for fused in (1,) if jobs.BACKEND == "torch" else (FUSED, 1):
        model = compiled(recipe, fused)
        settings = {"bare": None, "fitrig": {"log_every": FUSED, "checkpoint_every": 0}}
        cases = {name: functools.partial(train, model, each) for name, each in settings.items()}
        bare, ours = interleaved(cases, ROUNDS).values()
        rows.append((layout, fused, f"{statistics.median(bare) * 1e6:,.0f}", ratio(ours, bare)))
    if rank == 0:
        headings = ("Steps an execution", "Microseconds a step without fitrig", "Ratio (quartiles)")
        print_table((jobs.BACKEND, *headings), rows)


def measure_memory(rank: int) -> None:
    """Show how far a save, with training going on, takes resident memory above a step's peak."""
    jobs.distribute(".*kernel")
    wide = [keras.layers.Dense(2048, use_bias=False) for _ in range(16)]
    model = keras.Sequential([keras.Input((2048,)), *wide])
    model.compile("adam", "mse")
    x, process = np.zeros((10, 2048), "float32"), psutil.Process()
    levels: list[int] = []
    marks: list[int] = []
    has_ended = threading.Event()

    def watch() -> None:
        while not has_ended.wait(0.002):
            levels.append(process.memory_info().rss)

    settings = {"checkpoint_format": "orbax", "checkpoint_every": 3, "log_every": 0}
    mark = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: marks.append(len(levels))
    )
    threading.Thread(target=watch, daemon=True).start()
    model.fit(x, x, 2, verbose=0, callbacks=[mark, *CallbackFactory.from_hyperparams(settings)])
    has_ended.set()
    held = (*model.variables, *model.optimizer.variables)
    own = sum(shard.data.nbytes for each in held for shard in each.value.addressable_shards)
    whole = sum(each.value.nbytes for each in held)
    extra = max(levels[marks[2] :]) - max(levels[marks[0] : marks[2]])
    print(
        f"Worker {rank} holds {own / 1e6:.0f} MB of {whole / 1e6:.0f}. A save adds at most "
        f"{extra / 1e6:.0f} MB, {extra / own:.2f} times its own shards.",
        flush=True,
    )


if __name__ == "__main__":
    jobs.enter_a_network_of_its_own()
    parts, is_jax = sys.argv[1:] or ("steps", "memory"), jobs.BACKEND == "jax"
    print(f"Keras {keras.__version__} on {jobs.BACKEND}\n", flush=True)
    with scratch_folder():
        if "steps" in parts:
            if is_jax:
                jobs.run(1, 4, functools.partial(time_steps, "four devices"))
            jobs.run(2, 1, functools.partial(time_steps, "two processes"))
        if "memory" in parts and is_jax:
            jobs.run(2, 1, measure_memory)
