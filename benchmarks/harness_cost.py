"""A whole `fitrig train fashion_mnist`, beside a plain Keras script that does the same training."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import time

from harness import interleaved, print_table, scratch_folder

ROUNDS = int(os.environ.get("ROUNDS", "3"))

# It uses fitrig only to read the files and to lay out the same layers.
PLAIN = """
import keras
from fitrig.training.config.loading import load_config

config = load_config("fashion_mnist")
data = config.data.load(0)
(x, y), validation, test = ((s.x / 255.0, s.y) for s in (data.train, data.validation, data.test))
steps = -(-len(y) // config.batch_size)
rate = keras.optimizers.schedules.CosineDecay(
    0.0, config.epochs * steps - steps // 4, warmup_target=3e-3, warmup_steps=steps // 4
)
model = config.model.build(data.input_shape, 10)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile(keras.optimizers.AdamW(rate), loss, metrics=["accuracy"])
model.fit(x, y, config.batch_size, config.epochs, verbose=2, validation_data=validation)
print("Test accuracy:", model.evaluate(*test, 128, verbose=0)[1])
"""


def timed(*arguments: str) -> float:
    started = time.perf_counter()
    environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "1"}  # As the harness sets it.
    done = subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, check=True
    )
    seconds = time.perf_counter() - started
    print(f"{seconds:.1f} s,", *(line for line in done.stdout.splitlines() if "Test acc" in line))
    return seconds


if __name__ == "__main__":
    with scratch_folder():
        cases = {
            "fitrig": lambda: timed("-m", "fitrig.training", "train", "fashion_mnist"),
            "plain": lambda: timed("-c", PLAIN),
        }
        seconds = interleaved(cases, ROUNDS, warm_up=False)
    medians = [statistics.median(seconds[name]) for name in cases]
    rounds = ", ".join(f"{a / b:.2f}" for a, b in zip(*seconds.values(), strict=True))
    print_table(
        ["fitrig, s", "Plain Keras, s", "Ratio in each round"],
        [[*(f"{median:.1f}" for median in medians), rounds]],
    )
