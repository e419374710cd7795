"""The part of crashes.py whose runs send to W&B, MLflow and TensorBoard, through outages.

KERAS_BACKEND=jax python benchmarks/crashes_with_dashboards.py KILLS SEED

The clients are the real ones. MLflow's server is too, and W&B's is the stand-in of the tests.
"""

from __future__ import annotations

import atexit
import contextlib
import json
import logging
import os
import random
import signal
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from harness import scratch_folder

# isort: split
import keras
import mlflow  # noqa: F401 - imported before the victims are forked
import psutil
import wandb  # noqa: F401
from crashes_of_fit import BACKEND, PERIOD, script, start, until_training

from fitrig.callbacks import CallbackFactory
from fitrig.training.cli.syncing import sync_run

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.dashboards import written_to_tensorboard
from tests.support.mlflow_server import MlflowServer
from tests.support.relay import Relay
from tests.support.wandb_server import WandbServer, variables_for


def listed(folder: str) -> list[Any]:
    settings = {"run_dir": folder, "resume": True, "checkpoint_every": PERIOD, "log_every": 10}
    dashboards = {"wandb": True, "mlflow": True, "tensorboard": True}
    slowly = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: time.sleep(0.005)
    )
    params = {"mlflow_params": {"experiment": folder}, "keep_last": 2}
    return [slowly, *CallbackFactory.from_hyperparams({**settings, **dashboards, **params})]


def as_a_script(work: Callable[[], None]) -> None:
    """A forked process runs no exit hooks, and W&B's client makes its last upload in one."""
    atexit._clear()
    logging.getLogger("fitrig").setLevel(logging.ERROR)
    try:
        work()
    finally:
        atexit._run_exitfuncs()


class Trial:
    """Runs that are killed, stopped and cut off at random."""

    def __init__(self, chance: random.Random) -> None:
        self.chance, self.wandb, self.mlflow = chance, WandbServer(), MlflowServer()
        self.relays = Relay(self.wandb.port), Relay(self.mlflow.port)
        self.kills = self.outages = self.syncs = self.rows = 0
        self.stops_in_an_outage: list[float] = []
        os.environ.update(variables_for(self.relays[0].url), MLFLOW_TRACKING_URI=self.relays[1].url)
        # The client would hold all the rows of so short a run, and no kill would fall between them.
        os.environ.update(WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL="0.3", HOME=os.getcwd())

    def set_network(self, state: str) -> None:
        self.outages += state != "open"
        for relay in self.relays:
            relay.state = state

    def train_once(self, folder: str, is_killed: bool) -> int:
        """Return the process's exit code."""
        child = start(partial(as_a_script, partial(script, folder, listed)))
        until_training(child)
        child.join(self.chance.uniform(0, 2))
        if self.chance.random() < 0.5:
            self.set_network(self.chance.choice(["dropping", "dropping", "silent"]))
            child.join(self.chance.uniform(0, 1))
            if self.relays[0].state == "dropping" and self.chance.random() < 0.5:
                self.set_network("open")
                child.join(self.chance.uniform(0, 1))
        is_cut_off = self.relays[0].state != "open"
        if is_killed and child.is_alive():
            self.kills += 1
            self.kill(child, is_cut_off)
        child.join()
        self.set_network("open")
        if child.exitcode == 0 and is_cut_off:  # It has said that the dashboards lack rows.
            self.syncs += 1
            start(partial(as_a_script, partial(sync_run, [folder], [], False))).join()
        return int(child.exitcode)

    def kill(self, child: Any, is_cut_off: bool) -> None:
        how, begun = self.chance.choice(["machine", "machine", "script", "stop"]), time.monotonic()
        helpers = psutil.Process(child.pid).children(recursive=True)
        os.kill(child.pid, signal.SIGTERM if how == "stop" else signal.SIGKILL)
        for helper in helpers if how == "machine" else ():  # Else W&B's service lives on.
            with contextlib.suppress(psutil.Error):
                helper.kill()
        while child.is_alive():
            time.sleep(0.02)
        if how == "stop" and is_cut_off:
            self.stops_in_an_outage.append(time.monotonic() - begun)

    def check(self, folder: str) -> None:
        rows, steps = (
            list(map(json.loads, Path(folder, name).read_text().splitlines()))
            for name in ("metrics.jsonl", "steps.jsonl")
        )
        (in_wandb,) = (run for run in self.wandb.runs.values() if run.name == folder)
        (in_mlflow,) = self.mlflow.runs(folder)
        for key in ("loss", "val_loss"):
            own = [(row["step"], row[key]) for row in rows if key in row]
            written = [step for step, _ in written_to_tensorboard(key, folder)]
            found = in_wandb.points(key), sorted(self.mlflow.points(in_mlflow, key)), written
            if found != (own, own, [step for step, _ in own]):
                sys.exit(f"LOST: the dashboards of {folder} have {found}, not {own}")
        curve = in_wandb.points("steps/loss")
        if curve != sorted({(row["step"], row["loss"]) for row in steps} & set(curve)):
            sys.exit(f"LOST: the curve of {folder} has a point twice, or a wrong one")
        self.rows += len(rows)


if __name__ == "__main__":
    kills, seed = map(int, sys.argv[1:])
    logging.getLogger("logging_callback").setLevel(logging.WARNING)
    with scratch_folder():
        trial, folders = Trial(random.Random(seed)), []
        try:
            while trial.kills < kills:
                folders.append(f"run_{len(folders)}")
                while code := trial.train_once(folders[-1], trial.kills < kills):
                    if code not in (-signal.SIGKILL, -signal.SIGTERM, 128 + signal.SIGTERM):
                        sys.exit(f"LOST: a resume ended with {code}")
            for folder in folders:  # Only now, since TensorBoard's reader starts threads.
                trial.check(folder)
        finally:
            trial.mlflow.close()
    print(
        f"{BACKEND}: {kills} kills and {trial.outages} outages of {len(folders)} runs, of which "
        f"{trial.syncs} ended in an outage and were synced: each dashboard has all {trial.rows} "
        f"rows once. Stops in an outage, s: {[round(s, 1) for s in trial.stops_in_an_outage]}\n"
    )
