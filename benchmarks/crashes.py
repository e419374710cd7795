"""Kills training at random moments, and checks that nothing is lost.

    python benchmarks/crashes.py [--writers=200] [--runs=20] [--fits=100] [--rounds=7] [--ranks=30]
                                 [--buckets=50] [--uploads=7] [--dashboards=50]

With any of the counts given, only those parts run. `--backends=jax,torch` limits the last six,
which are in the files crashes_*.py. PyTorch's workers need Keras 3.16.
Each victim is forked from a process that has imported Keras but not used it, so that a kill lands
in the work and not in the imports.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness import scratch_folder

# isort: split
import h5py
import keras
import numpy as np

from fitrig.callbacks import CheckpointCallback
from fitrig.callbacks.checkpoint.format import list_checkpoints, step_in_name, verify
from fitrig.training.cli.main import main as fitrig_command

FORK = multiprocessing.get_context("fork")
COUNTS = {
    "writers": 200,
    "runs": 20,
    "fits": 100,
    "rounds": 7,
    "ranks": 30,
    "buckets": 50,
    "uploads": 7,
    "dashboards": 50,
}
RUN = [
    "train",
    "--resume",
    "--epochs=4",
    "--precision=mixed_bfloat16",
    "--data={name: npz, path: images.npz, augment: {flip: true, crop: 1}}",
    "--model={filters: [4], hidden: [16], dropout: 0.2}",
    "--optimizer.gradient_accumulation_steps=2",
    "--callbacks={checkpoint_every: 7, log_every: 10, keep_last: 2}",
]


def kill_after(
    work: Callable[[], None], has_begun: Callable[[], bool], seconds: float | None
) -> tuple[int | None, float]:
    """Run `work` in a child, and SIGKILL it some time after it has begun, unless that is None.

    Return its exit code, and how long it lived after it had begun.
    """
    child = FORK.Process(target=work)
    child.start()
    while child.is_alive() and not has_begun():
        time.sleep(0.002)
    begun = time.monotonic()
    child.join(seconds)
    child.kill()
    child.join()
    return child.exitcode, time.monotonic() - begun


def save_every_step() -> None:
    """Train a 4 MB kernel of which every entry equals the step."""
    layer = keras.layers.Dense(1024, use_bias=False, kernel_initializer="zeros")
    model = keras.Sequential([keras.Input((1024,)), layer])
    model.compile(keras.optimizers.SGD(1.0), lambda y, predicted: -keras.ops.sum(predicted))
    ones = np.ones((1, 1024), "float32")
    model.fit(ones, ones, epochs=10**6, verbose=0, callbacks=[CheckpointCallback(1)])


def kill_writer(generator: random.Random) -> bool:
    """Return whether the kill fell inside a write."""
    folder = Path("checkpoints")
    code, _ = kill_after(
        save_every_step, lambda: bool(list_checkpoints(folder)), generator.uniform(0, 0.1)
    )
    paths = list_checkpoints(folder)
    check(code == -9 and bool(paths), f"the writer ended by itself, with {code}")
    for step, path in enumerate(paths, start=1):
        check(step_in_name(path) == step and bool(verify(path)), f"step {step} is missing")
        with h5py.File(path) as file:
            check((file["layers/dense/vars/0"][...] == step).all(), f"{path} has other weights")
    return len(paths) < len(list(folder.iterdir()))


def train(run_dir: str, seconds: float | None) -> tuple[int | None, float]:
    def work() -> None:
        sys.stdout = open(os.devnull, "w")  # noqa: SIM115 - for the child's whole life
        sys.argv = ["fitrig", *RUN, f"--run_dir={run_dir}"]
        fitrig_command()

    config = Path(run_dir, "config.yml")
    started = time.time_ns()
    return kill_after(
        work, lambda: config.exists() and config.stat().st_mtime_ns > started, seconds
    )


def outcome(run_dir: str) -> dict[str, Any]:
    """Return steps.jsonl, and every variable of the last checkpoint."""
    found: dict[str, Any] = {"steps": Path(run_dir, "steps.jsonl").read_bytes()}

    def note(name: str, item: Any) -> None:
        if isinstance(item, h5py.Dataset) and ("/vars/" in name or "/variables/" in name):
            found[name] = item[...].tobytes()

    with h5py.File(list_checkpoints(Path(run_dir, "checkpoints"))[-1]) as file:
        file.visititems(note)
    return found


def kill_runs(kills: int, generator: random.Random) -> int:
    """Resume runs until they end, killing each again and again. Return how many there were."""
    numbers = np.random.RandomState(0)
    x, y = numbers.randint(0, 256, (1100, 8, 8), "uint8"), numbers.randint(0, 4, 1100)
    np.savez("images.npz", x_train=x[:1000], y_train=y[:1000], x_test=x[1000:], y_test=y[1000:])
    code, lifetime = train("unbroken", None)
    check(code == 0, "the unbroken run failed")
    runs = 0
    while kills:
        runs, code = runs + 1, None
        while code != 0:
            code, _ = train(f"run_{runs}", generator.uniform(0, lifetime) if kills else None)
            check(code in (0, -9), f"a resume failed with {code}")
            kills -= code == -9
        check(outcome(f"run_{runs}") == outcome("unbroken"), f"run {runs} ended differently")
    return runs


def check(holds: bool, problem: str) -> None:
    if not holds:
        sys.exit(f"LOST: {problem}")


def run_part(name: str, backend: str, *numbers: int | None) -> None:
    command = [sys.executable, Path(__file__).with_name(name), *(str(n or 0) for n in numbers)]
    done = subprocess.run(command, env={**os.environ, "KERAS_BACKEND": backend}, check=False)
    check(done.returncode == 0, f"{name} on {backend}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--writers", type=int, help="kills of the writer")
    parser.add_argument("--runs", type=int, help="kills of `fitrig train`")
    parser.add_argument("--fits", type=int, help="kills of plain `fit`, on each back end")
    parser.add_argument("--rounds", type=int, help="timings of a resume, on each back end")
    parser.add_argument("--ranks", type=int, help="kills of a worker, on JAX and on PyTorch")
    parser.add_argument("--buckets", type=int, help="kills that take the disk, with a run in S3")
    parser.add_argument("--uploads", type=int, help="timings of training with a slow bucket")
    parser.add_argument("--dashboards", type=int, help="kills of runs that send to dashboards")
    parser.add_argument("--backends", default="tensorflow,jax,torch")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if all(getattr(options, name) is None for name in COUNTS):
        vars(options).update(COUNTS)
    chance, inside = random.Random(options.seed), 0
    if options.writers:
        for _ in range(options.writers):
            with scratch_folder():
                inside += kill_writer(chance)
        print(f"{options.writers} kills of the writer, {inside} inside a write: nothing lost")
    if options.runs:
        sys.stdout.flush()
        with scratch_folder():
            count = kill_runs(options.runs, chance)
        print(f"{options.runs} kills of {count} whole runs: each ended bit-identical", flush=True)
    for backend in options.backends.split(","):
        if options.fits or options.rounds:
            run_part("crashes_of_fit.py", backend, options.fits, options.rounds, options.seed)
        if options.buckets or options.uploads:
            counts = options.buckets, options.uploads, options.seed
            run_part("crashes_with_a_bucket.py", backend, *counts)
        if options.dashboards:
            run_part("crashes_with_dashboards.py", backend, options.dashboards, options.seed)
        if options.ranks and backend != "tensorflow":
            run_part("crashes_of_workers.py", backend, options.ranks, options.seed)
