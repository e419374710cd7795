"""What `layer_stats_every` costs, on the back end that KERAS_BACKEND names.

python benchmarks/layer_stats.py [time] [many] [bits]
"""

from __future__ import annotations

import statistics
import sys
import time
from typing import Any

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import keras
import numpy as np
from every_step import FUSED, ROUNDS, cases_of, train
from models import MODELS, Recipe, compiled

from fitrig.callbacks import CallbackFactory

LENGTHS = (1,) if keras.backend.backend() == "torch" else (FUSED, 1)


def recording(period: int) -> list[Any]:
    settings = {"log_every": FUSED, "checkpoint_every": 0, "layer_stats_every": period}
    return CallbackFactory.from_hyperparams(settings)


def bench_time() -> None:
    """Time many epochs of 100 steps, since neighbours in time share the machine's noise."""
    rows = []
    for fused in LENGTHS:
        callbacks = {"without": lambda: recording(0), "with": lambda: recording(100)}
        times = interleaved(
            cases_of(MODELS["transformer"], fused, callbacks, seconds=0), 4 * ROUNDS
        )
        without = f"{statistics.median(times['without']) * 1e6:,.0f}"
        rows.append((fused, without, ratio(times["with"], times["without"])))
    print_table(("Steps an execution", "Microseconds a step without", "Ratio (quartiles)"), rows)


def many_variables() -> keras.Model:
    """Return 50 towers of 50 dense layers, which have 5,000 variables."""
    inputs, towers = keras.Input((10,)), []
    for _ in range(50):
        towers.append(keras.Sequential([keras.layers.Dense(10, "tanh") for _ in range(50)])(inputs))
    return keras.Model(inputs, keras.layers.Average()(towers))


def bench_many() -> None:
    """Time the first steps, in which the model is compiled."""
    recipe, rows = Recipe(many_variables, 4, (10,)), []
    for period in (0, 2):
        model, started = compiled(recipe, 1, "sgd"), time.perf_counter()
        train(model, recipe.samples(2), recipe.batch, recording(period))
        rows.append((period, f"{time.perf_counter() - started:.0f}"))
    print_table(("layer_stats_every", "Seconds for two steps"), rows)


def bench_bits() -> None:
    """Compare the weights with stock Keras's, with all of the compiler's optimizations."""
    rows = []
    for name, optimizer in (("mlp", "sgd"), ("transformer", "adamw"), ("transformer", "sgd")):
        for fused in LENGTHS:
            weights = []
            for callbacks in ([], recording(7)):
                keras.utils.set_random_seed(0)
                recipe = MODELS[name]
                model = compiled(recipe, fused, optimizer)
                train(model, recipe.samples(FUSED), recipe.batch, callbacks, shuffle=False)
                weights.append(model.get_weights())
            rows.append((name, optimizer, fused, all(map(np.array_equal, *weights))))
    print_table(("Model", "Optimizer", "Steps an execution", "The same bits"), rows)


if __name__ == "__main__":
    benches = {"time": bench_time, "many": bench_many, "bits": bench_bits}
    print(f"Keras {keras.__version__} on {keras.backend.backend()}\n")
    with scratch_folder():
        for name in sys.argv[1:] or benches:
            benches[name]()
