"""The part of crashes.py whose runs are in S3: kills that take the disk, and what uploads cost.

KERAS_BACKEND=jax python benchmarks/crashes_with_a_bucket.py KILLS ROUNDS SEED
"""

from __future__ import annotations

import logging
import os
import random
import shutil
import signal
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from harness import interleaved, print_table, ratio, scratch_folder

# isort: split
import keras
import numpy as np
import s3fs  # noqa: F401 - imported before the victims are forked
from crashes_of_fit import BACKEND, PERIOD, script, start, until_training

from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.buckets.run import run_directory

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.s3 import Server


def listed(run_dir: str, server: Server, **settings: Any) -> list[Any]:
    settings = {"checkpoint_every": PERIOD, "keep_last": 2, "resume": True, **settings}
    return CallbackFactory.from_hyperparams(
        {"run_dir": run_dir, "storage_options": server.options, **settings}
    )


def copy_steps(url: str, server: Server) -> None:
    run = run_directory(url, server.options)
    run.refresh(all_logs=True)
    shutil.copy(run.steps, "steps.jsonl")
    Path("resumes").write_text(str(len(run.read_summary()["resumes"])))


def show_kills(server: Server, kills: int, chance: random.Random) -> None:
    start(partial(script, "stock", lambda folder: [])).join()
    child = start(partial(script, "unbroken", lambda folder: listed(folder, server)))
    until_training(child)
    begun = time.monotonic()
    child.join()
    training, left, runs, resumes = time.monotonic() - begun, kills, 0, 0
    while left:
        url, runs, code = server.new_url(), runs + 1, None
        while code != 0:
            shutil.rmtree("runs", ignore_errors=True)  # The next machine has an empty disk.
            child = start(partial(script, "last", lambda folder, url=url: listed(url, server)))
            if not left or chance.random() > 0.1:  # Else while it starts, or resumes.
                until_training(child)
            child.join(chance.uniform(0, training / 1.5) if left else None)
            if child.is_alive():
                os.kill(child.pid, chance.choice([signal.SIGKILL] * 3 + [signal.SIGTERM]))
                child.join()
            code = child.exitcode
            if code not in (0, -signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM):
                sys.exit(f"LOST: a resume ended with {code}")
            left -= bool(code)
        start(partial(copy_steps, url, server)).join()
        resumes += int(Path("resumes").read_text())
        pairs = [("last/weights", "stock/weights"), ("steps.jsonl", "unbroken/steps.jsonl")]
        if any(Path(one).read_bytes() != Path(other).read_bytes() for one, other in pairs):
            sys.exit(f"LOST: run {runs} ended differently")
    print(f"{BACKEND}: {kills} kills, {resumes} recorded resumes, {runs} runs: all bit-identical\n")


def show_cost(server: Server, rounds: int) -> None:
    x = np.random.default_rng(0).random((32 * 500, 784), "float32")
    layers = [keras.layers.Dense(256, "relu"), keras.layers.Dense(10)]
    model = keras.Sequential([keras.Input((784,)), *layers])
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    server.set(delay=0.1)

    def step_seconds(run_dir: str) -> float:
        shutil.rmtree("local", ignore_errors=True)
        marks: list[float] = []
        clock = keras.callbacks.Callback()
        clock.on_epoch_begin = lambda epoch, logs=None: marks.append(time.perf_counter())
        callbacks = [clock, *listed(run_dir, server, checkpoint_every="2s", log_every=0)]
        model.fit(x, np.zeros(len(x)), 32, epochs=EPOCHS + 2, verbose=0, callbacks=callbacks)
        return (marks[-1] - marks[1]) / (500 * EPOCHS)

    cases = {
        "local": lambda: step_seconds("local"),
        "bucket": lambda: step_seconds(server.new_url()),
    }
    local, bucket = interleaved(cases, rounds, warm_up=False).values()
    medians = (f"{1000 * statistics.median(each):.3f}" for each in (local, bucket))
    headings = ["Back end", "A step, local, ms", "With a bucket, ms", "Ratio"]
    print_table(headings, [[BACKEND, *medians, ratio(bucket, local)]])


EPOCHS = 10 if BACKEND == "jax" else 5

if __name__ == "__main__":
    kills, rounds, seed = map(int, sys.argv[1:])
    logging.getLogger("logging_callback").setLevel(logging.WARNING)
    s3 = Server()
    try:
        with scratch_folder():
            if kills:
                show_kills(s3, kills, random.Random(seed))
            if rounds:
                show_cost(s3, rounds)
    finally:
        s3.close()
