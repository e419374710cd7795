"""Peak memory and step time of resnet20, with and without `model.recompute`.

python benchmarks/recompute.py
"""

from __future__ import annotations

import json
import resource
import statistics
import subprocess
import sys
import time

import psutil
from harness import print_table

BATCH_SIZE = 128
STEPS = 3
CASES = ["", "stage*_block*", "stage*"]


def measure(recompute: str) -> dict[str, float]:
    import keras
    import numpy as np
    import tensorflow as tf

    from fitrig.training.models.factory import create_model

    has_gpu = bool(tf.config.list_logical_devices("GPU"))
    keras.utils.set_random_seed(0)
    model = create_model("resnet20", (32, 32, 3), 10, recompute=recompute)
    model.compile("sgd", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    random = np.random.default_rng(0)
    batch = random.random((BATCH_SIZE, 32, 32, 3), "float32"), random.integers(0, 10, BATCH_SIZE)
    before = psutil.Process().memory_info().rss
    model.train_on_batch(*batch)
    seconds = []
    for _ in range(STEPS):
        start = time.perf_counter()
        loss = model.train_on_batch(*batch)
        seconds.append(time.perf_counter() - start)
    if has_gpu:
        peak = tf.config.experimental.get_memory_info("GPU:0")["peak"]
    else:
        unit = 1 if sys.platform == "darwin" else 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit - before
    return {"mb": peak / 1e6, "ms": 1e3 * statistics.median(seconds), "loss": float(loss)}


def main() -> None:
    rows = []
    for case in CASES:
        # A process's peak never falls, so each case has its own.
        command = [sys.executable, __file__, case]
        result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        figures = f"{result['mb']:.0f}", f"{result['ms']:.0f}", f"{result['loss']:.4f}"
        rows.append([f"`{case}`" if case else "none", *figures])
    print_table(["`recompute`", "Peak memory of training, MB", "ms a step", "Loss"], rows)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        print(json.dumps(measure(sys.argv[1])))
    else:
        main()
