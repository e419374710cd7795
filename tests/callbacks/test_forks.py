"""In a forked child, none of fitrig's handlers, exit hooks, buffers or locks may act."""

import os
import signal

import pytest

from fitrig.callbacks.core.signals import StopHandler
from fitrig.callbacks.storage.run_directory import RunDirectory
from tests.support.files import read_json, read_rows
from tests.support.models import keras_3_only
from tests.support.processes import run_python

START = """
import multiprocessing, os, signal, sys, time
from fitrig.callbacks import CallbackFactory
from fitrig.callbacks.storage import json_files
from tests.support.models import constant_model, fit, keras, losses
json_files._SECONDS_BETWEEN_WRITES = 1e9
callbacks = CallbackFactory.from_hyperparams({"run_dir": "run", "resume": True})

def at_step_3(action):
    class Act(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch == 2:
                action()
    fit(constant_model(), [1] * 5, [*callbacks, Act()])
"""


def steps():
    return [row["step"] for row in read_rows("run/steps.jsonl")]


@pytest.mark.slow
@keras_3_only
def test_a_data_set_with_worker_processes_trains_to_its_end():
    result = run_python(
        f"""{START}
class Data(keras.utils.PyDataset):
    def __len__(self):
        return 10
    def __getitem__(self, index):
        return losses([index])
data = Data(workers=2, use_multiprocessing=True)
constant_model().fit(data, epochs=6, verbose=0, callbacks=callbacks)
"""
    )
    assert result.returncode == 0, result.stderr
    assert (read_json("run/summary.json")["status"], steps()) == ("finished", list(range(1, 61)))


@pytest.mark.slow
@keras_3_only
def test_a_signal_that_also_ends_the_workers_is_answered_with_a_checkpoint():
    result = run_python(
        f"""{START}
class Data(keras.utils.PyDataset):
    def __len__(self):
        return 500
    def __getitem__(self, index):
        if index == 20 and multiprocessing.parent_process():
            os.killpg(0, signal.SIGTERM)
        return losses([index])
os.setsid()  # A process group of its own.
data = Data(workers=2, use_multiprocessing=True)
constant_model().fit(data, shuffle=False, verbose=0, callbacks=callbacks)
"""
    )
    assert result.returncode == 128 + signal.SIGTERM, result.stderr
    (checkpoint,) = os.listdir("run/checkpoints")
    assert checkpoint.startswith(f"step_{len(steps()):08d}")


@pytest.mark.slow
def test_children_that_exit_or_are_ended_leave_the_run_to_their_parent():
    result = run_python(
        f"""{START}
import atexit, pathlib
def fork():
    files = lambda: {{p: p.read_bytes() for p in pathlib.Path("run").rglob("*") if p.is_file()}}
    before = files()
    for ending in (lambda: os.kill(os.getpid(), signal.SIGTERM), sys.exit):
        child = os.fork()
        if not child:
            ending()
        print("status", os.waitpid(child, 0)[1], "unchanged", files() == before, flush=True)
try:
    at_step_3(fork)
except SystemExit:  # The child. A framework's own threads do not survive a real exit.
    sys.modules["fitrig.callbacks.loop.open_loops"].end_abandoned()
    os._exit(0)
"""
    )
    assert "status 15 unchanged True\nstatus 0 unchanged True\n" in result.stdout, result.stderr
    assert (read_json("run/summary.json")["status"], steps()) == ("finished", [1, 2, 3, 4, 5])


def test_a_child_that_outlives_a_killed_trainer_does_not_keep_the_run_locked():
    result = run_python(
        """
import os, time
from fitrig.callbacks.storage.run_directory import RunDirectory
directory = RunDirectory("run")
directory.open({})
read, write = os.pipe()
if child := os.fork():
    os.read(read, 1)
    print(child, directory.is_live, flush=True)
    os.kill(os.getpid(), 9)
directory.close(None)
os.write(write, b".")
os.closerange(0, 3)
time.sleep(60)
"""
    )
    child, was_live = result.stdout.split()
    try:
        assert (was_live, RunDirectory("run").is_live) == ("True", False)
        assert read_json("run/summary.json")["status"] == "running"
    finally:
        os.kill(int(child), signal.SIGKILL)


def test_a_later_handler_that_calls_ours_reaches_the_one_before_it():
    heard, handler = [], StopHandler(lambda number: heard.append("ours"))
    first = signal.signal(signal.SIGUSR1, lambda *_: heard.append("earlier"))
    try:
        with handler:
            ours = signal.signal(signal.SIGUSR1, lambda *arguments: ours(*arguments))
            signal.raise_signal(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, first)
    assert heard == ["ours", "earlier"]
