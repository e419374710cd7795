"""The part of crashes.py that kills one of two workers. It starts this for JAX and for PyTorch.

KERAS_BACKEND=jax python benchmarks/crashes_of_workers.py KILLS SEED
"""

from __future__ import annotations

import os
import random
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from harness import print_table, scratch_folder

# isort: split
import jobs
import keras
import numpy as np

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.backends import variables

WORKERS, TIMEOUT_SECONDS = 2, 15
FORMATS = ["h5", "orbax"] if jobs.BACKEND == "jax" else ["h5"]
# After `fit` has returned, a kill leaves the other worker in JAX's exit for up to 100 s.
LONGEST_WAIT_SECONDS = 120
HAS_BEGUN, HAS_RETURNED = jobs.FORK.RawValue("b"), jobs.FORK.RawValue("b")


class Tell(keras.callbacks.Callback):
    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        HAS_BEGUN.value += HAS_BEGUN.value < 3  # So that the step has been compiled.


def script(folder: str, format: str | None, rank: int) -> None:
    """Train on data that is each worker's own. With no format, stock Keras does."""
    with open("output.log", "a") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    jobs.distribute("first.*kernel")
    layers = [keras.layers.Dense(32, "relu", name="first"), keras.layers.Dropout(0.2)]
    model = keras.Sequential([keras.Input((16,)), *layers, keras.layers.Dense(4)])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    keras.utils.set_random_seed(1 + rank)
    x, y = np.random.normal(size=(1000, 16)).astype("float32"), np.random.randint(0, 4, 1000)
    settings = {"run_dir": folder, "resume": True, "checkpoint_every": 30, "keep_last": 2}
    settings.update(checkpoint_format=format, worker_timeout_seconds=TIMEOUT_SECONDS)
    ours = format and CallbackFactory.from_hyperparams(settings)
    arguments = {"batch_size": 8, "epochs": 3, "validation_split": 0.2, "verbose": 0}
    model.fit(x, y, callbacks=[Tell(), *(ours or ())], **arguments)
    HAS_RETURNED.value = 1
    weights = b"".join(variables.view(each).tobytes() for each in model.weights)
    Path(f"{folder}.{rank}").write_bytes(weights)


def attempt(folder: str, format: str | None, kill: tuple[int, int, float] | None) -> Any:
    """Run the job, and send one rank a signal some seconds into training, if that lasts.

    Return the exit codes, and how long the job lived after that signal or else after it began.
    """
    HAS_BEGUN.value = HAS_RETURNED.value = 0
    children = jobs.start(WORKERS, 1, partial(script, folder, format))
    while all(child.is_alive() for child in children) and HAS_BEGUN.value < 3:
        time.sleep(0.002)
    if kill is not None:
        rank, number, seconds = kill
        children[rank].join(seconds)
        if children[rank].is_alive() and not HAS_RETURNED.value:
            os.kill(children[rank].pid, number)
    since = time.monotonic()
    for child in children:
        child.join(LONGEST_WAIT_SECONDS)
    if any(child.is_alive() for child in children):
        for child in children:
            child.kill()
        sys.exit(f"LOST: a worker did not end by itself.\n{Path('output.log').read_text()[-3000:]}")
    return [child.exitcode for child in children], time.monotonic() - since


def is_same(folder: str, format: str) -> bool:
    pairs = [(f"{folder}.{rank}", f"stock.{rank}") for rank in range(WORKERS)]
    pairs.append((f"{folder}/steps.jsonl", f"{format}/steps.jsonl"))
    return all(Path(one).read_bytes() == Path(other).read_bytes() for one, other in pairs)


def main(kills: int, chance: random.Random) -> None:
    attempt("stock", None, None)
    lengths = {format: attempt(format, format, None)[1] for format in FORMATS}
    left, same, slowest = kills, [], 0.0
    while left:
        folder, format = f"run_{len(same)}", FORMATS[len(same) % len(FORMATS)]
        while not all(Path(f"{folder}.{rank}").exists() for rank in range(WORKERS)):
            number = chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM])
            kill = chance.randrange(WORKERS), number, chance.uniform(0, lengths[format] / 3)
            codes, seconds = attempt(folder, format, kill if left else None)
            if any(codes) and not (left and {-number, 128 + number} & set(codes)):
                sys.exit(
                    f"LOST: a job ended with {codes}.\n{Path('output.log').read_text()[-3000:]}"
                )
            if any(codes):
                left, slowest = left - 1, max(slowest, seconds)
        same.append(is_same(folder, format))
    if not all(same):
        sys.exit(f"LOST: a run ended differently: {same}")
    print_table(
        ["Back end", "Kills", "Runs with stock's weights", "Most seconds until all had ended"],
        [[jobs.BACKEND, kills, f"{sum(same)} of {len(same)}", f"{slowest:.1f}"]],
    )


if __name__ == "__main__":
    jobs.enter_a_network_of_its_own()
    with scratch_folder():
        main(int(sys.argv[1]), random.Random(int(sys.argv[2])))
