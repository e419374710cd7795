"""What AllReduceMetricsCallback costs on two workers, beside one collective for each key."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import time
from typing import Any

from harness import interleaved, print_table, ratio

from fitrig.training.distributed.placement import LOOPBACK, free_ports

ROUNDS = 11


def measure() -> None:
    import keras
    import tensorflow as tf

    from fitrig.callbacks import AllReduceMetricsCallback
    from fitrig.training import make_strategy

    strategy = make_strategy()
    with strategy.scope():
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")

    @tf.function
    def mean(value: tf.Tensor) -> tf.Tensor:
        values = strategy.experimental_distribute_values_from_function(lambda _: value)
        return strategy.reduce("MEAN", values, axis=None)

    class OneForEachKey(keras.callbacks.Callback):
        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            logs.update({k: float(mean(tf.constant(v, tf.float64))) for k, v in logs.items()})

    def case(callback: keras.callbacks.Callback, keys: int, calls: int) -> Any:
        callback.set_model(model)
        callback.on_train_begin()

        def run() -> float:
            started = time.perf_counter()
            for batch in range(calls):
                logs = {
                    f"key_{n}": float(n + strategy.cluster_resolver.task_id) for n in range(keys)
                }
                callback.on_train_batch_end(batch, logs)
                assert logs["key_3"] == 3.5
            return (time.perf_counter() - started) / calls

        return run

    rows = []
    for keys in (5, 500):
        packed = AllReduceMetricsCallback()
        cases = {
            "packed": case(packed, keys, 50),
            "each": case(OneForEachKey(), keys, 500 // keys),
        }
        seconds = interleaved(cases, ROUNDS)
        packed.on_train_end()
        medians = (f"{1000 * statistics.median(seconds[name]):.2f}" for name in cases)
        rows.append([keys, *medians, ratio(seconds["each"], seconds["packed"])])
    if strategy.cluster_resolver.task_id == 0:
        print_table(["Keys", "fitrig, ms", "A collective a key, ms", "Ratio (quartiles)"], rows)


def start_workers() -> int:
    cluster = {"worker": [f"{LOOPBACK}:{port}" for port in free_ports(2)]}
    configs = ({"cluster": cluster, "task": {"type": "worker", "index": rank}} for rank in (0, 1))
    workers = [
        subprocess.Popen([sys.executable, __file__], env={**os.environ, "TF_CONFIG": json.dumps(c)})
        for c in configs
    ]
    return max(abs(worker.wait()) for worker in workers)


if __name__ == "__main__":
    if "TF_CONFIG" in os.environ:
        measure()
    else:
        sys.exit(start_workers())
